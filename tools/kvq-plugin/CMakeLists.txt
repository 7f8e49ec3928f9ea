add_library(kvq-plugin MODULE kvq-plugin.cpp)
kvq_use_mlir(kvq-plugin)
target_link_libraries(kvq-plugin PRIVATE KVQRegistration)
target_compile_definitions(kvq-plugin PRIVATE KVQ_VERSION="${PROJECT_VERSION}")
