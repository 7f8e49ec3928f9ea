// One job of the compiler, in a context of its own, with its diagnostics.

#ifndef KVQ_LIB_CAPI_SESSION_H
#define KVQ_LIB_CAPI_SESSION_H

#include "kvq/Compiler/kvq.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/Support/SourceMgr.h"

namespace mlir::kvq {

class Backend;
struct Request;

struct Message {
  KvqSeverity severity;
  std::string text;
  std::string file;
  unsigned line = 0;
  unsigned column = 0;
};

class Session {
public:
  /// Prints diagnostics to `log`, after `toolName` if they have no source line.
  explicit Session(raw_ostream &log, StringRef toolName = "");

  /// Calls `job` through runOnJobThread.
  LogicalResult run(function_ref<LogicalResult()> job);

  /// Keeps `writeOutput` from replacing these files. The program and the
  /// model's config are protected already.
  void protectInputs(ArrayRef<std::string> paths);
  LogicalResult writeOutput(StringRef path, StringRef text);

  /// See the C functions of these names.
  LogicalResult compile(const KvqProgram *program, ArrayRef<KvqOption> options,
                        raw_ostream &os);
  LogicalResult runPipeline(const KvqProgram &program, StringRef pipeline,
                            raw_ostream &os);

  Location getLoc() { return UnknownLoc::get(&context); }
  std::vector<Message> takeMessages() { return std::move(messages); }

private:
  OwningOpRef<ModuleOp> parse(const KvqProgram &program);
  LogicalResult deliver(const Request &request, StringRef text,
                        raw_ostream &os);
  /// With the saved schedules, after tuning `programs` if that is asked for.
  std::unique_ptr<Backend> createTunedBackend(const Request &request,
                                              ArrayRef<ModuleOp> programs);
  LogicalResult runModel(const Request &request, raw_ostream &os);
  LogicalResult report(Diagnostic &diagnostic);
  void record(const Diagnostic &diagnostic);

  raw_ostream &log;
  StringRef toolName;
  bool showRemarks = false;
  std::vector<std::string> inputs;
  std::vector<Message> messages;
  MLIRContext context{MLIRContext::Threading::DISABLED};
  llvm::SourceMgr sources;
  SourceMgrDiagnosticHandler withSource{sources, &context, log};
  ScopedDiagnosticHandler firstHandler{
      &context, [this](Diagnostic &diagnostic) { return report(diagnostic); }};
};

} // namespace mlir::kvq

#endif // KVQ_LIB_CAPI_SESSION_H
