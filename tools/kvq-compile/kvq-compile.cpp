#include "kvq/Compiler/Compiler.h"
#include "kvq/Registration.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;
using namespace mlir::kvq;
namespace cl = llvm::cl;

namespace {

cl::OptionCategory general("Compiling");
cl::OptionCategory layer("The layer, in place of a program");

template <typename Type>
struct Flag : cl::opt<Type> {
  Flag(StringRef name, StringRef value, cl::OptionCategory &category,
       StringRef help)
      : cl::opt<Type>(name, cl::value_desc(value), cl::cat(category),
                      cl::desc(help)) {}
};

cl::opt<std::string> program(cl::Positional, cl::desc("[program.mlir]"),
                             cl::cat(general));
Flag<std::string> chip("chip", "name", general, "The target; has no default");
Flag<std::string> output("o", "path", general,
                         "The bundle's directory, or the file for --emit");
Flag<std::string> emit("emit", "level", general,
                       "Print graph, fused, reference, or a level of the chip "
                       "down to asm, instead of writing a bundle");
Flag<int64_t> splits("splits", "N", general,
                     "Fix the number of parts for each sequence");
Flag<std::string> pipelineOptions("pipeline-options", "\"name=value ...\"",
                                  general, "Options of the chip's pipeline");
Flag<bool> explain("explain", "", general,
                   "Say which lowerings were chosen, and why");

Flag<std::string> preset("preset", "name", layer,
                         "The cache's format, such as turboquant_4bit_nc");
Flag<std::string> key("key", "encoding", layer,
                      "Replaces the preset's key encoding: codebook3, "
                      "uniform2, qjl4, mxfp4, bf16, fp8, or an attribute");
Flag<std::string> value("value", "encoding", layer,
                        "Replaces the preset's value encoding");
Flag<std::string> keyRotation("key-rotation", "rotation", layer,
                              "Replaces the preset's: none, hadamard, "
                              "hadamard<seed=N> or orthogonal<seed=N>");
Flag<std::string> valueRotation("value-rotation", "rotation", layer,
                                "The same for the values");
Flag<std::string> layout("layout", "aos|soa", layer,
                         "The order of the bytes in a block");
Flag<int64_t> headDim("head-dim", "N", layer, "Channels in a head");
Flag<int64_t> queryHeads("q-heads", "N", layer, "Query heads");
Flag<int64_t> kvHeads("kv-heads", "N", layer, "Key and value heads");
Flag<int64_t> blockSize("block-size", "N", layer, "Tokens in a block");
Flag<std::string> dtype("dtype", "bf16|f16", layer,
                        "The type of keys, values, queries and outputs");
Flag<int64_t> maxQueryLength("max-query-len", "N", layer,
                             "The most query tokens of one sequence; above 1, "
                             "attention takes query_start_loc");
Flag<bool> rawChunk("raw-chunk", "", layer,
                    "Attention takes the query tokens' keys and values "
                    "unquantized, as chunk_key and chunk_value");
Flag<bool> sinks("sinks", "", layer,
                 "Attention takes a sink logit for each query head");
Flag<int64_t> window("window", "N", layer,
                     "A query token sees only the last N tokens");
Flag<double> softCap("soft-cap", "X", layer,
                     "Each logit becomes X * tanh(logit / X)");

} // namespace

static bool isGiven(const cl::Option &flag) {
  return flag.getNumOccurrences() > 0;
}

template <typename Type>
static std::optional<Type> ifGiven(const Flag<Type> &flag) {
  return isGiven(flag) ? std::optional<Type>(flag.getValue()) : std::nullopt;
}

static LogicalResult checkFlags(Location loc) {
  SmallVector<cl::Option *> layerFlags = {&layout,  &headDim,   &queryHeads,
                                          &kvHeads, &blockSize, &dtype};
  SmallVector<cl::Option *> optionalLayerFlags = {
      &key,      &value, &keyRotation, &valueRotation, &maxQueryLength,
      &rawChunk, &sinks, &window,      &softCap};
  auto &withPreset =
      isGiven(key) && isGiven(value) ? optionalLayerFlags : layerFlags;
  withPreset.insert(withPreset.begin(), &preset);
  std::string wrong;
  for (const cl::Option *flag : layerFlags)
    if (isGiven(*flag) == isGiven(program))
      wrong += (" --" + flag->ArgStr).str();
  for (const cl::Option *flag : optionalLayerFlags)
    if (isGiven(*flag) && isGiven(program))
      wrong += (" --" + flag->ArgStr).str();
  if (!wrong.empty())
    return emitError(loc) << (isGiven(program)
                                  ? "a program states its own layer; remove"
                                  : "expected a program, or else also")
                          << wrong;
  if (!isGiven(emit) && (output.empty() || output == "-"))
    return emitError(loc, "expected -o with a directory, or --emit");
  return success();
}

static OwningOpRef<ModuleOp> getProgram(Location loc,
                                        llvm::SourceMgr &sources) {
  if (!isGiven(program))
    return buildLayerProgram(
        loc,
        {preset, layout, dtype, headDim, queryHeads, kvHeads, blockSize,
         ifGiven(maxQueryLength).value_or(1), sinks, ifGiven(window),
         ifGiven(softCap), key, value, keyRotation, valueRotation, rawChunk});
  auto file = llvm::MemoryBuffer::getFileOrSTDIN(program);
  if (!file) {
    emitError(loc) << "cannot read '" << program
                   << "': " << file.getError().message();
    return nullptr;
  }
  sources.AddNewSourceBuffer(std::move(*file), SMLoc());
  return parseSourceFile<ModuleOp>(sources, loc.getContext());
}

static LogicalResult run(Location loc, llvm::SourceMgr &sources) {
  if (failed(checkFlags(loc)))
    return failure();
  BackendOptions options = {.chip = chip, .pipelineOptions = pipelineOptions};
  if (isGiven(splits))
    options.splits = splits;
  const std::unique_ptr<Backend> backend = createBackend(loc, options);
  if (!backend)
    return failure();
  const OwningOpRef<ModuleOp> module = getProgram(loc, sources);
  if (!module)
    return failure();

  // Copied now, because linking resets every flag.
  const std::string path = output.empty() ? "-" : output.getValue();
  if (!isGiven(emit)) {
    const FailureOr<Bundle> bundle = compile(*module, *backend);
    return failed(bundle) ? failure() : writeBundle(loc, path, *bundle);
  }
  std::string text;
  llvm::raw_string_ostream os(text);
  if (failed(emitLevel(*module, *backend, emit, os)))
    return failure();
  return writeFile(loc, path, text);
}

/// Fails for a diagnostic that should be shown with its source line.
static LogicalResult reportWithoutSource(Diagnostic &diagnostic,
                                         bool showRemarks) {
  const bool isRemark = diagnostic.getSeverity() == DiagnosticSeverity::Remark;
  if (isRemark && !showRemarks)
    return success();
  if (!isa<UnknownLoc>(diagnostic.getLocation()))
    return failure();
  raw_ostream &os = llvm::errs();
  if (isRemark)
    llvm::WithColor::remark(os, "kvq-compile");
  else if (diagnostic.getSeverity() == DiagnosticSeverity::Warning)
    llvm::WithColor::warning(os, "kvq-compile");
  else
    llvm::WithColor::error(os, "kvq-compile");
  os << diagnostic << "\n";
  for (const Diagnostic &note : diagnostic.getNotes())
    llvm::WithColor::note(os, "kvq-compile") << note << "\n";
  return success();
}

int main(int argc, char **argv) {
  const llvm::InitLLVM initLLVM(argc, argv);
  cl::HideUnrelatedOptions({&general, &layer});
  cl::SetVersionPrinter(
      [](raw_ostream &os) { os << "kvq-compile " KVQ_VERSION "\n"; });
  cl::ParseCommandLineOptions(
      argc, argv, "Compiles kernels for a quantized KV cache into a bundle\n");

  DialectRegistry registry;
  registerDialects(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  llvm::SourceMgr sources;
  const SourceMgrDiagnosticHandler withSource(sources, &context);
  const ScopedDiagnosticHandler withoutSource(
      &context, [showRemarks = explain.getValue()](Diagnostic &diagnostic) {
        return reportWithoutSource(diagnostic, showRemarks);
      });
  return succeeded(run(UnknownLoc::get(&context), sources)) ? 0 : 1;
}
