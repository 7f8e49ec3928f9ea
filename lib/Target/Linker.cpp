#include "kvq/Target/Linker.h"

#include "kvq/Support/WriteInPlace.h"
#include "lld/Common/Driver.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"

#include <mutex>

LLD_HAS_DRIVER(elf)

namespace mlir::kvq {

static LogicalResult runLinker(Location loc, ArrayRef<std::string> arguments) {
  SmallVector<const char *> argv = {"ld.lld", "-shared", "--threads=1"};
  for (const std::string &argument : arguments)
    argv.push_back(argument.c_str());

  // lld keeps its state in globals.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::string log;
  llvm::raw_string_ostream stream(log);
  if (lld::lldMain(argv, stream, stream, {{lld::Gnu, &lld::elf::link}}).retCode)
    return emitError(loc) << "linking failed: " << StringRef(log).trim();
  return success();
}

FailureOr<std::string>
linkSharedObject(Location loc, StringRef objectBytes,
                 ArrayRef<const char *> neededLibraries) {
  SmallString<128> directory;
  if (const std::error_code error =
          llvm::sys::fs::createUniqueDirectory("kvq-link", directory))
    return emitError(loc) << "cannot create a temporary directory to link in: "
                          << error.message();
  const llvm::scope_exit cleanUp(
      [&] { std::ignore = llvm::sys::fs::remove_directories(directory); });
  auto path = [&](StringRef name) { return (directory + "/" + name).str(); };

  const std::string object = path("kernels.o");
  if (const std::error_code error = writeInPlace(object, objectBytes))
    return emitError(loc) << "cannot write '" << object
                          << "': " << error.message();

  const std::string linked = path("linked");
  SmallVector<std::string> arguments = {object, "-o", linked};
  if (neededLibraries.empty())
    arguments.push_back("--no-undefined");
  // lld records a dependency only on a file that it is given. Any shared object
  // with the right soname does, and spares a search of the machine.
  for (const char *library : neededLibraries) {
    if (failed(
            runLinker(loc, {object, "-soname", library, "-o", path(library)})))
      return failure();
    arguments.push_back(path(library));
  }
  if (failed(runLinker(loc, arguments)))
    return failure();

  const auto buffer = llvm::MemoryBuffer::getFile(linked);
  if (!buffer)
    return emitError(loc) << "cannot read " << linked << ": "
                          << buffer.getError().message();
  return (*buffer)->getBuffer().str();
}

} // namespace mlir::kvq
