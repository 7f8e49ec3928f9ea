#include "LoadedBundle.h"

#include "kvq/Compiler/Compiler.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/FileSystem.h"

namespace mlir::kvq::tuning {

void check(KvqStatus status) {
  if (status != KVQ_OK)
    throw std::runtime_error(kvqLastError());
}

std::optional<LoadedBundle>
LoadedBundle::load(Location loc, const Bundle &bundle, KvqBackend backend) {
  SmallString<128> folder;
  if (auto error = llvm::sys::fs::createUniqueDirectory("kvq-tune", folder))
    throw std::system_error(error, "cannot create a temporary folder");
  const llvm::scope_exit cleanUp(
      [&] { std::ignore = llvm::sys::fs::remove_directories(folder); });
  if (failed(writeBundle(loc, folder, bundle)))
    throw std::runtime_error("cannot write a trial's bundle");
  KvqBundle *handle = nullptr;
  const KvqStatus status = kvqLoad(folder.c_str(), backend, &handle);
  if (status == KVQ_ERROR_UNAVAILABLE)
    return std::nullopt;
  check(status);
  LoadedBundle loaded;
  loaded.handle.reset(handle, kvqUnload);
  check(kvqGetBundleInfo(handle, &loaded.info));
  return loaded;
}

const KvqEntry *LoadedBundle::entry(const char *name) const {
  const KvqEntry *found = nullptr;
  check(kvqFindEntry(get(), name, &found));
  return found;
}

std::shared_ptr<char> LoadedBundle::allocate(uint64_t bytes) const {
  // As a GPU's allocator aligns.
  static constexpr std::align_val_t alignment{256};
  if (!info.onGpu)
    return {static_cast<char *>(operator new(bytes, alignment)),
            [](char *memory) { operator delete(memory, alignment); }};
  void *memory = nullptr;
  check(kvqGpuAllocate(get(), bytes, &memory));
  return {static_cast<char *>(memory),
          [owner = handle](char *own) { kvqGpuFree(owner.get(), own); }};
}

void LoadedBundle::upload(char *memory, ArrayRef<char> bytes) const {
  if (info.onGpu)
    check(kvqCopyToGpu(get(), memory, bytes.data(), bytes.size()));
  else
    llvm::copy(bytes, memory);
}

std::vector<char> LoadedBundle::download(const char *memory,
                                         uint64_t bytes) const {
  std::vector<char> copy(bytes);
  if (info.onGpu)
    check(kvqCopyFromGpu(get(), copy.data(), memory, bytes));
  else
    std::copy_n(memory, bytes, copy.data());
  return copy;
}

} // namespace mlir::kvq::tuning
