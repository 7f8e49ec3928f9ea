#ifndef KVQ_CONVERSION_GPUPASSES_TD
#define KVQ_CONVERSION_GPUPASSES_TD

include "mlir/Pass/PassBase.td"

def SelectLoweringPass : Pass<"kvq-select-lowering", "::mlir::ModuleOp"> {
  let summary = "Choose how each side's codes reach the matrix unit";
  let description = [{
    For the keys and the values of each `kvq.paged_attention`, takes the decoder
    with the fewest modelled issue slots among those that the encoding and the
    chip allow, and explains the choice in a remark.

    | Decoder | Needs | Does |
    |---|---|---|
    | `scaled_mfma` | MXFP4 keys, a scaled matrix instruction | Feeds FP4 to the matrix unit, against a query split into FP8 terms |
    | `hardware_conversion` | MXFP4 and an FP4 conversion, or the chip's own kind of FP8 | Converts two codes in one instruction |
    | `bit_arithmetic` | Uniform values | Masks each code into an f16 subnormal |
    | `pair_lut` | 2 to 4 bits; 2, 8 or 32 KiB of LDS | Reads two codes' levels from a table |
    | `byte_permute` | 2 to 4 bits | Picks the levels from a table in registers |
    | `fp4_shift` | MXFP4 or NVFP4 values | Shifts each code into an f16 |
    | `fp8_shift` | Either kind of FP8 | Shifts each byte into an f16 |
    | `passthrough` | bf16 or f16 | Feeds the matrix unit as loaded |

    A prefill's team on CDNA multiplies uniform values out. It takes `pair_lut` for
    them if the LDS has room, since masked codes would need one more product.

    Forcing a decoder that cannot work is an error. An op that already has a
    lowering for the chip keeps it, unless an option steers the choice. Once the
    op is tiled, such an option is an error. Another lowering drops the op's
    schedules.
  }];
  let options = [
    Option<"chip", "chip", "std::string", "", "The GPU to compile for">,
    Option<"key", "key", "std::string", "", "Force the keys' decoder">,
    Option<"value", "value", "std::string", "", "Force the values' decoder">,
    Option<"pairLut", "pair-lut", "bool", "true", "Consider the pair LUT">,
    Option<"scaledMfma", "scaled-mfma", "bool", "true",
           "Consider the scaled MFMA">,
    Option<"wideMfma", "wide-mfma", "bool", "true",
           "Use the chip's deepest f16 matrix instruction">,
    Option<"queryTerms", "query-terms", "unsigned", "3",
           "FP8 terms of a scaled MFMA's query, 1 to 4. Two come near the "
           "error bound, and one, as in AMD's kernel, misses it">,
    Option<"productBits", "product-bits", "unsigned", "16",
           "With 8, a prefill's scores are products of 8-bit integers, which "
           "have an error bound of their own">,
    Option<"remarks", "remarks", "bool", "true", "Explain each choice">,
  ];
  let dependentDialects = ["::mlir::kvq::tile::TileDialect"];
}

defvar tileDialects = [
  "::mlir::arith::ArithDialect", "::mlir::gpu::GPUDialect",
  "::mlir::kvq::tile::TileDialect", "::mlir::math::MathDialect",
  "::mlir::scf::SCFDialect", "::mlir::tensor::TensorDialect"];

def SelectSchedulePass : Pass<"kvq-select-schedule", "::mlir::ModuleOp"> {
  let summary = "Choose how each attention kernel divides its work";
  let description = [{
    Gives each `kvq.paged_attention` that has a lowering a `#kvq_tile.schedule`
    for each of its split-KV kernels. It takes the most queries for a wave, and
    then the longest step, whose tiles fit the chip's registers. For that it builds
    each candidate kernel, and counts the tiles that are live at once.

    A schedule that the op has already is kept, and an option sets its field.
    An option is an error if an op has kernels already, or if none has a
    lowering.

    `--kvq-tile-gqa` runs this pass, with these options, and then takes
    attention down to the tile level.
  }];
  let options = [
    Option<"splits", "splits", "unsigned", "0",
           "Cut every sequence into this many splits; 0 balances the batch">,
    Option<"groupQueries", "group-queries", "bool", "true",
           "Let the query heads of a KV head share a wave">,
    Option<"stepTokens", "step-tokens", "unsigned", "0",
           "Tokens in one step of a wave; 0 follows the target">,
    Option<"waves", "waves", "unsigned", "0",
           "Waves in a workgroup; 0 follows the target">,
    Option<"workgroups", "workgroups", "unsigned", "0",
           "Workgroups in the fixed grid; 0 fills the chip">,
    Option<"waveQueries", "wave-queries", "unsigned", "0",
           "The most queries that a wave takes; 0 follows its registers">,
    Option<"warm", "warm", "bool", "true",
           "Ask the L2 cache for pages a few steps early, on a chip that can">,
    Option<"cooperative", "cooperative", "bool", "true",
           "Let a workgroup's waves share each step's decoding, where that pays">,
    Option<"sharedTokens", "shared-tokens", "int", "-1",
           "Tokens of a prefix that a prefill with producers decodes only once, for each query row. -1 takes them from the heads">,
  ];
  let dependentDialects = !listconcat(tileDialects, [
    "::mlir::func::FuncDialect", "::mlir::kvq::wg::WorkgroupDialect",
    "::mlir::ub::UBDialect"]);
}

def OutlineKernelsPass : Pass<"kvq-outline-kernels", "::mlir::ModuleOp"> {
  let summary = "Write each op's algorithm as kernels on whole tiles";
  let description = [{
    A `kvq.paged_attention` that has a lowering and schedules becomes split-KV
    flash attention. The query heads of a KV head share one read of the cache,
    and a second kernel merges each sequence's splits.

    Beyond 16 query rows, or with a raw chunk, a first kernel cuts each
    sequence's query rows into segments. The split-KV kernel is then built for
    short sequences (`decode`), for long ones (`prefill`) and for the raw chunk
    (`chunk`).

    Every other op becomes one kernel, which takes a few whole rows at a time.
    Each op stays as the description of its entry, and names its kernels.

    `--kvq-tile-store` runs this pass on each `kvq.store`, and then takes it down
    to the tile level.
  }];
  let options = [
    Option<"chip", "chip", "std::string", "", "The GPU to compile for">,
    Option<"only", "only", "std::string", "",
           "Act on one kind of op, such as store">,
  ];
  let dependentDialects = !listconcat(
      tileDialects, ["::mlir::kvq::wg::WorkgroupDialect"]);
}

def ExpandPagingPass : Pass<"kvq-expand-paging", "::mlir::ModuleOp"> {
  let summary = "Turn tensors, pages and rows into addresses";
  let description = [{
    Replaces each `kvq_wg.kernel` by a `gpu.func`, whose arguments are pointers,
    extents and strides. It sizes the grids and the scratch, and writes the
    kernels that cut segments and merge splits.
  }];
  let dependentDialects = tileDialects;
}

def AllocateLdsPass : Pass<"kvq-allocate-lds", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Give each buffer its place in LDS";
  let description = [{
    Adds the buffer through which a wave's lanes trade elements, and gives every
    buffer a slot. If they would not all fit, buffers that are not live at once
    share one.
  }];
}

def DistributeToLanesPass
    : Pass<"kvq-distribute-to-lanes", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Give each lane its part of every tile";
  let description = [{
    Rewrites tile ops to `vector`, `arith` and `kvq_lane` ops on the elements
    that each tile's layout gives a lane. Each slot of LDS becomes a global.
  }];
  let dependentDialects = [
    "::mlir::LLVM::LLVMDialect", "::mlir::arith::ArithDialect",
    "::mlir::kvq::lane::LaneDialect", "::mlir::math::MathDialect",
    "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect"];
}

def ConvertKVQToAMDGPUPass
    : Pass<"convert-kvq-to-amdgpu", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Lower lane ops to `amdgpu` and `rocdl`";
  let description = [{
    Also lowers the `math` ops that upstream would turn into calls of the ROCm
    device library. An instruction that the chip lacks is an error.
  }];
  let dependentDialects = [
    "::mlir::LLVM::LLVMDialect", "::mlir::ROCDL::ROCDLDialect",
    "::mlir::amdgpu::AMDGPUDialect", "::mlir::arith::ArithDialect",
    "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"];
}

def ConvertKVQToNVVMPass
    : Pass<"convert-kvq-to-nvvm", "::mlir::gpu::GPUModuleOp"> {
  let summary = "Lower lane ops to `nvvm`";
  let description = [{
    Also lowers the `math` ops that upstream would turn into calls of
    libdevice. An instruction that the chip lacks is an error.
  }];
  let dependentDialects = [
    "::mlir::LLVM::LLVMDialect", "::mlir::NVVM::NVVMDialect",
    "::mlir::arith::ArithDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"];
}

#endif // KVQ_CONVERSION_GPUPASSES_TD
