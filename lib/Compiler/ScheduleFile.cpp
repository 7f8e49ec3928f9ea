#include "kvq/Compiler/ScheduleFile.h"

#include "Output.h"
#include "kvq/Compiler/Input.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"

namespace mlir::kvq {

static constexpr int64_t fileVersion = 1;

static bool fromJSON(const llvm::json::Value &value, Winner &winner,
                     llvm::json::Path path) {
  llvm::json::ObjectMapper fields(value, path);
  ScheduleChoice &choice = winner.choice;
  // LLVM's own mapping of an unsigned wraps around.
  auto mapCount = [&](llvm::StringLiteral name, unsigned &count) {
    int64_t number = 0;
    if (!fields.map(name, number))
      return false;
    if (!llvm::isUInt<16>(number))
      path.field(name).report("expected a number from 0 to 65535");
    count = static_cast<unsigned>(number);
    return llvm::isUInt<16>(number);
  };
  return fields && mapCount("step-tokens", choice.stepTokens) &&
         mapCount("waves", choice.waves) &&
         mapCount("wave-queries", choice.waveQueries) &&
         fields.map("warm", choice.warm) &&
         fields.map("cooperative", choice.cooperative) &&
         fields.map("gpu", winner.gpu) &&
         fields.map("workload", winner.workload) &&
         fields.map("cost", winner.cost) &&
         fields.map("default_cost", winner.defaultCost);
}

static llvm::json::Value toJSON(const Winner &winner) {
  const ScheduleChoice &choice = winner.choice;
  return llvm::json::Object{
      {"step-tokens", choice.stepTokens},   {"waves", choice.waves},
      {"wave-queries", choice.waveQueries}, {"warm", choice.warm},
      {"cooperative", choice.cooperative},  {"gpu", winner.gpu},
      {"workload", winner.workload},        {"cost", winner.cost},
      {"default_cost", winner.defaultCost}};
}

namespace {
struct Contents {
  Winners winners;
  /// With any fields that this release does not know.
  llvm::json::Value whole = llvm::json::Object{
      {"version", fileVersion}, {"winners", llvm::json::Object()}};
};
} // namespace

static llvm::Error parse(StringRef text, Contents &contents) {
  if (llvm::Error error = llvm::json::parse(text).moveInto(contents.whole))
    return error;
  llvm::json::Path::Root root("schedules");
  llvm::json::ObjectMapper fields(contents.whole, root);
  int64_t version = 0;
  if (!fields || !fields.map("version", version))
    return root.getError();
  if (version != fileVersion)
    return llvm::createStringError("expected version " + Twine(fileVersion) +
                                   ", but got " + Twine(version));
  return fields.map("winners", contents.winners) ? llvm::Error::success()
                                                 : root.getError();
}

static llvm::Expected<Contents> read(StringRef path) {
  Contents contents;
  if (!llvm::sys::fs::exists(path))
    return contents;
  Input bytes = readInput(path, largestConfig);
  Input text = bytes ? decodeText(**bytes, largestConfig) : bytes.takeError();
  if (!text)
    return text.takeError();
  if (llvm::Error error = parse((*text)->getBuffer(), contents))
    return llvm::createStringError("cannot read the schedules in '" + path +
                                   "': " + toString(std::move(error)));
  return contents;
}

std::string getDefaultScheduleFile() {
  auto variable = [](StringRef name) {
    return llvm::sys::Process::GetEnv(name).value_or("");
  };
  SmallString<128> folder(variable("KVQ_CACHE_DIR")), path;
  if (folder.empty()) {
    const std::string shared = variable("XDG_CACHE_HOME");
    llvm::sys::path::append(folder, shared.empty() ? "~/.cache" : shared,
                            "kvq");
  }
  llvm::sys::fs::expand_tilde(folder, path);
  return path.starts_with("~") ? "" : (path + "/schedules.json").str();
}

FailureOr<Winners> readWinners(Location loc, StringRef path) {
  llvm::Expected<Contents> contents = read(path);
  if (!contents)
    return emitError(loc) << toString(contents.takeError());
  return std::move(contents->winners);
}

LogicalResult saveWinner(Location loc, StringRef path, StringRef kernel,
                         const Winner &winner) {
  return writeFiles(loc, [&](OutputFiles &files) {
    // From here on other writers wait.
    files.createDirectories(
        std::filesystem::absolute(path.str()).parent_path());
    llvm::Expected<Contents> contents = read(path);
    if (!contents)
      throw std::runtime_error(toString(contents.takeError()));
    (*contents->whole.getAsObject()->getObject("winners"))[kernel.str()] =
        toJSON(winner);
    files.add(path.str())
        .append(llvm::formatv("{0:2}\n", contents->whole).str());
  });
}

TunedSchedules getChoices(const Winners &winners) {
  TunedSchedules choices;
  for (const auto &[kernel, winner] : winners)
    choices[kernel] = winner.choice;
  return choices;
}

} // namespace mlir::kvq
