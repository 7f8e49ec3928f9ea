# Only libkvq-compiler.so holds it, so that the C++ libraries need no runtime.
add_library(KVQTuning STATIC Judge.cpp Kernels.cpp LoadedBundle.cpp Tuner.cpp Workload.cpp)
kvq_use_mlir(KVQTuning)
kvq_use_precompiled_headers(KVQTuning KVQPrecompiled)
target_link_libraries(KVQTuning PUBLIC KVQCompiler kvq-runtime)
