#include "Files.h"

#include <algorithm>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace kvq::run {

/// Calls `visit(offset, chunk)` on each chunk that is not all zeros.
template <typename Visit>
static void forEachNonzeroChunk(std::span<const char> bytes, Visit visit) {
  static constexpr size_t chunkBytes = 1 << 16;
  static const std::array<char, chunkBytes> zeros{};
  for (size_t offset = 0; offset < bytes.size(); offset += chunkBytes) {
    auto chunk =
        bytes.subspan(offset, std::min(chunkBytes, bytes.size() - offset));
    if (std::memcmp(chunk.data(), zeros.data(), chunk.size()) != 0)
      visit(offset, chunk);
  }
}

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
  forEachNonzeroChunk(source, [&](size_t offset, std::span<const char> chunk) {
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

AtomicFile::AtomicFile(const fs::path &path)
    : target(fs::weakly_canonical(path)),
      temporary(target.string() + ".partial-XXXXXX") {
  // The rename would replace a device or a pipe instead of writing to it.
  if (fs::exists(target) && !fs::is_regular_file(target))
    throw std::runtime_error("cannot write " + path.string() +
                             ": it is not a regular file");
  descriptor = mkstemp(temporary.data());
  check(descriptor >= 0);
}

AtomicFile::~AtomicFile() {
  close(descriptor);
  if (!temporary.empty())
    unlink(temporary.c_str());
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded)
    failWithErrno("write " + target.string());
}

void AtomicFile::append(std::span<const char> bytes) {
  forEachNonzeroChunk(bytes, [&](size_t offset, std::span<const char> chunk) {
    while (!chunk.empty()) {
      ssize_t written =
          pwrite(descriptor, chunk.data(), chunk.size(), size + offset);
      check(written > 0);
      chunk = chunk.subspan(written);
      offset += written;
    }
  });
  size += bytes.size();
}

void AtomicFile::commit() {
  // mkstemp made the file private. The umask can only be read by setting it.
  mode_t mask = umask(0);
  umask(mask);
  mode_t mode = fs::exists(target)
                    ? static_cast<mode_t>(fs::status(target).permissions())
                    : 0666 & ~mask;
  check(fchmod(descriptor, mode) == 0);
  check(ftruncate(descriptor, size) == 0);
  check(fsync(descriptor) == 0);
  check(rename(temporary.c_str(), target.c_str()) == 0);
  temporary.clear();
}

} // namespace kvq::run
