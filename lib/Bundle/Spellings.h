// How manifest.json spells each enumerator, in declaration order.

#ifndef KVQ_LIB_BUNDLE_SPELLINGS_H
#define KVQ_LIB_BUNDLE_SPELLINGS_H

#include <array>
#include <string_view>

namespace kvq::bundle {

inline constexpr std::array accessSpellings = {"read", "write", "read_write"};
inline constexpr std::array argumentKindSpellings = {"pointer", "scratch",
                                                     "extent", "byte_stride"};
inline constexpr std::string_view hexDigits = "0123456789abcdef";

} // namespace kvq::bundle

#endif // KVQ_LIB_BUNDLE_SPELLINGS_H
