#ifndef KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_TD
#define KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def FuseRotationPass : Pass<"kvq-fuse-rotation"> {
  let summary = "Fuses rotations and quantization into the ops on a cache";
  let description = [{
    A `kvq.cache_write` of two `kvq.quantize` results becomes a `kvq.store`.
    A `kvq.rotate` that feeds a store's key or an attention's query becomes that
    op's `rotate_key` or `rotate_query`.

    The program's results do not change. So a rotation stays where it is if it
    is not the format's key rotation, if it is an inverse, if its result is
    narrower than f32, or if the op already rotates.
  }];
}

#endif // KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_TD
