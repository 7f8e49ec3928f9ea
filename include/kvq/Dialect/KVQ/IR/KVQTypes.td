#ifndef KVQ_DIALECT_KVQ_IR_KVQTYPES_TD
#define KVQ_DIALECT_KVQ_IR_KVQTYPES_TD

include "kvq/Dialect/KVQ/IR/KVQAttrs.td"

class KVQ_Type<string name, string keyword> : TypeDef<KVQ_Dialect, name> {
  let mnemonic = keyword;
  let genVerifyDecl = 1;
}

def KVQ_CacheType : KVQ_Type<"Cache", "cache"> {
  let summary = "paged KV cache";
  let description = [{
    The keys and values of one layer, in blocks of `block_size` tokens. The
    number of blocks is a run-time value. Its storage is a
    `tensor<? x block_size x kv_heads x slot bytes x i8>`. Values have
    `head_dim` channels, as keys do, unless `value_dim` gives another number.
    A `latent` format's keys share the values' channels, so it stores keys of only
    `head_dim` − `value_dim`, which may be none.

    ```mlir
    !cache = !kvq.cache<#kvq.format<preset = "ultraquant_4bit", layout = aos>,
                        block_size = 32, kv_heads = 4, head_dim = 128>
    !mla = !kvq.cache<#kvq.format<preset = "fp8_ds_mla", layout = aos>,
                      block_size = 64, kv_heads = 1, head_dim = 576, value_dim = 512>
    ```
  }];
  let parameters = (ins "::mlir::kvq::FormatAttr":$format,
    "int64_t":$block_size, "int64_t":$kv_heads, "int64_t":$head_dim,
    OptionalParameter<"std::optional<int64_t>">:$value_dim);
  let assemblyFormat = [{
    `<` qualified($format) `,`
    struct($block_size, $kv_heads, $head_dim, $value_dim) `>`
  }];
  let skipDefaultBuilders = 1;
  let builders = [TypeBuilder<(ins "FormatAttr":$format, "int64_t":$blockSize,
      "int64_t":$kvHeads, "int64_t":$headDim,
      CArg<"std::optional<int64_t>", "std::nullopt">:$valueDim), [{
    return $_get($_ctxt, format, blockSize, kvHeads, headDim,
                 valueDim == headDim ? std::nullopt : valueDim);
  }]>];
  let extraClassDeclaration = [{
    RankedTensorType getStorageType() const;
    /// Those that it stores.
    int64_t getChannels(Side side) const;
    /// Values have one, and keys of no channels have none.
    SmallVector<RowPart, 1> getParts(Side side) const;
    /// The key's channels whose mean turns with RoPE. Zero for none.
    int64_t getRopeChannels() const;
    /// A cache of these heads that holds `element` as it is, a token a block.
    CacheType getRawType(Type element) const;
  }];
}

def KVQ_QuantizedType : KVQ_Type<"Quantized", "quantized"> {
  let summary = "quantized rows";
  let description = [{
    The codes and fields of `tokens x heads x D` floats. Only the number of
    tokens may be dynamic. Its storage is a `tensor<tokens x heads x bytes x i8>`
    in which each row holds its packed codes and then its fields.

    ```mlir
    !values = !kvq.quantized<?x4x128, #kvq.uniform<bits = 4>>
    ```
  }];
  let parameters = (ins ArrayRefParameter<"int64_t">:$shape,
    "::mlir::kvq::EncodingAttrInterface":$encoding);
  let assemblyFormat = "`<` custom<Shape>($shape) `,` $encoding `>`";
  let extraClassDeclaration = [{
    RankedTensorType getStorageType() const;
  }];
}

#endif // KVQ_DIALECT_KVQ_IR_KVQTYPES_TD
