# scripts/build alone does not install GoogleTest. Without it, unit-tests.test fails.
find_package(GTest CONFIG)
if(GTest_FOUND)
  kvq_add_mlir_tool(kvq-unit-tests LayoutTest.cpp TargetTest.cpp LINK KVQTarget GTest::gtest_main)
  set_target_properties(kvq-unit-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_dependencies(check-kvq kvq-unit-tests)
endif()
