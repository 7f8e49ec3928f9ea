#ifndef KVQ_CONVERSION_CPUPASSES_TD
#define KVQ_CONVERSION_CPUPASSES_TD

include "mlir/Pass/PassBase.td"

def OutlineCPUKernelsPass : Pass<"kvq-outline-cpu-kernels", "::mlir::ModuleOp"> {
  let summary = "Write each op's algorithm as kernels for the cpu";
  let description = [{
    Gives each `kvq.paged_attention` schedules whose tiles fit a core's caches,
    unless it has them, and then builds the kernels that `--kvq-outline-kernels`
    builds for a GPU.

    An op whose rows no kernel can hold, or whose cache is not an argument of its
    entry, keeps the reference lowering. A remark says so.
  }];
  let options = [
    Option<"splits", "splits", "unsigned", "16", "The most splits of a sequence">,
    Option<"tiles", "tiles", "bool", "false",
           "Give a task twice the queries, as beside AMX's products decoding "
           "takes the most time">,
  ];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::kvq::tile::TileDialect",
    "::mlir::kvq::wg::WorkgroupDialect", "::mlir::math::MathDialect",
    "::mlir::scf::SCFDialect", "::mlir::tensor::TensorDialect"];
}

def ConvertKVQToVectorPass : Pass<"convert-kvq-to-vector", "::mlir::ModuleOp"> {
  let summary = "Lower the cpu's kernels to tasks of vector code";
  let description = [{
    Runs after `--kvq-bind-cpu-arguments`, which gives each op that has kernels a
    function on buffers. That function now hands tasks to the host's threads.

    A row of a tile becomes one `vector`. Attention decodes a step's keys and
    values into buffers that stay in the core's caches, and multiplies them in
    blocks that fill its registers.
  }];
  let options = [
    Option<"vectors", "vectors", "std::string", "",
           "amx, avx512, avx2 or neon; by default this machine's widest">,
  ];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::LLVM::LLVMDialect",
    "::mlir::math::MathDialect", "::mlir::memref::MemRefDialect",
    "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect"];
}

#endif // KVQ_CONVERSION_CPUPASSES_TD
