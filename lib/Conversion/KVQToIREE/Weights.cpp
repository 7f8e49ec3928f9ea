#include "Weights.h"

#include "Unregistered.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/BitVector.h"

namespace mlir::kvq::iree {

static void declareParameter(ModuleOp module, StringAttr symbol,
                             StringAttr name, Value weight) {
  auto b =
      ImplicitLocOpBuilder::atBlockBegin(weight.getLoc(), module.getBody());
  std::string text;
  llvm::raw_string_ostream(text)
      << "parameter.named<\"model\"::" << name << ">";
  createOp(b, "util.global", {}, {},
           {{"sym_name", symbol},
            {"sym_visibility", b.getStringAttr("private")},
            {"type", TypeAttr::get(weight.getType())},
            {"initial_value", OpaqueAttr::get(b.getStringAttr("flow"), text,
                                              weight.getType())}});
}

LogicalResult turnWeightsIntoParameters(ModuleOp module) {
  DenseMap<StringAttr, Type> declared;
  for (auto function : module.getOps<func::FuncOp>()) {
    if (function.isExternal())
      continue;
    auto b = ImplicitLocOpBuilder::atBlockBegin(function.getLoc(),
                                                &function.front());
    BitVector weights(function.getNumArguments());
    for (BlockArgument weight : function.getArguments()) {
      const unsigned index = weight.getArgNumber();
      if (!function.getArgAttr(index, KVQDialect::weightAttribute))
        continue;
      const auto name = function.getArgAttrOfType<StringAttr>(
          index, KVQDialect::tensorNameAttribute);
      auto type = dyn_cast<RankedTensorType>(weight.getType());
      if (!name || !type || !type.hasStaticShape() || !function.isPublic() ||
          function.getArgAttr(index, "iree.abi.consume"))
        return emitError(weight.getLoc())
               << "expected a weight to be a tensor of static shape with a "
                  "kvq.name, which a public function only reads, but got "
               << weight.getType();
      const StringAttr symbol =
          b.getStringAttr("kvq_weight." + name.getValue());
      const auto [known, isNew] = declared.try_emplace(name, type);
      if (known->second != type)
        return emitError(weight.getLoc())
               << "expected the weight " << name << " to be " << known->second
               << " in every function, but got " << type;
      if (isNew)
        declareParameter(module, symbol, name, weight);
      weight.replaceAllUsesWith(
          createOp(b, "util.global.load", {}, type,
                   {{"global", FlatSymbolRefAttr::get(symbol)},
                    {"is_immutable", b.getUnitAttr()}})
              ->getResult(0));
      weights.set(index);
    }
    if (failed(function.eraseArguments(weights)))
      return failure();
  }
  return success();
}

} // namespace mlir::kvq::iree
