// What each op says about the layouts of its tiles.

#ifndef KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_LAYOUTRULES_H
#define KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_LAYOUTRULES_H

#include "kvq/Dialect/Workgroup/Transforms/Layouts.h"

#include "llvm/ADT/EquivalenceClasses.h"

namespace mlir::kvq::wg {

/// Tiles that must share a layout, such as an elementwise op's, form a class.
class LayoutClasses {
public:
  explicit LayoutClasses(KernelOp kernel);

  /// Null while the tile's class has none.
  const Layout *find(Value tile) const;
  void assign(Value tile, const Layout &layout);
  /// An op of this kind that makes a tile of the class, or null.
  template <typename Op>
  Op findProducer(Value tile) const {
    for (Value member : classes.members(tile))
      if (auto op = member.getDefiningOp<Op>())
        return op;
    return nullptr;
  }

  /// Those of the kernel that have no layout in their type.
  SmallVector<Value> tiles;

private:
  void join(ValueRange values);
  void joinThrough(Operation *op);

  llvm::EquivalenceClasses<Value> classes;
  DenseMap<Value, Layout> layouts;
};

/// Proposes a layout for one tile, once those that it follows from are known.
struct LayoutRule {
  /// A class takes the proposal of the first kind that any of its tiles has.
  enum Rank : uint8_t {
    /// From a load or a product's result.
    Anchor,
    /// From the tile that it is computed from.
    Forward,
    /// From an op that uses it.
    Backward,
    /// From a larger tile that it is repeated over. Moving the small one is
    /// cheap.
    Broadcast,
    /// From its own reduction.
    LastResort
  };

  Rank rank;
  Value tile;
  std::function<std::optional<Layout>()> propose;
  /// If the class gets another layout, this operand must be converted.
  OpOperand *use = nullptr;
  /// If the class gets another layout, the op's result must be converted.
  bool bindsResult = false;
};

/// The rules refer to `classes`.
SmallVector<LayoutRule> collectLayoutRules(KernelOp kernel,
                                           const LayoutClasses &classes,
                                           const Target &target);

} // namespace mlir::kvq::wg

#endif // KVQ_LIB_DIALECT_WORKGROUP_TRANSFORMS_LAYOUTRULES_H
