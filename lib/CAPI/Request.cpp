#include "Request.h"

#include "kvq/Compiler/ScheduleFile.h"
#include "kvq/Dialect/KVQ/IR/Presets.h"
#include "kvq/Dialect/KVQ/IR/Spelling.h"
#include "kvq/Support/Limits.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Process.h"

namespace mlir::kvq {

std::vector<Flag> getFlags(Request &request) {
  constexpr auto general = Flag::Role::General;
  constexpr auto required = Flag::Role::RequiredOfLayer;
  constexpr auto optional = Flag::Role::OptionalOfLayer;
  constexpr auto ofModel = Flag::Role::OfModel;
  BackendOptions &backend = request.backend;
  LayerConfig &layer = request.layer;
  ModelOptions &model = request.model;
  return {
      {general, "chip", &backend.chip, "name", "The target; has no default"},
      {general, "o", &request.output, "path",
       "The bundle's directory, or the file for --emit"},
      {general, "emit", &request.emit, "level",
       "Print graph, fused, reference, or a level of the chip down to asm, "
       "instead of writing a bundle; with --model, report or plan"},
      {general, "splits", &backend.splits, "N",
       "Fix the number of splits of each sequence"},
      {general, "pipeline-options", &backend.pipelineOptions,
       "\"name=value ...\"", "Options of the chip's pipeline"},
      {general, "explain", &request.explain, "",
       "Say which lowerings were chosen, and why"},
      {general, "tune", &request.tunes, "",
       "First time other schedules on the GPU, or count them on the emulator, "
       "and save the winners for later compiles"},
      {general, "tune-batch", &request.tuning.batch, "N",
       "The sequences of a decode that a GPU times, in place of 32"},
      {general, "tune-context", &request.tuning.context, "N",
       "The tokens of each sequence that a GPU times, in place of 8k"},
      {general, "schedules", &request.schedules, "file|none",
       "The winners' file, in place of schedules.json in kvq's cache folder"},

      {required, "preset", &layer.preset, "name",
       "The cache's format: a name such as kvq_4bit, or a #kvq.format"},
      {required, "layout", &layer.layout, "aos|soa",
       "The order of the bytes in a block"},
      {required, "head-dim", &layer.headDim, "N", "Channels in a head"},
      {required, "q-heads", &layer.queryHeads, "N", "Query heads"},
      {required, "kv-heads", &layer.kvHeads, "N", "Key and value heads"},
      {required, "block-size", &layer.blockSize, "N", "Tokens in a block"},
      {required, "dtype", &layer.dtype, "bf16|f16",
       "The type of keys, values, queries and outputs"},

      {optional, "key", &layer.key, "encoding",
       "Replaces the preset's key encoding: codebook3, uniform2, qjl4, mxfp4, "
       "nvfp4, bf16, fp8, an attribute, or a list of parts"},
      {optional, "value", &layer.value, "encoding",
       "Replaces the preset's value encoding"},
      {optional, "key-rotation", &layer.keyRotation, "rotation",
       "Replaces the preset's: none, hadamard, hadamard<seed=N> or "
       "orthogonal<seed=N>"},
      {optional, "value-rotation", &layer.valueRotation, "rotation",
       "The same for the values"},
      {optional, "key-scale", &layer.keyScale, "granularity",
       "Both entries take a key_scale: per_tensor, per_head or per_channel"},
      {optional, "value-scale", &layer.valueScale, "granularity",
       "The same for a value_scale"},
      {optional, "rope-channels", &layer.ropeChannels, "N",
       "Channels of a key that RoPE turns, in place of all, for kvq's and "
       "Octave's presets"},
      {optional, "value-dim", &layer.valueDim, "N",
       "Channels in a value, in place of head-dim"},
      {optional, "latent", &layer.latent, "",
       "A key starts with its value, as in MLA, and only the rest of it is "
       "stored"},
      {optional, "sparse", &layer.sparse, "",
       "Attention takes each query row's slots, in place of block_table and "
       "seq_lens"},
      {optional, "max-query-len", &layer.maxQueryLength, "N",
       "The most query tokens of one sequence; above 1, attention takes "
       "query_start_loc"},
      {optional, "raw-chunk", &layer.rawChunk, "",
       "Attention takes the query tokens' keys and values unquantized, as "
       "chunk_key and chunk_value"},
      {optional, "sinks", &layer.sinks, "",
       "Attention takes a sink logit for each query head"},
      {optional, "window", &layer.window, "N",
       "A query token sees only the last N tokens"},
      {optional, "soft-cap", &layer.softCap, "X",
       "Each logit becomes X * tanh(logit / X)"},
      {optional, "scale", &layer.scale, "X",
       "Multiplies each logit, in place of 1 / sqrt(head-dim)"},
      {optional, "lookahead", &layer.lookahead, "N",
       "A query token also sees the next N tokens"},
      {optional, "alibi", &layer.alibi, "",
       "Attention takes alibi_slopes, one for each query head"},
      {optional, "tree-mask", &layer.treeMask, "",
       "Attention takes a tree_mask of the new tokens that each row sees"},
      {optional, "spans", &layer.spans, "",
       "Attention takes span_ends, up to which each row sees later tokens"},

      {ofModel, "model", &model.config, "config.json",
       "Compile every layer of this Hugging Face model, in its own shape"},
      {ofModel, "like", &model.like, "type",
       "Read the model as this model_type, whose attention it has"},
      {ofModel, "tp", &model.ranks, "N", "The ranks of tensor parallelism"},
      {ofModel, "skip-layers", &model.skipLayers, "none|boundary,I,J,...",
       "The layers that stay unquantized, in place of the default ones"},
      {ofModel, "memory", &model.memory, "size",
       "Count what fits in this memory of each rank, such as 40GiB"},
      {ofModel, "context", &model.context, "N",
       "The tokens of one conversation, in place of the model's most"},

      {Flag::Role::Internal, "call", &request.call},
  };
}

// Each gives what it expected if `text` is not that, and otherwise nothing.

static StringRef readValue(StringRef text, std::string &value) {
  value = text.str();
  return "";
}

static StringRef readValue(StringRef text, int64_t &value) {
  // As in "a context of 32k".
  text = text.trim();
  const int64_t unit = text.consume_back_insensitive("k")   ? 1 << 10
                       : text.consume_back_insensitive("m") ? 1 << 20
                                                            : 1;
  return text.getAsInteger(10, value) || llvm::MulOverflow(value, unit, value)
             ? "a 64-bit integer, such as 4096 or 4k"
             : "";
}

static StringRef readValue(StringRef text, double &value) {
  return text.trim().getAsDouble(value) ? "a number" : "";
}

static StringRef readValue(StringRef text, bool &value) {
  const std::string name = canonicalName(text);
  value = name == "true";
  return value || name == "false" ? "" : "true or false";
}

template <typename Type>
static StringRef readValue(StringRef text, std::optional<Type> &value) {
  return readValue(text, value.emplace());
}

static LogicalResult readOption(Location loc, ArrayRef<Flag> flags,
                                StringRef name, StringRef text) {
  const auto names =
      llvm::map_to_vector(flags, [](const Flag &flag) { return flag.name; });
  const size_t index = llvm::find(names, name) - names.begin();
  if (index == flags.size())
    return emitError(loc) << "expected an option among "
                          << llvm::join(names, ", ") << ", but got '" << name
                          << "'";
  const StringRef expected = std::visit(
      [&](auto *field) { return readValue(text, *field); }, flags[index].field);
  if (expected.empty())
    return success();
  return emitError(loc) << "expected --" << name << " to be " << expected
                        << ", but got '" << text << "'";
}

/// MLIR wants a point in each float. Gives one to numbers such as 2, 1e-05 and
/// .5 wherever an attribute of a format has floats: in lists, and as a scale.
static std::string withDecimalPoints(StringRef attribute) {
  std::string result;
  int listDepth = 0;
  while (!attribute.empty()) {
    const StringRef word = attribute.take_while([](char c) {
      return llvm::isAlnum(c) || c == '.' || c == '-' || c == '+' || c == '_';
    });
    if (word.empty()) {
      listDepth += (attribute.front() == '[') - (attribute.front() == ']');
      result += attribute.front();
      attribute = attribute.drop_front();
      continue;
    }
    attribute = attribute.drop_front(word.size());
    const StringRef before = StringRef(result).rtrim();
    const bool takesFloat = (listDepth > 0 && !before.ends_with("=")) ||
                            before.rtrim(" \t\r\n=").ends_with("scale");
    StringRef rest = word;
    const bool isNegative = rest.consume_front("-");
    rest.consume_front("+");
    const StringRef whole = rest.take_while(llvm::isDigit);
    rest = rest.drop_front(whole.size());
    const bool hasPoint = rest.starts_with(".");
    const bool isNumber =
        hasPoint ||
        (!whole.empty() && (rest.empty() || rest.starts_with_insensitive("e")));
    if (!takesFloat || !isNumber) {
      result += word;
      continue;
    }
    result += (Twine(isNegative ? "-" : "") + (whole.empty() ? "0" : whole) +
               (hasPoint ? "" : ".0") + rest)
                  .str();
  }
  return result;
}

static LogicalResult checkLayerFlags(Location loc, ArrayRef<Flag> flags,
                                     const llvm::StringSet<> &given,
                                     bool hasProgram) {
  const bool hasEncodings = given.contains("key") && given.contains("value");
  std::string wrong;
  for (const Flag &flag : flags) {
    const bool isRequired = flag.role == Flag::Role::RequiredOfLayer &&
                            !(flag.name == "preset" && hasEncodings);
    const bool isGiven = given.contains(flag.name);
    if (isGiven && flag.role == Flag::Role::OfModel && !hasProgram)
      return emitError(loc) << "expected --model with --" << flag.name;
    if (hasProgram ? isGiven && flag.role != Flag::Role::General &&
                         flag.role != Flag::Role::Internal
                   : isRequired && !isGiven)
      wrong += (" --" + flag.name).str();
  }
  if (wrong.empty())
    return success();
  return emitError(loc) << (hasProgram
                                ? "a program states its own layer; remove"
                                : "expected a program, or else also")
                        << wrong;
}

/// Checks the flags beside --model, and fills in those that it makes optional.
static LogicalResult completeModelRequest(Location loc,
                                          const llvm::StringSet<> &given,
                                          Request &request) {
  std::string wrong;
  for (const StringRef name :
       {"head-dim", "q-heads", "kv-heads", "window", "soft-cap", "scale",
        "value-dim", "lookahead", "alibi", "tree-mask", "spans"})
    if (given.contains(name))
      wrong += (" --" + name).str();
  if (!wrong.empty())
    return emitError(loc) << "a model states its own layers; remove" << wrong;
  if (!given.contains("preset") &&
      !(given.contains("key") && given.contains("value")))
    return emitError(loc,
                     "expected --preset, or --key and --value, with --model");
  if (request.emit && request.emit != "report" && request.emit != "plan")
    return emitError(loc)
           << "expected --emit to be report or plan with --model, but got '"
           << *request.emit << "'";
  if (!given.contains("layout") && !spellsFormat(request.layer.preset))
    request.layer.layout = "soa";
  if (!given.contains("block-size"))
    request.layer.blockSize = 32;
  if (!given.contains("max-query-len"))
    request.layer.maxQueryLength = 8192;
  return success();
}

/// Checks the flags of tuning, and finds its file.
static LogicalResult
completeTuning(Location loc, const llvm::StringSet<> &given, Request &request) {
  for (auto [name, value] :
       {std::pair("tune-batch", request.tuning.batch),
        std::pair("tune-context", request.tuning.context)}) {
    if (given.contains(name) && !request.tunes)
      return emitError(loc) << "expected --tune with --" << name;
    if (value < 1 || value > limits::sequence)
      return emitError(loc) << "expected --" << name << " to be from 1 to "
                            << limits::sequence << ", but got " << value;
  }
  std::string &file = request.schedules;
  const bool isFlag = given.contains("schedules");
  if (!isFlag)
    file = llvm::sys::Process::GetEnv("KVQ_SCHEDULES").value_or("");
  if (!isFlag && file.empty())
    file = getDefaultScheduleFile();
  else if (canonicalName(file) == "none")
    file.clear();
  else if (!request.tunes && !llvm::sys::fs::exists(file))
    return emitError(loc) << "expected "
                          << (isFlag ? "--schedules" : "KVQ_SCHEDULES")
                          << " to be a file that --tune wrote, or none, but '"
                          << file << "' does not exist";
  if (request.tunes && file.empty())
    return emitError(loc, "expected --schedules with a file for the winners of "
                          "--tune, but got none");
  return success();
}

FailureOr<Request> parseRequest(Location loc, ArrayRef<KvqOption> options,
                                bool hasProgram) {
  Request request;
  const std::vector<Flag> flags = getFlags(request);
  llvm::StringSet<> given;
  for (const auto &[index, option] : llvm::enumerate(options)) {
    if (!option.name || !option.value)
      return emitError(loc) << "expected a name and a value in option " << index
                            << ", but got null";
    if (!given.insert(option.name).second)
      return emitError(loc) << "expected --" << StringRef(option.name)
                            << " once, but got it twice";
    if (failed(readOption(loc, flags, option.name, option.value)))
      return failure();
  }
  for (std::string *name :
       {&request.backend.chip, &request.layer.layout, &request.layer.dtype})
    *name = canonicalName(*name);
  std::string &preset = request.layer.preset;
  preset =
      spellsFormat(preset) ? withDecimalPoints(preset) : canonicalName(preset);
  for (std::string *part :
       {&request.layer.key, &request.layer.value, &request.layer.keyRotation,
        &request.layer.valueRotation})
    *part = withDecimalPoints(*part);
  if (request.emit)
    request.emit = canonicalName(*request.emit);
  hasProgram |= request.call.has_value();
  request.hasModel = given.contains("model") && !hasProgram;
  if (failed(request.hasModel ? completeModelRequest(loc, given, request)
                              : checkLayerFlags(loc, flags, given, hasProgram)))
    return failure();
  if (failed(completeTuning(loc, given, request)))
    return failure();
  if (request.output == "-")
    request.output.clear();
  if (!request.emit && request.output.empty())
    return emitError(loc, "expected -o with a directory, or --emit");
  return request;
}

} // namespace mlir::kvq
