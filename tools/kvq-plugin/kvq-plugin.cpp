// What mlir-opt's --load-dialect-plugin and --load-pass-plugin look for.

#include "kvq/Registration.h"
#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"

extern "C" mlir::DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "kvq", KVQ_VERSION,
          [](mlir::DialectRegistry *registry) {
            mlir::kvq::registerDialects(*registry);
          }};
}

extern "C" mlir::PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "kvq", KVQ_VERSION,
          mlir::kvq::registerPasses};
}
