# Sourced by scripts/fuzz and scripts/test-sanitized: builds with ASan and UBSan in build/sanitized.

source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
sanitized=build/sanitized

# build_sanitized [ninja arguments]
build_sanitized() {
  install_packages libclang-rt-22-dev libgtest-dev
  # For the packages, the Python environment and the choice of MLIR.
  scripts/build kvq-generated-headers
  [[ -f $sanitized/build.ninja ]] ||
    cmake -S . -B $sanitized -G Ninja --log-level=WARNING -DKVQ_SANITIZE=ON \
      -DCMAKE_BUILD_TYPE=Release -DCMAKE_C_FLAGS_RELEASE=-O1 -DCMAKE_CXX_FLAGS_RELEASE=-O1 \
      -DMLIR_DIR="$(cached build MLIR_DIR)" -DKVQ_BUILD_PYTHON=ON \
      -DPython_EXECUTABLE="$PWD/$venv/python"
  ninja -C $sanitized "$@"
}

# MLIR and LLVM are not instrumented, and would not undo the poisoning of their headers' inline code.
export ASAN_OPTIONS=allow_user_poisoning=0:detect_container_overflow=0:abort_on_error=1
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1
