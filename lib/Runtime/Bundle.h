// What the C interface's handles point at.

#ifndef KVQ_LIB_RUNTIME_BUNDLE_H
#define KVQ_LIB_RUNTIME_BUNDLE_H

#include "Backend.h"
#include "kvq/Bundle/Manifest.h"
#include "kvq/Runtime/kvq.h"

#include <filesystem>

struct KvqEntry {
  void launch(std::span<const KvqTensor> tensors, void *scratch,
              uint64_t scratchBytes, void *stream) const;

  const KvqBundle &bundle;
  const kvq::bundle::Entry &description;
  /// The backend's handle for each launch.
  std::vector<void *> kernels;
};

struct KvqBundle {
  KvqBundle(const std::filesystem::path &directory, KvqBackend kind);

  std::string manifestText;
  kvq::bundle::Manifest manifest;
  std::unique_ptr<kvq::runtime::Backend> backend;
  std::string device;
  std::vector<KvqEntry> entries;
};

#endif // KVQ_LIB_RUNTIME_BUNDLE_H
