// Calls `fuzz` from libFuzzer or, in a build without it, on each file named.

#include "Fuzz.h"

#include <cstdint>
#include <fstream>
#include <iostream>
#include <sys/mman.h>
#include <unistd.h>

namespace kvq::fuzzing {

void require(bool holds, std::string_view claim) {
  if (holds)
    return;
  std::cerr << "expected that " << claim << "\n";
  std::abort();
}

std::string asFile(std::string_view contents) {
  static const int file = memfd_create("input", 0);
  require(ftruncate(file, 0) == 0 &&
              pwrite(file, contents.data(), contents.size(), 0) ==
                  std::ssize(contents),
          "a file in memory can be written");
  return "/proc/self/fd/" + std::to_string(file);
}

} // namespace kvq::fuzzing

#ifdef KVQ_HAS_LIBFUZZER
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  kvq::fuzzing::fuzz({reinterpret_cast<const char *>(data), size});
  return 0;
}
#else
int main(int argc, char **argv) {
  for (int i = 1; i < argc; ++i) {
    std::ifstream file(argv[i], std::ios::binary);
    kvq::fuzzing::require(file.is_open(), "each argument is a file");
    const std::string input(std::istreambuf_iterator<char>(file), {});
    std::cout << argv[i] << std::flush
              << (kvq::fuzzing::fuzz(input) ? " accepted\n" : " refused\n");
  }
}
#endif
