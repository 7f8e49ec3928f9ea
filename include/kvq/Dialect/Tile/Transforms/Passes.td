#ifndef KVQ_DIALECT_TILE_TRANSFORMS_PASSES_TD
#define KVQ_DIALECT_TILE_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def CopyToLdsPass : Pass<"kvq-copy-to-lds", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Load floats straight into LDS";
  let description = [{
    Rows that would pass unchanged from a load to a team's buffer are copied in
    the background, and take no registers. A branch that changes them reads them
    back. On `sm_90` the producers do that. On `gfx950` the buffer gets a second
    stage, which `--kvq-prefetch` fills a step early.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect"];
}

def SpecializeWavesPass : Pass<"kvq-specialize-waves", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Let some waves decode, while the others multiply";
  let description = [{
    Cuts the work of a kernel with `kvq_tile.producers` in two. The producers get
    what it takes to fill the buffers that have stages, and the consumers get the
    rest. The buffers pass between them through rings of stages.
  }];
  let dependentDialects = ["::mlir::scf::SCFDialect"];
}

def ShareStepsPass : Pass<"kvq-share-steps", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Let workgroups decode a prefix once for all of them";
  let description = [{
    Splits the producers' loop after a `kvq_tile.shared_steps` in three. The first
    decodes some of the shared steps into global memory, while other workgroups
    decode the rest. The second copies steps from there into the stages. The third
    decodes the steps that are not shared.
  }];
  let dependentDialects = ["::mlir::scf::SCFDialect"];
}

def InsertBarriersPass : Pass<"kvq-insert-barriers", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Keep the waves of a workgroup from racing on LDS";
  let description = [{
    Puts a `gpu.barrier` between each two accesses to one slot of which one
    writes, also from one iteration of a loop to the next. A barrier that stands
    under control that depends on the wave is an error. Producers and consumers
    have their rings instead.
  }];
}

def DivideWorkPass : Pass<"kvq-divide-work", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Make each wave find its own share of the batch";
  let description = [{
    Expands `kvq_tile.for_each_split`. A wave sums the steps of all sequences,
    takes its equal run of them, finds where that run starts with a prefix sum,
    and walks the sequences that it touches. The host reads no length.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect",
    "::mlir::tensor::TensorDialect"];
}

def PrefetchPass : Pass<"kvq-prefetch", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Issue a streaming loop's loads a step early";
  let description = [{
    In each loop marked `kvq_tile.streaming`, tile loads move one step ahead of
    their use, and the block-table reads that they depend on one step further.
    So do copies to LDS, which then fill two stages in turn.
    A wave's copy of rows has one stage, and starts when the last one is read.
    A loop marked `kvq_tile.looks_ahead` moves only those reads and copies. With
    a group's products it also moves the loads that a step needs at once, to
    just before the last product.

    The loads are issued together, after the scores' product or a team's
    decoding has freed registers. A producer issues a small load when the last
    one's value is dead, and a large one when it has handed over the tile. The
    last step loads itself again, so no new address is touched. A loop that
    writes memory, and a load whose address depends on carried values, stay as
    they are.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

def OrderWideTilesPass
    : Pass<"kvq-order-wide-tiles", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Work on one wide tile at a time, before and after the steps";
  let description = [{
    `ptxas` issues all loads early. With a format's parameters, that is more
    than the registers hold beside the queries or the output. So on `sm_90` the ops on tiles
    that take half of the registers move to their first use, and so do all their
    loads but the first, which become `trailing`.
  }];
}

#endif // KVQ_DIALECT_TILE_TRANSFORMS_PASSES_TD
