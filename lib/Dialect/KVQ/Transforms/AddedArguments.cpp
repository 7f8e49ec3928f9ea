#include "AddedArguments.h"

#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "llvm/ADT/StringSet.h"

namespace mlir::kvq {

static constexpr StringLiteral nameAttribute = KVQDialect::tensorNameAttribute;

static llvm::StringSet<> listNames(func::FuncOp function) {
  llvm::StringSet<> names;
  SmallVector<DictionaryAttr> attributes;
  function.getAllArgAttrs(attributes);
  function.getAllResultAttrs(attributes);
  for (const DictionaryAttr each : attributes)
    if (auto name = each.getAs<StringAttr>(nameAttribute))
      names.insert(name);
  return names;
}

BlockArgument AddedArguments::add(StringRef name, Type type) {
  const llvm::StringSet<> taken = listNames(function);
  const std::string free =
      findFreeName(name, [&](StringRef each) { return taken.contains(each); });
  Builder b(function);
  std::ignore = function.insertArgument(
      function.getNumArguments(), type,
      b.getDictionaryAttr(b.getNamedAttr(nameAttribute, b.getStringAttr(free))),
      function.getLoc());
  return function.getArguments().back();
}

Value AddedArguments::forEachOf(Value indices, StringRef name, unsigned bits,
                                int64_t columns) {
  SmallVector<int64_t> shape{cast<ShapedType>(indices.getType()).getDimSize(0)};
  if (columns != 0)
    shape.push_back(columns);
  const Type type = RankedTensorType::get(
      shape, IntegerType::get(function.getContext(), bits));
  Value &argument = shared[{indices, name, type}];
  if (!argument)
    argument = add(name, type);
  return argument;
}

void AddedArguments::addResult(BlockArgument cache, Value latest) {
  Operation *end = function.front().getTerminator();
  end->insertOperands(end->getNumOperands(), latest);
  std::ignore =
      function.insertResult(function.getNumResults(), latest.getType(),
                            function.getArgAttrDict(cache.getArgNumber()));
}

} // namespace mlir::kvq
