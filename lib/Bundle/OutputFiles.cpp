#include "kvq/Bundle/OutputFiles.h"

#include <array>
#include <cstring>
#include <fcntl.h>
#include <random>
#include <sys/stat.h>
#include <unistd.h>

namespace fs = std::filesystem;

namespace kvq::bundle {

void forEachNonzeroChunk(
    std::span<const char> bytes,
    const std::function<void(size_t, std::span<const char>)> &visit) {
  static constexpr size_t chunkBytes = 1 << 16;
  static const std::array<char, chunkBytes> zeros{};
  for (size_t offset = 0; offset < bytes.size(); offset += chunkBytes) {
    auto chunk =
        bytes.subspan(offset, std::min(chunkBytes, bytes.size() - offset));
    if (std::memcmp(chunk.data(), zeros.data(), chunk.size()) != 0)
      visit(offset, chunk);
  }
}

AtomicFile::AtomicFile(const fs::path &path) : name(path) {
  std::error_code error;
  target = fs::weakly_canonical(path, error);
  if (error)
    throw std::system_error(error, "cannot write '" + name.string() + "'");
  // The rename would replace a device or a pipe instead of writing to it.
  if (fs::exists(target) && !fs::is_regular_file(target))
    throw std::runtime_error("cannot write '" + name.string() +
                             "': it is not a regular file");
  // Unlike mkstemp, this leaves the permissions to the umask.
  do {
    temporary = target.parent_path() /
                (".partial-" + std::to_string(std::random_device()()));
    descriptor =
        open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  } while (descriptor < 0 && errno == EEXIST);
  check(descriptor >= 0);
  // Some file systems have no permissions to keep.
  if (struct stat earlier; stat(target.c_str(), &earlier) == 0)
    fchmod(descriptor, earlier.st_mode & ACCESSPERMS);
}

AtomicFile::~AtomicFile() {
  close(descriptor);
  if (!temporary.empty())
    unlink(temporary.c_str());
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded)
    throw std::system_error(errno, std::generic_category(),
                            "cannot write '" + name.string() + "'");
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

void AtomicFile::flush() {
  check(ftruncate(descriptor, size) == 0);
  check(fsync(descriptor) == 0);
}

void AtomicFile::replaceTarget() {
  check(rename(temporary.c_str(), target.c_str()) == 0);
  temporary.clear();
}

OutputFiles::OutputFiles() {
  sigset_t ending;
  sigemptyset(&ending);
  for (int signal : {SIGHUP, SIGINT, SIGTERM})
    sigaddset(&ending, signal);
  pthread_sigmask(SIG_BLOCK, &ending, &earlierMask);
}

OutputFiles::~OutputFiles() {
  files.clear();
  for (; !newDirectories.empty(); newDirectories.pop_back())
    rmdir(newDirectories.back().c_str());
  pthread_sigmask(SIG_SETMASK, &earlierMask, nullptr);
}

void OutputFiles::createDirectories(const fs::path &path) {
  fs::path prefix;
  for (const fs::path &part : path) {
    prefix /= part;
    std::error_code error;
    if (fs::is_directory(prefix, error))
      continue;
    if (fs::create_directory(prefix, error))
      newDirectories.push_back(prefix);
    if (error == std::errc::file_exists)
      error = std::make_error_code(std::errc::not_a_directory);
    if (error)
      throw std::system_error(error, "cannot write to the directory '" +
                                         path.string() + "'");
  }
}

AtomicFile &OutputFiles::add(const fs::path &path) {
  return files.emplace_back(path);
}

void OutputFiles::removeLast(const fs::path &path) { removals.push_back(path); }

void OutputFiles::commit() {
  for (AtomicFile &file : files)
    file.flush();
  for (AtomicFile &file : files)
    file.replaceTarget();
  newDirectories.clear();
  // The output is complete, so what stays behind is no failure.
  for (const fs::path &path : removals)
    std::remove(path.c_str());
}

} // namespace kvq::bundle
