// The JSON of a config.json, with errors at the place of each field.

#ifndef KVQ_LIB_COMPILER_CONFIGOBJECT_H
#define KVQ_LIB_COMPILER_CONFIGOBJECT_H

#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/SourceMgr.h"

namespace mlir::kvq {

/// A null field counts as absent. After an error, reads give nothing and no
/// more errors are reported, so a reader may check `hasFailed` once at its end.
class ConfigObject {
public:
  /// See ModelOptions::config.
  static FailureOr<ConfigObject> load(Location loc, llvm::SourceMgr &sources,
                                      StringRef config);

  const llvm::json::Value *get(StringRef key) const;
  /// The first of `keys` that is present, or else the first of them.
  StringRef pickKey(ArrayRef<StringRef> keys) const;
  /// In alphabetical order.
  SmallVector<StringRef> getKeys() const;
  /// Present, and neither false, 0 nor an empty list.
  bool isSet(StringRef key) const;

  std::optional<int64_t> getInteger(StringRef key, int64_t least, int64_t most);
  std::optional<double> getPositiveNumber(StringRef key);
  std::optional<bool> getBoolean(StringRef key);
  std::optional<StringRef> getString(StringRef key);
  const llvm::json::Array *getArray(StringRef key);
  std::optional<ConfigObject> getObject(StringRef key);

  /// Of the value, or of this object if it has no such key.
  Location locate(StringRef key, std::optional<size_t> index = {}) const;
  void refuse(StringRef key, const Twine &expected, const Twine &reason = "",
              std::optional<size_t> index = {});
  bool hasFailed() const { return file->hasFailed; }

private:
  struct File {
    StringAttr name;
    std::string text;
    llvm::json::Value root = nullptr;
    bool hasFailed = false;
  };

  ConfigObject(std::shared_ptr<File> file, const llvm::json::Object &object)
      : file(std::move(file)), object(&object) {}

  std::shared_ptr<File> file;
  const llvm::json::Object *object;
  /// The keys that lead here from the root.
  SmallVector<std::string> path;
};

} // namespace mlir::kvq

#endif // KVQ_LIB_COMPILER_CONFIGOBJECT_H
