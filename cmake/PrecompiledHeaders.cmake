# Precompiled headers that ccache can share between checkouts. CMake's own hold the path of a file
# that it generates in the build folder, so nothing that uses them is ever found from another one.

# kvq_add_precompiled_headers(<name> OPTIONS <interface library> HEADERS <header>...)
# The headers come from outside the checkout.
function(kvq_add_precompiled_headers name)
  cmake_parse_arguments(ARG "" OPTIONS HEADERS ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    # The one "object" of this library is the precompiled header. Its source adds nothing, and
    # only has to lie outside the checkout.
    find_file(KVQ_LLVM_CONFIG_HEADER llvm/Config/llvm-config.h
      PATHS ${LLVM_INCLUDE_DIRS} NO_DEFAULT_PATH REQUIRED)
    add_library(${name}Object OBJECT ${KVQ_LLVM_CONFIG_HEADER})
    set_source_files_properties(${KVQ_LLVM_CONFIG_HEADER} PROPERTIES LANGUAGE CXX)
    list(TRANSFORM ARG_HEADERS PREPEND "SHELL:-include ")
    target_compile_options(${name}Object PRIVATE
      ${ARG_HEADERS} -fpch-instantiate-templates "SHELL:-Xclang -emit-pch" "SHELL:-x c++-header")
    target_link_libraries(${name}Object PRIVATE ${ARG_OPTIONS})
    set(file ${PROJECT_BINARY_DIR}/${name}.pch)
    # ccache reads the checksum, and so need not hash the whole file for each source.
    add_custom_command(OUTPUT ${file} BYPRODUCTS ${file}.sum
      COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_OBJECTS:${name}Object> ${file}
      COMMAND ${CMAKE_COMMAND} -E sha256sum ${name}.pch > ${name}.pch.sum
      WORKING_DIRECTORY ${PROJECT_BINARY_DIR}
      DEPENDS ${name}Object $<TARGET_OBJECTS:${name}Object>)
    add_custom_target(${name} DEPENDS ${file})
  else()
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/${name}.cpp CONTENT "")
    add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/${name}.cpp)
    list(TRANSFORM ARG_HEADERS REPLACE ".+" "<\\0>")
    target_precompile_headers(${name} PRIVATE ${ARG_HEADERS})
    target_link_libraries(${name} PRIVATE ${ARG_OPTIONS})
  endif()
endfunction()

# Call it once `target` has all its sources. It must compile with the same options.
function(kvq_use_precompiled_headers target name)
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
    set(file ${PROJECT_BINARY_DIR}/${name}.pch)
    target_compile_options(${target} PRIVATE "SHELL:-include-pch \"${file}\"")
    get_target_property(sources ${target} SOURCES)
    set_property(SOURCE ${sources} APPEND PROPERTY OBJECT_DEPENDS ${file})
    add_dependencies(${target} ${name})
  else()
    target_precompile_headers(${target} REUSE_FROM ${name})
  endif()
endfunction()
