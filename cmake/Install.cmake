# What `cmake --install` copies. A wheel takes the components Tools and Python.

if(KVQ_BUILD_TOOLS)
  install(TARGETS kvq-compile kvq-opt kvq-run COMPONENT Tools)
  # A wheel cannot hold the unversioned names, which are symbolic links.
  set(library LIBRARY DESTINATION lib COMPONENT Tools NAMELINK_COMPONENT Unspecified)
  install(TARGETS kvq-emulator ${library})
  install(TARGETS kvq-compiler kvq-runtime EXPORT KVQ ${library})
  foreach(folder include/kvq/Compiler include/kvq/Runtime)
    install(FILES ${folder}/kvq.h DESTINATION ${folder} COMPONENT Tools)
  endforeach()

  # kvq.demo finds its programs in the same place in a build and in a wheel.
  foreach(program examples/minimax_m2_5.mlir examples/qwen3_8.mlir)
    configure_file(${program} share/kvq/${program} COPYONLY)
    install(FILES ${program} DESTINATION share/kvq/examples COMPONENT Tools)
  endforeach()

  # These use the MLIR that kvq was built with, where it lies.
  foreach(target kvq-lsp-server kvq-plugin)
    if(TARGET ${target})
      install(TARGETS ${target} LIBRARY DESTINATION lib)
    endif()
  endforeach()
endif()

# A project that includes kvq installs what it chooses.
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

# The public C++ headers, with their TableGen sources and what those generate.
install(FILES include/kvq/Pipelines.h include/kvq/Registration.h DESTINATION include/kvq)
foreach(root ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR})
  foreach(folder Conversion/KVQToLinalg Dialect/KVQ/IR Dialect/KVQ/Transforms)
    install(DIRECTORY ${root}/include/kvq/${folder}/ DESTINATION include/kvq/${folder}
      FILES_MATCHING REGEX "/(FormatFields|KVQ|Passes|RowBuilder)\\.h$|\\.h\\.inc$|\\.td$"
      PATTERN CMakeFiles EXCLUDE)
  endforeach()
endforeach()

get_property(libraries GLOBAL PROPERTY KVQ_LIBRARIES)
install(TARGETS ${libraries} EXPORT KVQ ARCHIVE DESTINATION lib)

set(package lib/cmake/kvq)
install(EXPORT KVQ NAMESPACE KVQ:: FILE KVQTargets.cmake DESTINATION ${package})
include(CMakePackageConfigHelpers)
configure_file(cmake/KVQConfig.cmake.in cmake/KVQConfig.cmake @ONLY)
write_basic_package_version_file(cmake/KVQConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES
  ${PROJECT_BINARY_DIR}/cmake/KVQConfig.cmake
  ${PROJECT_BINARY_DIR}/cmake/KVQConfigVersion.cmake
  cmake/LinkMLIR.cmake
  DESTINATION ${package})
