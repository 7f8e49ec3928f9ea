#ifndef KVQ_DIALECT_KVQ_IR_KVQBASE_TD
#define KVQ_DIALECT_KVQ_IR_KVQBASE_TD

include "mlir/IR/OpBase.td"

def KVQ_Dialect : Dialect {
  let name = "kvq";
  let cppNamespace = "::mlir::kvq";
  let summary = "Quantized, paged KV caches and attention over them";
  let description = [{
    The graph level of kvq. Every op has value semantics: a write returns a new
    cache, which the compiler then updates in place.

    A *row* is the D channels of one token and one head. BS is the number of
    tokens in a block, Hk the number of KV heads, Hq the number of query heads,
    and G = Hq / Hk. Arithmetic is f32 whatever the operands' types. Dynamic
    extents that an op gives the same name must be equal at run time.

    A cache's format records how its keys and values were rotated. Ops on a cache
    work in those stored bases, unless `rotate_key`, `rotate_value`,
    `rotate_query` or `unrotate_output` tells them to apply the rotation.
    A forgotten rotation gives plausible, wrong results, so the compiler refuses
    an op that has neither the keyword nor a `kvq.rotate` to do its work. If the
    caller rotates, say so with the unit attribute `kvq.rotated_key`,
    `kvq.rotated_value`, `kvq.rotated_query` or `kvq.rotated_output` on the op.
  }];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let hasRegionArgAttrVerify = 1;
  let hasRegionResultAttrVerify = 1;
  let extraClassDeclaration = [{
    /// On an entry's argument or result: the tensor's name in the manifest.
    static constexpr StringLiteral tensorNameAttribute = "kvq.name";
    /// On an argument that is the same in every call, such as a model's weight.
    static constexpr StringLiteral weightAttribute = "kvq.weight";
    /// On an argument that is a part of an earlier one. See Views.h.
    static constexpr StringLiteral viewAttribute = "kvq.view";
  }];
}

#endif // KVQ_DIALECT_KVQ_IR_KVQBASE_TD
