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
    first use in the block. A producer likewise decodes a few stores' worth at a
    time. Loads that come before a run of a group's products move to its middle,
    where the codes that it has used up leave them registers.
  }];
}

def RecomputeIndicesPass
    : Pass<"kvq-recompute-indices", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Keep no lane's index in a register while the steps run";
  let description = [{
    LLVM computes a lane's indices once for the kernel, and spills those that
    only the start and the end of a split use. So the ops up to a loop of matrix
    instructions, and those after it, each start from a `kvq_lane.pin` of the
    thread's number. So do the branches that few steps take: those of plain
    arithmetic, such as a mask's, and the one that scores periods.
  }];
}

def SinkToWavesPass : Pass<"kvq-sink-to-waves", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Load and decode a step only in the waves that store it";
  let description = [{
    Of the waves that hold the same tile, only the first writes it to LDS. LLVM
    would move the tile's arithmetic into that branch, but not past an exchange
    between lanes. In a loop, this moves all that only such a branch uses into
    it, and joins the branches of the same waves. The other waves then also skip
    the loads for the next step, and their addresses.
  }];
  let dependentDialects = ["::mlir::ub::UBDialect"];
}

#endif // KVQ_DIALECT_LANE_TRANSFORMS_PASSES_TD
