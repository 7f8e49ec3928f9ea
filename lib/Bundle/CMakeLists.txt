find_package(nlohmann_json 3.9 REQUIRED)

add_library(KVQBundle STATIC JsonField.cpp OutputFiles.cpp Parser.cpp Writer.cpp)
target_compile_options(KVQBundle PRIVATE -O1)
target_link_libraries(KVQBundle PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
set_target_properties(KVQBundle PROPERTIES CXX_VISIBILITY_PRESET hidden)
kvq_export_library(KVQBundle)
