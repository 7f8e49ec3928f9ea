// The element types that a manifest can name.

#ifndef KVQ_BUNDLE_DTYPE_H
#define KVQ_BUNDLE_DTYPE_H

#include <array>
#include <cstdint>
#include <string_view>

namespace kvq::bundle {

struct DType {
  const char *name;
  int64_t bytes;
};

/// In the order of the runtime's KvqDType.
inline constexpr std::array<DType, 6> dtypes = {
    {{"bf16", 2}, {"f16", 2}, {"f32", 4}, {"u8", 1}, {"i32", 4}, {"i64", 8}}};

/// Returns null for an unknown name.
constexpr const DType *findDType(std::string_view name) {
  for (const DType &dtype : dtypes)
    if (dtype.name == name)
      return &dtype;
  return nullptr;
}

} // namespace kvq::bundle

#endif // KVQ_BUNDLE_DTYPE_H
