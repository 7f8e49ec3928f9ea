// Loads a bundle on a backend and launches its entries.

#include "Bundle.h"

#include "Aliasing.h"
#include "Error.h"
#include "Indices.h"
#include "kvq/Bundle/Parser.h"

#include <algorithm>
#include <fstream>

using namespace kvq;
using namespace kvq::runtime;

static_assert(bundle::maxRank == KVQ_MAX_RANK);

static std::string readFile(const std::filesystem::path &path) {
  constexpr uintmax_t largest = 256 << 20;
  std::error_code error;
  uintmax_t size = std::filesystem::file_size(path, error);
  if (error)
    fail(KVQ_ERROR_BUNDLE, "cannot read ", path.string(), ": ",
         error.message());
  if (size > largest)
    fail(KVQ_ERROR_BUNDLE, path.string(), ": expected at most ", largest,
         " bytes in a bundle's file, got ", size);
  std::string contents(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(contents.data(), size))
    fail(KVQ_ERROR_BUNDLE, "cannot read ", path.string());
  return contents;
}

static std::unique_ptr<Backend> openBackend(const bundle::Manifest &manifest,
                                            std::string codeObject,
                                            bool emulate) {
  const std::string &chip = manifest.chip;
  // The compiler of version 1 did not yet avoid unreliable instructions.
  const bool allowsUnreliable = manifest.version < 2;
  if (chip == "cpu")
    return openHost(codeObject, manifest.features);
  if (chip.starts_with("gfx"))
    return emulate ? openEmulator(std::move(codeObject), allowsUnreliable)
                   : openHip(chip, std::move(codeObject));
  if (!chip.starts_with("sm_"))
    fail(KVQ_ERROR_BUNDLE, "expected the chip cpu, gfx* or sm_*, got '", chip,
         "'");
  if (emulate)
    fail(KVQ_ERROR_UNAVAILABLE,
         "the emulator runs AMD code objects, but the bundle is for ", chip);
  return openCuda(chip, std::move(codeObject));
}

BundleFiles::BundleFiles(const std::filesystem::path &directory) {
  std::filesystem::path path = directory / "manifest.json";
  manifestText = readFile(path);
  try {
    manifest = bundle::parseManifest(manifestText);
  } catch (const std::runtime_error &error) {
    fail(KVQ_ERROR_BUNDLE, path.string(), ": ", error.what());
  }
  path = directory / manifest.codeObject;
  code = readFile(path);
  if (!manifest.codeDigest)
    return;
  const bundle::CodeDigest expected = *manifest.codeDigest;
  const auto actual = bundle::CodeDigest::of(code);
  if (actual.bytes != expected.bytes || actual.crc32 != expected.crc32)
    fail(KVQ_ERROR_BUNDLE, path.string(), ": expected ", expected.bytes,
         " bytes with CRC-32 ", expected.crc32, ", as the manifest says, got ",
         actual.bytes, " bytes with CRC-32 ", actual.crc32,
         "; the file is damaged or is another bundle's, so compile it again");
}

KvqBundle::KvqBundle(const std::filesystem::path &directory, KvqBackend kind) {
  BundleFiles files(directory);
  manifestText = std::move(files.manifestText);
  manifest = std::move(files.manifest);
  try {
    backend = openBackend(manifest, std::move(files.code),
                          kind == KVQ_BACKEND_EMULATOR);
    for (const bundle::Entry &entry : manifest.entries) {
      entries.push_back({*this, entry, EntryPlan(entry), {}});
      entries.back().plan.shareConstants(*backend);
      for (const bundle::Launch &launch : entry.launches)
        entries.back().kernels.push_back(backend->findKernel(launch));
    }
  } catch (const Error &error) {
    if (error.status != KVQ_ERROR_BUNDLE)
      throw;
    fail(error.status, (directory / manifest.codeObject).string(), ": ",
         error.what());
  }
  gpu = dynamic_cast<const Gpu *>(backend.get());
  device = backend->deviceName();
}

void KvqEntry::launch(std::span<const KvqTensor> tensors, void *scratch,
                      uint64_t scratchBytes, void *stream,
                      HostIndices hostIndices) const {
  // Every refusal must come before the first kernel has written anything.
  Binding binding(plan, tensors);
  binding.bindMemory(scratch, scratchBytes);
  checkAliasing(binding);
  std::pmr::vector<KernelCall> calls = binding.prepare();
  if (hostIndices == HostIndices::Checked && !bundle.gpu)
    checkIndices(binding, *bundle.backend);

  for (size_t i = 0; i < calls.size(); ++i)
    calls[i].kernel = kernels[i];
  std::erase_if(calls, [](const KernelCall &call) {
    return std::ranges::count(call.grid, 0U) != 0;
  });
  bundle.backend->launch(calls, stream);
}
