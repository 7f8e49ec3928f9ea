#ifndef KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_TD
#define KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def CheckFormatsPass : Pass<"kvq-check-formats"> {
  let summary = "Refuses an op that leaves out its format's rotation";
  let description = [{
    `kvq-compile` and every pipeline that leads to kernels run this first. Where
    a format has a rotation, each tensor that it concerns needs one of three:

    | Tensor | The op rotates | Another op rotates | The caller rotates |
    |---|---|---|---|
    | A write's key | `rotate_key` | A `kvq.rotate` before it | `{kvq.rotated_key}` |
    | A write's value | `rotate_value` | Likewise | `{kvq.rotated_value}` |
    | A query, and a chunk's keys | `rotate_query` | Likewise | `{kvq.rotated_query}` |
    | An output, and a chunk's values | `unrotate_output` | An inverse `kvq.rotate` after it, and a `kvq.rotate` of the chunk | `{kvq.rotated_output}` |

    Other dialects' ops may stand between a `kvq.rotate` and the op. Rows that
    come from a cache or arrive as codes need nothing, nor does an output that is
    unused or goes into a merge.

    It also warns of an op that encodes with centroids from −1 to 1, such as
    NF4's, which are too wide for a unit vector.
  }];
}

def FuseRotationPass : Pass<"kvq-fuse-rotation"> {
  let summary = "Fuses rotations and quantization into the ops on a cache";
  let description = [{
    A `kvq.cache_write` of two `kvq.quantize` results becomes a `kvq.store`.
    A `kvq.rotate` that feeds a store's key or value, or an attention's query,
    becomes that op's `rotate_key`, `rotate_value` or `rotate_query`. An inverse
    rotation of an attention's output becomes its `unrotate_output`. A chunk's
    keys lose their rotation with the query, and its values with the output.

    The program's results change by no more than f32 rounding. So a rotation
    stays where it is if it is not the format's, if it has the wrong direction,
    if the value between the ops is narrower than f32, or if the op already
    rotates.
  }];
}

def ExpandCallsPass : Pass<"kvq-expand-calls", "::mlir::ModuleOp"> {
  let summary = "Turns the calls that stand for PyTorch's kvq ops into kvq ops";
  let description = [{
    `kvq.torch_mlir` carries each `torch.ops.kvq` op through torch-mlir as a call
    of a declaration, whose `kvq.call` describes it. That attribute is internal.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::kvq::KVQDialect",
    "::mlir::math::MathDialect"];
}

def RecognizeAttentionPass : Pass<"kvq-recognize-attention", "::mlir::ModuleOp"> {
  let summary = "Turns PyTorch's attention over a dense cache into kvq ops";
  let description = [{
    Takes a `tm_tensor.attention` or an `iree_linalg_ext.attention` whose keys and
    values each come from an argument `[batch, KV heads, positions, channels]` of
    bf16 or f16, by the scatter that `index_copy_` becomes. The function must
    return both new caches, and all shapes are static. Any mask or bias will do,
    and KV heads may be repeated. Any other attention stays, with a warning that
    says what was expected.

    The keys' argument and result become one paged cache of the same floats, and
    the values' are removed. Sequence s has the blocks from s · ⌈positions /
    `block-size`⌉ on. Zero bytes are an empty cache. `--kvq-quantize-cache` can
    then give it a preset.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::kvq::KVQDialect",
    "::mlir::linalg::LinalgDialect", "::mlir::math::MathDialect",
    "::mlir::tensor::TensorDialect"];
  let options = [
    Option<"blockSize", "block-size", "int64_t", "16", "Tokens in a block">,
  ];
}

def UnrollLayersPass : Pass<"kvq-unroll-layers"> {
  let summary = "Unrolls each scf.for of constant bounds that uses a cache";
  let description = [{
    A cache is updated in place only by ops directly in a function. Equal ops share
    their kernels, so the copies add launches, and no code. `kvq-compile` and the
    way to IREE run this after inlining. A loop that would become more than 2¹⁸
    ops stays.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

def UnstackCachesPass : Pass<"kvq-unstack-caches", "::mlir::ModuleOp"> {
  let summary = "Lets an entry update the caches that are slices of one argument";
  let description = [{
    Each cache that is a `tensor.extract_slice` of an argument at constant offsets
    becomes an argument of its own, with a `kvq.view` that tells the runtime where
    it lies. The caller still passes the whole stack, which is updated in place.
    The slices must be equal or disjoint, and each written one must be put back
    by `tensor.insert_slice` into the stack that the function returns.
  }];
  let options = [
    Option<"anyName", "any-name", "bool", "false",
           "Also take a stack whose result lacks its argument's kvq.name">,
  ];
}

def FuseRowsPass : Pass<"kvq-fuse-rows"> {
  let summary = "Moves RoPE, norms and the like into the kernels that use their rows";
  let description = [{
    Turns the linalg and tensor ops that compute a `kvq` op's rows into one
    `kvq.map_rows`. It follows elementwise ops, sums over a row, transposes,
    reshapes, slices and concatenations, back to a tensor of the rows' shape. What
    else they read becomes a capture. The op is `fused` where its user can take it.
  }];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::kvq::KVQDialect",
    "::mlir::math::MathDialect", "::mlir::tensor::TensorDialect"];
}

def QuantizeCachePass : Pass<"kvq-quantize-cache", "::mlir::ModuleOp"> {
  let summary = "Gives the plain caches of a many-layer program a preset";
  let description = [{
    A function's layers are its cache arguments, or the `i8` arguments that it
    views as caches, counted from 0. Each that holds unrotated bf16 or f16 gets
    the preset, and its ops get the preset's rotations. Other layers keep their
    format. The function's signature changes to match, and gains an argument for
    each of a layer's parameters.

    `preset` may also be a `#kvq.format`. `formats` gives each layer its own, and
    then no boundary layer is skipped.

    A format with `rope` adds `positions`. One with raw tokens adds a `raw_cache`
    for each layer, which is stored to and returned wherever its cache is, with
    `raw_slot_mapping` and `raw_slots`. Layers that share a slot mapping or a block
    table share these indices too.

    By default the first and last min(2, layers / 2) layers are skipped, as in
    vLLM. Run `--inline` first if a cache is passed to a call. An op that has a
    lowering or kernels already is an error, as they are for its old format. So
    is a program with no such cache, or with one that is not a whole argument.
  }];
  let dependentDialects = ["::mlir::kvq::KVQDialect"];
  let options = [
    Option<"preset", "preset", "std::string", "", "The format to give">,
    Option<"layout", "layout", "std::string", "", "`aos` or `soa`">,
    ListOption<"formats", "formats", "std::string",
               "In place of `preset`: one for each layer, each in quotes">,
    Option<"ropeChannels", "rope-channels", "int64_t", "0",
           "For Octave: the key's channels that RoPE turns, in place of all">,
    Option<"hybrid", "hybrid", "bool", "false",
           "The model has layers with no cache, so skip no boundary layer">,
    ListOption<"skipLayers", "skip-layers", "int64_t",
               "Skip these layers, in place of the boundary layers">,
  ];
}

#endif // KVQ_DIALECT_KVQ_TRANSFORMS_PASSES_TD
