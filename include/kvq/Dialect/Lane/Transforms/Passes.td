#ifndef KVQ_DIALECT_LANE_TRANSFORMS_PASSES_TD
#define KVQ_DIALECT_LANE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def InterleaveDecodePass
    : Pass<"kvq-interleave-decode", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Decode each matrix operand just before its instruction";
  let description = [{
    A decoded tile takes four times the registers of its codes, and LLVM's
    scheduler does not undo an order that holds all of it at once. This moves
    the pure ops that lead to each `kvq_lane.mma`'s left operand down to their
    first use in the block.
  }];
}

#endif // KVQ_DIALECT_LANE_TRANSFORMS_PASSES_TD
