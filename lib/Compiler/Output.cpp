#include "Output.h"

#include "kvq/Compiler/Compiler.h"
#include "kvq/Support/WriteInPlace.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/xxhash.h"

namespace fs = std::filesystem;

namespace mlir::kvq {

static constexpr const char *manifestName = "manifest.json";

/// The index that a killed compilation left may still name its interim files,
/// so only equal contents may take their names.
static std::string interimName(const std::string &name, const Bundle &bundle) {
  const std::string contents = toJson(bundle.manifest) + bundle.codeObject;
  return "interim-" + llvm::utohexstr(llvm::xxh3_64bits(contents)) + "-" + name;
}

static void addCodeAndManifest(OutputFiles &files, const fs::path &directory,
                               const ::kvq::bundle::Manifest &manifest,
                               const std::string &code) {
  files.createDirectories(directory);
  files.add(directory / manifest.codeObject).append(code);
  files.add(directory / manifestName).append(toJson(manifest));
}

void addBundle(OutputFiles &files, const fs::path &directory,
               const Bundle &bundle) {
  if (llvm::sys::fs::exists((directory / manifestName).string())) {
    ::kvq::bundle::Manifest interim = bundle.manifest;
    interim.codeObject = interimName(interim.codeObject, bundle);
    addCodeAndManifest(files, directory, interim, bundle.codeObject);
    files.removeLast(directory / interim.codeObject);
  }
  addCodeAndManifest(files, directory, bundle.manifest, bundle.codeObject);
}

std::string addInterimBundle(OutputFiles &files, const fs::path &directory,
                             const Bundle &bundle) {
  const fs::path interim = directory.parent_path() /
                           interimName(directory.filename().string(), bundle);
  addCodeAndManifest(files, interim, bundle.manifest, bundle.codeObject);
  files.removeLast(interim / manifestName);
  files.removeLast(interim / bundle.manifest.codeObject);
  files.removeLast(interim);
  return interim.filename();
}

LogicalResult writeFiles(Location loc, function_ref<void(OutputFiles &)> add) {
  try {
    OutputFiles files;
    add(files);
    files.commit();
    return success();
  } catch (const std::runtime_error &error) {
    return emitError(loc) << std::string(error.what());
  }
}

LogicalResult writeFile(Location loc, StringRef path, StringRef contents) {
  // A device or a pipe has no earlier contents, and cannot be replaced.
  if (std::error_code unknown;
      path != "-" && !fs::is_other(path.str(), unknown))
    return writeFiles(loc, [&](OutputFiles &files) {
      files.add(path.str()).append(contents);
    });
  if (const std::error_code error = writeInPlace(path, contents))
    return emitError(loc) << "cannot write '" << path
                          << "': " << error.message();
  return success();
}

LogicalResult writeBundle(Location loc, StringRef directory,
                          const Bundle &bundle) {
  return writeFiles(loc, [&](OutputFiles &files) {
    addBundle(files, directory.str(), bundle);
  });
}

} // namespace mlir::kvq
