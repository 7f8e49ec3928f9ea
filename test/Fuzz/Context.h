// The context of the fuzzers that need one.

#ifndef KVQ_TEST_FUZZ_CONTEXT_H
#define KVQ_TEST_FUZZ_CONTEXT_H

#include "Fuzz.h"
#include "mlir/IR/Diagnostics.h"

namespace kvq::fuzzing {

/// Gives whether `read` succeeds with the context. It must say why if not.
inline bool withContext(llvm::function_ref<bool(mlir::MLIRContext &)> read) {
  // A context is slow to make, and frees nothing while it lives.
  constexpr unsigned usesOfOne = 2000;
  static std::optional<mlir::MLIRContext> context;
  static unsigned uses = 0;
  if (uses++ % usesOfOne == 0)
    context.emplace(mlir::MLIRContext::Threading::DISABLED);
  bool hasError = false;
  const mlir::ScopedDiagnosticHandler note(
      &*context, [&](mlir::Diagnostic &diagnostic) {
        hasError |=
            diagnostic.getSeverity() == mlir::DiagnosticSeverity::Error &&
            !diagnostic.str().empty();
      });
  const bool isAccepted = read(*context);
  require(isAccepted || hasError, "a refusal has a diagnostic");
  return isAccepted;
}

} // namespace kvq::fuzzing

#endif // KVQ_TEST_FUZZ_CONTEXT_H
