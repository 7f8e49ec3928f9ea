find_package(nlohmann_json REQUIRED)
add_library(kvq-hip-for-iree MODULE HipForIREE.cpp)
target_link_libraries(kvq-hip-for-iree PRIVATE kvq-emulator nlohmann_json::nlohmann_json)
target_compile_options(kvq-hip-for-iree PRIVATE -O0)
