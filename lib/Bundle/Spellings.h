// How manifest.json spells each enumerator, in declaration order.

#ifndef KVQ_LIB_BUNDLE_SPELLINGS_H
#define KVQ_LIB_BUNDLE_SPELLINGS_H

#include <array>

namespace kvq::bundle {

inline constexpr std::array accessSpellings = {"read", "write", "read_write"};
inline constexpr std::array argumentKindSpellings = {"pointer", "scratch",
                                                     "extent", "byte_stride"};

} // namespace kvq::bundle

#endif // KVQ_LIB_BUNDLE_SPELLINGS_H
