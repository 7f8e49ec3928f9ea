# Unless the caller chose a compiler, takes LLVM 22's with its linker and ccache, where they exist.
# It is read before project(), so that scripts/build and pip compile alike and share a cache.

if(CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE OR DEFINED ENV{CXX})
  return()
endif()
find_program(KVQ_CLANG clang-22)
find_program(KVQ_CLANGXX clang++-22)
if(NOT KVQ_CLANG OR NOT KVQ_CLANGXX)
  return()
endif()
set(CMAKE_C_COMPILER ${KVQ_CLANG} CACHE FILEPATH "The C compiler")
set(CMAKE_CXX_COMPILER ${KVQ_CLANGXX} CACHE FILEPATH "The C++ compiler")

find_program(KVQ_LLD ld.lld-22)
if(KVQ_LLD)
  foreach(kind EXE MODULE SHARED)
    set(CMAKE_${kind}_LINKER_FLAGS_INIT -fuse-ld=lld)
  endforeach()
endif()

# ccache can reuse a precompiled header only if it holds no time stamps. With a base folder,
# checkouts share their results.
find_program(KVQ_CCACHE ccache)
if(KVQ_CCACHE)
  set(CMAKE_CXX_FLAGS_INIT "-Xclang -fno-pch-timestamp")
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_PCH_EXTSUM=1
    CCACHE_BASEDIR=${CMAKE_SOURCE_DIR} ${KVQ_CCACHE}
    CACHE STRING "What runs the C++ compiler")
endif()
