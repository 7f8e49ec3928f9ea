#include "Session.h"

#include "JobThread.h"
#include "Request.h"
#include "kvq/Bundle/OutputFiles.h"
#include "kvq/Compiler/Input.h"
#include "kvq/Compiler/ScheduleFile.h"
#include "kvq/Dialect/KVQ/Transforms/Call.h"
#include "kvq/Registration.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassRegistry.h"
#include "llvm/Support/WithColor.h"

namespace mlir::kvq {

Session::Session(raw_ostream &log, StringRef toolName)
    : log(log), toolName(toolName) {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.printOpOnDiagnostic(false);
}

LogicalResult Session::run(function_ref<LogicalResult()> job) {
  LogicalResult result = failure();
  if (llvm::Error error = runOnJobThread([&] { result = job(); }))
    return emitError(getLoc()) << toString(std::move(error));
  return result;
}

OwningOpRef<ModuleOp> Session::parse(const KvqProgram &program) {
  if (!program.data && program.size) {
    emitError(getLoc()) << "expected a program of " << program.size
                        << " bytes, but got null";
    return nullptr;
  }
  Input source = decodeProgram({StringRef(program.data, program.size),
                                program.name ? program.name : "<program>"});
  if (!source) {
    emitError(getLoc()) << toString(source.takeError());
    return nullptr;
  }
  sources.AddNewSourceBuffer(std::move(*source), SMLoc());
  return parseSourceFile<ModuleOp>(sources, &context);
}

void Session::protectInputs(ArrayRef<std::string> paths) {
  llvm::append_range(inputs, paths);
}

LogicalResult Session::writeOutput(StringRef path, StringRef text) {
  for (unsigned id = 1; id <= sources.getNumBuffers(); ++id)
    inputs.push_back(sources.getMemoryBuffer(id)->getBufferIdentifier().str());
  for (const std::string &input : inputs)
    if (::kvq::bundle::isSameFile(input == stdinName ? "/dev/stdin" : input,
                                  path.str()))
      return emitError(getLoc())
             << "expected -o to be a file of its own, but got '" << path
             << "', which is the input '" << input << "'";
  return writeFile(getLoc(), path, text);
}

LogicalResult Session::deliver(const Request &request, StringRef text,
                               raw_ostream &os) {
  if (!request.output.empty())
    return writeOutput(request.output, text);
  os << text;
  return success();
}

std::unique_ptr<Backend>
Session::createTunedBackend(const Request &request,
                            ArrayRef<ModuleOp> programs) {
  const Location loc = getLoc();
  if (request.tunes && failed(tune(loc, programs, request.backend,
                                   request.tuning, request.schedules, log)))
    return nullptr;
  const FailureOr<Winners> winners = readWinners(loc, request.schedules);
  if (failed(winners))
    return nullptr;
  inputs.push_back(request.schedules);
  BackendOptions options = request.backend;
  options.tuned = getChoices(*winners);
  return createBackend(loc, options);
}

LogicalResult Session::runModel(const Request &request, raw_ostream &os) {
  const Location loc = getLoc();
  // A plan is the same for every chip.
  const bool needsChip =
      !request.emit || request.tunes || !request.backend.chip.empty();
  if (needsChip && !createBackend(loc, request.backend))
    return failure();
  const FailureOr<ModelPlan> plan =
      planModel(loc, sources, request.model, request.layer);
  if (failed(plan))
    return failure();
  std::vector<OwningOpRef<ModuleOp>> programs;
  if (request.tunes)
    for (const auto &[name, layer] : plan->bundles)
      if (!programs.emplace_back(buildLayerProgram(loc, layer)))
        return failure();
  std::unique_ptr<Backend> backend;
  if (needsChip) {
    backend = createTunedBackend(
        request, llvm::map_to_vector(
                     programs, [](const auto &program) { return *program; }));
    if (!backend)
      return failure();
  }
  if (request.emit)
    return deliver(
        request, request.emit == "plan" ? toJson(*plan) : toReport(*plan), os);
  if (failed(compileModel(loc, *plan, *backend, request.output)))
    return failure();
  os << toReport(*plan);
  return success();
}

static OwningOpRef<ModuleOp> buildCallProgram(Location loc, StringRef json) {
  const FailureOr<Call> call = Call::parse(loc, json);
  OwningOpRef<ModuleOp> module = ModuleOp::create(loc);
  if (failed(call) || failed(buildFunction(*module, call->op, *call)) ||
      failed(verify(*module)))
    return nullptr;
  return module;
}

LogicalResult Session::compile(const KvqProgram *program,
                               ArrayRef<KvqOption> options, raw_ostream &os) {
  const Location loc = getLoc();
  const FailureOr<Request> request =
      parseRequest(loc, options, program != nullptr);
  if (failed(request))
    return failure();
  showRemarks = request->explain;
  if (request->hasModel)
    return runModel(*request, os);
  // A wrong chip is the first thing to say.
  if (!createBackend(loc, request->backend))
    return failure();
  const OwningOpRef<ModuleOp> module =
      program         ? parse(*program)
      : request->call ? buildCallProgram(loc, *request->call)
                      : buildLayerProgram(loc, request->layer);
  if (!module || failed(checkInlinedSize(*module)))
    return failure();
  const std::unique_ptr<Backend> backend =
      createTunedBackend(*request, *module);
  if (!backend)
    return failure();

  if (!request->emit) {
    const FailureOr<Bundle> bundle = kvq::compile(*module, *backend);
    return failed(bundle) ? failure()
                          : writeBundle(loc, request->output, *bundle);
  }
  std::string text;
  llvm::raw_string_ostream buffer(text);
  if (failed(emitLevel(*module, *backend, *request->emit, buffer)))
    return failure();
  return deliver(*request, text, os);
}

/// Whether the program's locations are those of a source that it was made from.
static bool pointsElsewhere(ModuleOp module, StringRef ownName) {
  auto check = [&](Operation *op) {
    auto place = op->getLoc()->findInstanceOf<FileLineColLoc>();
    // Bytecode has the locations of its own text.
    return WalkResult(success(!place || place.getFilename() == ownName ||
                              place.getFilename().strref().ends_with(".mlir")));
  };
  return module.walk(check).wasInterrupted();
}

LogicalResult Session::runPipeline(const KvqProgram &program,
                                   StringRef pipeline, raw_ostream &os) {
  registerPasses();
  // Left on, the anchor would select the modules inside the program's own.
  StringRef elements = pipeline.trim();
  if (elements.ends_with(")") && elements.consume_front("builtin.module("))
    elements = elements.drop_back();
  PassManager passes(&context, ModuleOp::getOperationName());
  std::string reason;
  llvm::raw_string_ostream reasonStream(reason);
  if (failed(parsePassPipeline(elements, passes, reasonStream)))
    return emitError(getLoc()) << "cannot parse the pipeline '" << pipeline
                               << "': " << StringRef(reason).trim();

  OwningOpRef<ModuleOp> module = parse(program);
  if (!module)
    return failure();
  const bool keepsLocations = pointsElsewhere(
      *module,
      sources.getMemoryBuffer(sources.getMainFileID())->getBufferIdentifier());
  if (failed(passes.run(*module)))
    return failure();
  module->print(os, OpPrintingFlags().enableDebugInfo(keepsLocations));
  return success();
}

static KvqSeverity getSeverity(const Diagnostic &diagnostic) {
  switch (diagnostic.getSeverity()) {
  case DiagnosticSeverity::Error:
    return KVQ_SEVERITY_ERROR;
  case DiagnosticSeverity::Warning:
    return KVQ_SEVERITY_WARNING;
  case DiagnosticSeverity::Remark:
    return KVQ_SEVERITY_REMARK;
  case DiagnosticSeverity::Note:
    return KVQ_SEVERITY_NOTE;
  }
  llvm_unreachable("a diagnostic has one of four severities");
}

void Session::record(const Diagnostic &diagnostic) {
  Message message = {getSeverity(diagnostic), diagnostic.str()};
  if (auto place = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>()) {
    message.file = place.getFilename().str();
    message.line = place.getLine();
    message.column = place.getColumn();
  }
  messages.push_back(std::move(message));
  for (const Diagnostic &note : diagnostic.getNotes())
    record(note);
}

/// Fails for a diagnostic that should be shown with its source line.
LogicalResult Session::report(Diagnostic &diagnostic) {
  const KvqSeverity severity = getSeverity(diagnostic);
  if (severity == KVQ_SEVERITY_REMARK && !showRemarks)
    return success();
  record(diagnostic);
  if (!isa<UnknownLoc>(diagnostic.getLocation()))
    return failure();
  if (severity == KVQ_SEVERITY_REMARK)
    llvm::WithColor::remark(log, toolName);
  else if (severity == KVQ_SEVERITY_WARNING)
    llvm::WithColor::warning(log, toolName);
  else
    llvm::WithColor::error(log, toolName);
  log << diagnostic << "\n";
  for (const Diagnostic &note : diagnostic.getNotes())
    llvm::WithColor::note(log, toolName) << note << "\n";
  return success();
}

} // namespace mlir::kvq
