# KVQ_SANITIZE: one build for both the fuzzers and the tests. scripts/sanitized.sh sets it up.

if(NOT KVQ_SANITIZE)
  return()
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "KVQ_SANITIZE expects Clang, but the compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()

# vptr needs RTTI, which an LLVM may lack.
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -gline-tables-only -fno-omit-frame-pointer -UNDEBUG)
add_compile_definitions(_GLIBCXX_ASSERTIONS)

# Python is not instrumented, so it must preload the run-time library, which is therefore shared.
execute_process(
  COMMAND ${CMAKE_CXX_COMPILER} -print-runtime-dir
  OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_library(KVQ_SANITIZER_LIBRARY
  NAMES libclang_rt.asan.so libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
  PATHS ${folder} NO_DEFAULT_PATH REQUIRED)
add_link_options(${sanitizers} -shared-libasan LINKER:-rpath,${folder})
