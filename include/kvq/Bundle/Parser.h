// Reads a bundle's manifest.json.

#ifndef KVQ_BUNDLE_PARSER_H
#define KVQ_BUNDLE_PARSER_H

#include "kvq/Bundle/Manifest.h"

#include <string_view>

namespace kvq::bundle {

inline constexpr size_t maxRank = 8;

/// Throws std::runtime_error, naming the field at fault, unless `text` is a
/// manifest of a known version whose parts agree with each other.
Manifest parseManifest(std::string_view text);

} // namespace kvq::bundle

#endif // KVQ_BUNDLE_PARSER_H
