#ifndef KVQ_DIALECT_WORKGROUP_TRANSFORMS_PASSES_TD
#define KVQ_DIALECT_WORKGROUP_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

class WorkgroupPass<string flag> : Pass<flag, "::mlir::gpu::GPUModuleOp"> {
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::kvq::tile::TileDialect",
    "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect", "::mlir::ub::UBDialect"];
}

def ExpandVariantsPass : WorkgroupPass<"kvq-expand-variants"> {
  let summary = "Run each score region on whole tiles";
  let description = [{
    Replaces `kvq_wg.map_logits` by its region's ops. Each gets the smallest
    tile that its operands need, and those that depend on no token move out of
    the loop.
  }];
}

def ExpandSoftmaxPass : WorkgroupPass<"kvq-expand-softmax"> {
  let summary = "Choose the numerics of attention";
  let description = [{
    Turns `kvq_wg.scores`, `mask`, `attend` and `finish` into matrix products and
    f32 arithmetic on the *factors* of a step's codes: their levels, scales and
    offsets. [Architecture](architecture.md#one-step) derives the equations.
  }];
}

def ExpandCodesPass : WorkgroupPass<"kvq-expand-codes"> {
  let summary = "Turn encodings, rotations and decoders into arithmetic";
  let description = [{
    Codes become a tile of packets and a tile for each field. A step's factors
    are made by the decoder that `--kvq-select-lowering` chose. Other rows are
    encoded, decoded and rotated as the format specifies.
  }];
}

def AssignLayoutsPass : WorkgroupPass<"kvq-assign-layouts"> {
  let summary = "Choose which lane holds each element of each tile";
  let description = [{
    Starts from the matrix products, whose layouts their instruction fixes, and
    from the loads. Those layouts spread through elementwise ops, loops,
    reductions and broadcasts. Where two meet, the pass inserts a
    `kvq_tile.convert_layout`.
  }];
}

def StageInLdsPass : WorkgroupPass<"kvq-stage-in-lds"> {
  let summary = "Choose what a kernel keeps in LDS";
  let description = [{
    Gives each `pair_lut` decoder its table, one for each list of levels. A
    tile that moves between waves is written to a buffer and read back. With
    the schedule's `query_in_lds`, the queries leave their registers before the
    loop, and each step reads them again. A matrix instruction that reads LDS
    gets its operands there.

    Where channel waves share out a step's tokens, a reduction over tokens
    becomes one within each wave and an exchange of their results. On `sm_90`
    their products read the queries and the weights from LDS, and the values'
    codes change waves through a transposing load.
  }];
}

#endif // KVQ_DIALECT_WORKGROUP_TRANSFORMS_PASSES_TD
