// The command line of kvq-opt.

#include "Session.h"
#include "kvq/Bundle/OutputFiles.h"
#include "kvq/Compiler/Compiler.h"
#include "kvq/Compiler/Input.h"
#include "kvq/Registration.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"

using namespace mlir;
using namespace mlir::kvq;

/// As mlir-opt, but it reads and writes files as kvq-compile does.
static LogicalResult optimize(StringRef input, StringRef output,
                              DialectRegistry &registry,
                              const MlirOptMainConfig &config) {
  Session session(llvm::errs(), "kvq-opt");
  Input bytes = readInput(input, largestProgram);
  Input program = bytes ? decodeProgram(**bytes) : bytes.takeError();
  if (!program)
    return emitError(session.getLoc()) << toString(program.takeError());
  if (output == "-")
    return MlirOptMain(llvm::outs(), std::move(*program), registry, config);
  std::string text;
  llvm::raw_string_ostream os(text);
  if (failed(MlirOptMain(os, std::move(*program), registry, config)))
    return failure();
  return writeFile(session.getLoc(), output, text);
}

int kvqOptMain(int argc, char **argv) {
  DialectRegistry registry;
  registerDialects(registry);
  registerPasses();
  const auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "Runs passes on kvq IR\n", registry);
  const auto config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));
  const llvm::InitLLVM initLLVM(argc, argv);
  ::kvq::bundle::reportFileSizeLimit();
  return asMainReturnCode(optimize(input, output, registry, config));
}
