// The classes and constraints that the ops share.

#ifndef KVQ_DIALECT_TILE_IR_TILEOPBASE_TD
#define KVQ_DIALECT_TILE_IR_TILEOPBASE_TD

include "kvq/Dialect/Tile/IR/TileBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def LayoutsOnAllOrNone : PredOpTrait<"all or none of its tiles have layouts",
    CPred<"::mlir::kvq::tile::hasLayoutsOnAllOrNone(&$_op)">>;

class Tile_Op<string mnemonic, list<Trait> traits = []>
    : Op<Tile_Dialect, mnemonic, !listconcat([LayoutsOnAllOrNone], traits)>;

// From one tile to another of a different shape, layout or element type.
class Tile_ReshapingOp<string mnemonic, Type from, Type to,
                       list<Trait> traits = []>
    : Tile_Op<mnemonic, !listconcat([Pure], traits)> {
  let arguments = (ins from:$source);
  let results = (outs to:$result);
  let assemblyFormat = "$source attr-dict `:` type($source) `to` type($result)";
  let hasVerifier = 1;
}

def Alignment : ConfinedAttr<I64Attr, [IntPositivePowerOf2]>;
def Columns : OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>;

#endif // KVQ_DIALECT_TILE_IR_TILEOPBASE_TD
