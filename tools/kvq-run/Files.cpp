#include "Files.h"

#include <algorithm>
#include <cstdio>
#include <sys/mman.h>

namespace fs = std::filesystem;

namespace kvq::run {

[[noreturn]] static void failWithErrno(const std::string &action) {
  throw std::system_error(errno, std::generic_category(), "cannot " + action);
}

Mapping Mapping::map(size_t size, int protection, int flags, int descriptor) {
  Mapping mapping;
  if (size == 0)
    return mapping;
  void *address = mmap(nullptr, size, protection,
                       flags | MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  if (address == MAP_FAILED)
    failWithErrno("map " + std::to_string(size) + " bytes");
  mapping.memory = {static_cast<char *>(address),
                    [size](char *memory) { munmap(memory, size); }};
  mapping.size = size;
  return mapping;
}

Mapping Mapping::zeros(size_t size) {
  return map(size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS, -1);
}

Mapping Mapping::ofFile(const fs::path &path) {
  std::error_code error;
  uintmax_t size = fs::file_size(path, error);
  if (error)
    throw std::system_error(error, "cannot read " + path.string());
  std::unique_ptr<FILE, int (*)(FILE *)> file(std::fopen(path.c_str(), "rb"),
                                              std::fclose);
  if (!file)
    failWithErrno("read " + path.string());
  return map(size, PROT_READ, 0, fileno(file.get()));
}

Mapping Mapping::copyOf(std::span<const char> source) {
  Mapping copy = zeros(source.size());
  bundle::forEachNonzeroChunk(
      source, [&](size_t offset, std::span<const char> chunk) {
        std::ranges::copy(chunk, copy.memory.get() + offset);
      });
  return copy;
}

Mapping Mapping::slice(size_t offset, size_t length) const {
  Mapping part;
  part.memory = {memory, memory.get() + offset};
  part.size = length;
  return part;
}

} // namespace kvq::run
