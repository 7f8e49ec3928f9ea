find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

add_executable(kvq-run
  CacheLabels.cpp Files.cpp Invocation.cpp Options.cpp Safetensors.cpp kvq-run.cpp)
target_compile_options(kvq-run PRIVATE -O1)
target_link_libraries(kvq-run PRIVATE KVQBundle kvq-runtime CLI11::CLI11 nlohmann_json::nlohmann_json)
