// What each model type's own code knows, and its configs may leave out.

#ifndef KVQ_LIB_COMPILER_MODELTYPES_H
#define KVQ_LIB_COMPILER_MODELTYPES_H

#include "mlir/Support/LLVM.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/JSON.h"

namespace mlir::kvq {

/// One row of `modelTypeTable`. Only one of `refusal`, `decoderType` and
/// `pattern` is set.
struct ModelType {
  StringRef name;
  /// Why kvq cannot serve it.
  std::string refusal;
  /// Of a multimodal model, the type that its language model has by default.
  StringRef decoderType;
  /// Which layers are of which kind, unless the config lists them.
  StringRef pattern;
  /// Each key that shapes attention in this type, with its class's default.
  llvm::json::Object defaults;
  /// What its code does whatever the config says, such as "sinks".
  SmallVector<StringRef> traits;

  bool has(StringRef trait) const { return llvm::is_contained(traits, trait); }

  /// For another type that is only like this one, and so has its own sizes
  /// and its own word for a bias.
  ModelType forOtherType() const;
};

/// Null if kvq does not know it.
const ModelType *findModelType(StringRef name);

bool isReadBySomeModelType(StringRef key);

/// ModelTypeTable.cpp explains its syntax.
extern const StringRef modelTypeTable;

/// The keys under which configs state each size. The first is the usual one.
namespace spellings {
inline constexpr StringRef layers[] = {"num_hidden_layers", "n_layer",
                                       "n_layers", "num_layers"};
inline constexpr StringRef hidden[] = {"hidden_size", "n_embd", "n_embed",
                                       "d_model"};
inline constexpr StringRef queryHeads[] = {
    "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"};
inline constexpr StringRef kvHeads[] = {"num_key_value_heads", "num_kv_heads",
                                        "n_head_kv", "multi_query_group_num",
                                        "num_attention_groups"};
inline constexpr StringRef headDim[] = {"head_dim", "attention_head_dim",
                                        "kv_channels"};
inline constexpr StringRef window[] = {"sliding_window", "window_size",
                                       "attention_window_size",
                                       "local_attention_window"};
inline constexpr StringRef context[] = {"max_position_embeddings",
                                        "n_positions", "max_seq_len",
                                        "seq_length", "model_max_length"};
/// Any of these that a class reads gives its keys a bias.
inline constexpr StringRef keyBias[] = {
    "attention_bias", "qkv_bias", "use_qkv_bias", "add_qkv_bias",
    "bias",           "use_bias", "enable_bias",  "add_bias_linear"};
} // namespace spellings

} // namespace mlir::kvq

#endif // KVQ_LIB_COMPILER_MODELTYPES_H
