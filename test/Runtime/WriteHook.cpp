// Preloaded, it runs the shell command KVQ_WRITE_HOOK before each step of
// writing an output, with the call's name as $1. If the command fails, so does
// the call, as on a full disk.

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

static bool runHook(const char *call) {
  const char *arguments[] = {"sh", "-c", std::getenv("KVQ_WRITE_HOOK"),
                             "sh", call, nullptr};
  char *const environment[] = {nullptr};
  pid_t child = 0;
  int status = 1;
  if (posix_spawn(&child, "/bin/sh", nullptr, nullptr,
                  const_cast<char **>(arguments), environment) == 0)
    waitpid(child, &status, 0);
  errno = ENOSPC;
  return status == 0;
}

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t pwrite(int descriptor, const void *bytes, size_t size, off_t offset) {
  return runHook(__func__) ? REAL(pwrite)(descriptor, bytes, size, offset) : -1;
}

int fsync(int descriptor) {
  return runHook(__func__) ? REAL(fsync)(descriptor) : -1;
}

int rename(const char *from, const char *to) noexcept {
  // The linker renames a file of its own.
  bool isOutput = std::strstr(from, "/.partial-") != nullptr;
  return !isOutput || runHook(__func__) ? REAL(rename)(from, to) : -1;
}

} // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
