// A JSON value that knows its path, for errors. Internal.

#ifndef KVQ_BUNDLE_JSONFIELD_H
#define KVQ_BUNDLE_JSONFIELD_H

#include <nlohmann/json_fwd.hpp>

#include <limits>
#include <span>
#include <string_view>

namespace kvq::bundle {

/// A value of the wrong kind throws std::runtime_error, with its path. Each
/// field keeps its document alive.
class JsonField {
public:
  /// `name` starts every path.
  static JsonField parse(std::string_view text, std::string name);

  void expect(bool holds, const std::string &expected) const;

  bool isObject() const;
  /// A null counts as absent.
  bool has(const std::string &key) const;
  JsonField operator[](const std::string &key) const;
  std::vector<std::string> keys() const;

  std::vector<JsonField> elements() const;
  std::vector<JsonField> exactly(size_t count) const;
  /// `what` names the elements.
  std::vector<JsonField> atMost(size_t count, const std::string &what) const;

  bool boolean() const;
  bool isString() const;
  const std::string &string() const;
  /// The index of this string.
  size_t oneOf(std::span<const char *const> spellings) const;
  int64_t integer(int64_t least = std::numeric_limits<int64_t>::min(),
                  int64_t most = std::numeric_limits<int64_t>::max()) const;

private:
  JsonField(std::shared_ptr<const nlohmann::json> value, std::string path)
      : value(std::move(value)), path(std::move(path)) {}

  std::shared_ptr<const nlohmann::json> value;
  std::string path;
};

} // namespace kvq::bundle

#endif // KVQ_BUNDLE_JSONFIELD_H
