// The command line of kvq-opt.

#include "kvq/Compiler/kvq.h"
#include "kvq/Registration.h"
#include "mlir/IR/DialectRegistry.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int kvqOptMain(int argc, char **argv) {
  mlir::DialectRegistry registry;
  mlir::kvq::registerDialects(registry);
  mlir::kvq::registerPasses();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Runs passes on kvq IR\n", registry));
}
