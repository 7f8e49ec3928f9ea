// The model types that kvq knows. scripts/sweep-models checks each that
// Transformers has against that library's own classes.
//
// A decoder's row has its class's default for each size, then its pattern of
// layers, and then any other keys and traits. Indented lines continue a row.
//
//   12           the default, as JSON; null leaves it to be derived
//   n_layer=12   the same, where the class also has a spelling of its own
//   ?            kvq does not know the default, so a config must give the key
//   -            the class ignores that key
//   ff(sssf)f    first layers, a cycle and last layers, each full, sliding or
//                with no cache. A config's layer_types takes its place
//   last_of_n    a rule in LayerPatterns.cpp
//   key, key=1   the class reads this key too; its default is null or as given
//   +trait       what its code does whatever the config says; Architecture.cpp
//                and DecoderConfig.cpp show the effect of each

#include "ModelTypes.h"

namespace mlir::kvq {

const StringRef modelTypeTable = R"table(
#                    layers   heads    head size context
# Type                   hidden   KV heads  window      pattern
afmoe                32  2048 16  null 128  1024 16384  last_of_n layer_types
                     global_attn_every_n_layers=4 attention_bias
apertus              32  4096 32  null null -    65536  full attention_bias
apertus1p5_text      32  4096 32  null null -    65536  full attention_bias
arcee                32  2560 32  null null -    4096   full attention_bias
aria_text            32  4096 32  null null -    2048   full attention_bias
bamba                32  4096 32  8    null -    262144 indices attn_layer_indices attention_bias
                     partial_rotary_factor=0.5
beam                 52  5120 48  8    128  512  8192   (sssssf)f attention_bias
bert                 12  768  12  -    -    -    512    full is_decoder +key_bias
bert-generation      24  1024 16  -    -    -    512    full is_decoder +key_bias
biogpt               24  1024 16  -    -    -    1024   full +key_bias
bitnet               30  2560 20  5    -    -    2048   full attention_bias
camembert            12  768  12  -    -    -    512    full is_decoder +key_bias
codegen              n_layer=28 n_embd=4096 n_head=16 - - - n_positions=2048 full
cohere               40  8192 64  null null -    8192   full attention_bias
cohere2              40  8192 64  null -    4096 8192   last_of_n layer_types
                     sliding_window_pattern=4 attention_bias
cohere2_moe          40  8192 64  null 128  4096 8192   last_of_n layer_types
                     sliding_window_pattern=4 first_k_dense_replace=0
                     prefix_dense_sliding_window_pattern=1 attention_bias
cohere_compass_text  40  8192 64  null -    4096 8192   (f)  attention_bias
ctrl                 n_layer=48 n_embd=1280 n_head=16 - - - n_positions=256 full +key_bias
cwm                  64  6144 48  8    128  8192 131072 (fsss)
data2vec-text        12  768  12  -    -    -    512    full is_decoder +key_bias
dbrx                 n_layers=24 d_model=2048 n_heads=16 - - - max_seq_len=2048 full attn_config
dory                 36  2560 16  4    256  1024 8192   (sssf) n_input_layers=8 n_output_layers=8
                     n_recurrent_loops=2 recurrent_kv_cache_mode="per_loop" attention_bias
dots1                62  4608 32  32   null 4096 2048   upper_window layer_types
                     max_window_layers=62 attention_bias
electra              12  256  4   -    -    -    512    full is_decoder +key_bias
emu3_text_model      32  4096 32  8    null -    9216   full attention_bias
ergo                 64  8192 64  8    -    local_attention_window=512 524288 last_of_n layer_types
                     global_attention_every_n_layers=4
ernie                12  768  12  -    -    -    512    full is_decoder +key_bias
ernie4_5             18  1024 16  2    128  -    131072 full use_bias
ernie4_5_moe         28  2560 20  4    null -    131072 full use_bias
exaone               num_layers=32 4096 32 8 null - 4096 full attention_bias
exaone4              32  4096 32  32   null 4096 2048   last_of_n layer_types
                     sliding_window_pattern=4
exaone_moe           32  4096 32  32   null 4096 2048   last_of_n layer_types
                     sliding_window_pattern=4
falcon               32  n_embed=4544 71 - - -   2048   full num_kv_heads multi_query=true
                     new_decoder_architecture bias
falcon_h1            32  4096 32  8    null -    8192   full attention_bias +hybrid
flex_olmo            32  4096 32  null null -    4096   full attention_bias
flint                49  2048 32  4    128  513  262144 ff(sssf)f attention_bias +sinks
gemma                28  3072 16  16   256  -    8192   full attention_bias
gemma2               26  2304 8   4    256  4096 8192   (sf) query_pre_attn_scalar=256
                     attn_logit_softcapping=50.0 attention_bias
gemma3_text          26  2304 8   4    256  4096 131072 last_of_n layer_types
                     sliding_window_pattern=6 query_pre_attn_scalar=256 attention_bias
gemma3n_text         35  2048 8   2    256  512  32768  (ssssf) num_kv_shared_layers=15
                     attention_bias +unscaled
gemma4_text          30  2304 8   4    256  512  131072 (sssssf) global_head_dim=512
                     num_global_key_value_heads attention_k_eq_v per_layer_config
                     num_kv_shared_layers=0 attention_bias +unscaled +last_is_full
gemma4_unified_text  30  2304 8   4    256  1024 262144 (sssssf) global_head_dim=512
                     num_global_key_value_heads attention_k_eq_v per_layer_config
                     num_kv_shared_layers=0 attention_bias +unscaled +last_is_full
git                  6   768  12  -    -    -    1024   full +key_bias
glm                  40  4096 32  2    128  -    131072 full attention_bias=true
                     partial_rotary_factor=0.5
glm4                 40  4096 32  2    128  -    131072 full attention_bias=true
                     partial_rotary_factor=0.5
glm4_moe             46  4096 96  8    null -    131072 full attention_bias
                     partial_rotary_factor=0.5
glm4v_moe_text       46  4096 96  8    null -    65536  full attention_bias=true
                     partial_rotary_factor=0.5
glm4v_text           40  4096 32  2    null -    32768  full +key_bias
gpt-sw3              n_layer=12 n_embd=768 n_head=12 - - - n_positions=1024 full
                     scale_attn_weights=true scale_attn_by_inverse_layer_idx +key_bias
gpt2                 n_layer=12 n_embd=768 n_head=12 - - - n_positions=1024 full
                     scale_attn_weights=true scale_attn_by_inverse_layer_idx +key_bias
gpt_bigcode          n_layer=12 n_embd=768 n_head=12 - - - n_positions=1024 full multi_query=true
                     scale_attn_weights=true +key_bias
gpt_neo              num_layers=24 2048 num_heads=16 - - - 2048 repeats window_size=256
                     attention_types=[[["global","local"],12]] +unscaled
gpt_neox             44  6144 64  -    -    -    2048   full attention_bias=true
                     partial_rotary_factor=0.25
gpt_neox_japanese    32  2560 32  -    -    -    2048   full
gpt_oss              36  2880 64  8    64   128  131072 (sf) attention_bias=true +sinks
gptj                 n_layer=28 n_embd=4096 n_head=16 - - - n_positions=2048 full
granite              32  4096 32  null null -    2048   full attention_multiplier=1.0 attention_bias
granite_swa          24  2560 20  4    null 128  8192   (fsss) attention_multiplier=1.0
                     attention_bias +sinks
granitemoe           32  4096 32  null null -    2048   full attention_multiplier=1.0 attention_bias
granitemoe_swa       32  4096 32  null null 128  2048   (fsss) attention_multiplier=1.0
                     attention_bias +sinks
granitemoehybrid     32  4096 32  null null -    2048   (n)  layers_block_type
                     attention_multiplier=1.0 attention_bias
granitemoeshared     32  4096 32  null null -    2048   full attention_multiplier=1.0 attention_bias
helium               24  2560 20  20   128  -    4096   full attention_bias
hunyuan_v1_dense     32  4096 32  null null -    2048   full attention_bias
hunyuan_v1_moe       32  4096 32  null null -    2048   full attention_bias
hy_v3                80  4096 64  8    128  -    131072 full attention_bias
hyperclovax          32  4096 32  null null -    2048   full attention_multiplier attention_bias
internlm3            48  4096 32  2    128  -    32768  full attention_bias qkv_bias
iquestcoder          80  5120 40  8    128  -    131072 full attention_bias
jais2                32  3328 26  null null -    8192   full attention_bias=true
jamba                32  4096 32  8    null -    262144 period attn_layer_period=8
                     attn_layer_offset=4
kolibri1             50  2560 48  4    128  513  262144 (ssssf)
laguna               40  2048 48  8    128  512  131072 (f)  num_attention_heads_per_layer
                     attention_bias
lara_mini            34  1024 16  4    128  512  131072 (nsnfs) attention_bias
lfm2                 32  2560 32  8    null -    128000 indices layer_types full_attn_idxs
lfm2_moe             32  2048 32  8    null -    128000 listed layer_types
lfm3                 24  2048 16  4    128  256  128000 nn(fnsn) attention_bias
llama                32  4096 32  null null -    2048   full attention_bias
llama4_text          48  5120 40  8    128  -    131072 (f)  attention_chunk_size=8192
                     attention_bias
megatron-bert        24  1024 16  -    -    -    512    full is_decoder +key_bias
mellum               28  2304 32  4    128  1024 131072 (f)  attention_bias
mimo_v2_flash        48  4096 64  4    192  129  131072 f(ssssfs) hybrid_layer_pattern
                     v_head_dim=128 sliding_window_size swa_num_attention_heads
                     swa_num_key_value_heads swa_head_dim swa_v_head_dim
                     add_swa_attention_sink_bias=true add_full_attention_sink_bias attention_bias
                     +sliding_doubles_kv_heads +ignores_attention_chunk_size
minicpm5_moe         28  2048 32  2    128  -    524288 full attention_bias
minimax              32  4096 32  8    null -    131072 (fn) attn_type_list
minimax_m2           62  3072 48  8    128  -    196608 full
minimax_m3_vl_text   60  6144 64  4    128  -    524288 (f)
ministral            32  4096 32  8    null 4096 131072 window layer_types
ministral3           34  4096 32  8    128  null 262144 window
mistral              32  4096 32  8    null 4096 131072 window layer_types
mixtral              32  4096 32  8    null null 131072 window
modernbert-decoder   22  768  12  -    -    null 8192   first_of_n layer_types
                     global_attn_every_n_layers=3 local_attention=128 attention_bias
moshi                32  4096 32  null null 3000 3000   window
nanochat             12  768  6   null null -    2048   full attention_bias
nemotron             32  6144 48  null null -    4096   full attention_bias
                     partial_rotary_factor=0.5
nemotron_h           null 4096 32 8    128  -    4096   letters layer_types layers_block_type
                     hybrid_override_pattern="ME*-"
olmo                 32  4096 32  null null -    2048   full attention_bias
olmo2                32  4096 32  null null -    2048   full attention_bias
olmo3                32  4096 32  null null 4096 2048   (sssf) attention_bias
olmo_hybrid          32  3840 30  null null -    65536  (nnnf) attention_bias
olmoe                16  2048 16  null -    -    4096   full attention_bias
opt                  12  768  12  -    -    -    2048   full enable_bias=true
param2moe            21  2048 32  8    64   -    32768  full attention_bias use_qkv_bias
persimmon            36  4096 64  -    -    -    16384  full +key_bias partial_rotary_factor=0.5
phi                  24  2048 32  null null -    2048   full +key_bias partial_rotary_factor=0.5
phi3                 32  3072 32  null null null 4096   window
phi4_multimodal      32  3072 32  8    null null 131072 window
phimoe               32  4096 32  8    null null 131072 window attention_bias
qwen2                32  4096 32  32   null 4096 32768  upper_window use_sliding_window
                     max_window_layers=28 layer_types +key_bias
qwen2_5_vl_text      80  8192 64  8    null 4096 32768  upper_window use_sliding_window
                     max_window_layers=80 layer_types +key_bias
qwen2_moe            24  2048 16  16   null 4096 32768  lower_even_window use_sliding_window
                     max_window_layers=28 layer_types qkv_bias=true
qwen2_vl_text        80  8192 64  8    null 4096 32768  upper_window use_sliding_window
                     max_window_layers=80 layer_types +key_bias
qwen3                32  4096 32  32   128  4096 32768  upper_window use_sliding_window
                     max_window_layers=28 layer_types attention_bias
qwen3_5_moe_text     40  2048 16  2    256  -    32768  interval layer_types
                     full_attention_interval=4 attention_bias partial_rotary_factor=0.25
qwen3_5_text         32  4096 16  4    256  -    32768  interval layer_types
                     full_attention_interval=4 attention_bias partial_rotary_factor=0.25
qwen3_moe            24  2048 32  4    null 4096 32768  window use_sliding_window attention_bias
qwen3_next           48  2048 16  2    256  -    32768  interval layer_types
                     full_attention_interval=4 attention_bias partial_rotary_factor=0.25
qwen3_vl_moe_text    24  2048 16  16   null -    128000 full attention_bias
qwen3_vl_text        32  4096 32  32   128  -    128000 full attention_bias
recurrent_gemma      26  2560 10  null -    attention_window_size=2048 - blocks
                     block_types=["recurrent","recurrent","attention"] attention_bias
                     partial_rotary_factor=0.5
rembert              32  1152 18  -    -    -    512    full is_decoder +key_bias
roberta              12  768  12  -    -    -    512    full is_decoder +key_bias
roberta-prelayernorm 12  768  12  -    -    -    512    full is_decoder +key_bias
roc_bert             12  768  12  -    -    -    512    full is_decoder +key_bias
roformer             12  768  12  -    -    -    1536   full is_decoder +key_bias
sarvam_moe           19  4096 64  4    64   -    131072 full attention_bias
seed_oss             64  4096 80  8    128  -    524288 full attention_bias=true
smollm3              36  2048 16  4    null null 32768  window_without_rope layer_types
                     use_sliding_window no_rope_layers no_rope_layer_interval=4 attention_bias
solar_open           48  4096 64  8    128  -    131072 full attention_bias
stablelm             32  2560 32  32   -    -    4096   full use_qkv_bias partial_rotary_factor=0.25
starcoder2           30  3072 24  2    null null 4096   window use_bias=true
step3p5              45  4096 64  num_attention_groups=8 128 null 128000 (f)
                     num_nextn_predict_layers attention_other_setting num_sliding_attention_heads
                     per_layer_config query_pre_attn_scalar attention_bias
vaultgemma           26  2304 8   4    256  4096 8192   (sf) query_pre_attn_scalar=256
                     attn_logit_softcapping=50.0 attention_bias
xglm                 num_layers=24 d_model=1024 attention_heads=16 - - - 2048 full +key_bias
xlm-roberta          12  768  12  -    -    -    512    full is_decoder +key_bias
xlm-roberta-xl       36  2560 32  -    -    -    514    full is_decoder +key_bias
xmod                 12  768  12  -    -    -    512    full is_decoder +key_bias
zamba                76  3712 16  16   attention_head_dim=null - 4096 period_after_3 layer_types
                     layers_block_type attn_layer_period=6 attn_layer_offset=4 +double_width
zamba2               54  2560 32  null -    -    4096   n(nnnnnf)nnnnfnnnfnn layers_block_type
                     +double_width +ignores_kv_channels +ignores_attention_head_dim
zaya                 40  2048 8   2    128  null 131072 (f)  attention_bias +hybrid

# Multi-head latent attention. Kimi K2 comes with code of its own.
axk1                 61  7168 64  -    -    -    32768  full +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
axk2                 48  2048 32  -    -    -    131072 (f) index_topk=2048 +yarn_scale
                     kv_lora_rank=128 qk_rope_head_dim=32 qk_nope_head_dim=64 v_head_dim=64
bailing_hybrid       42  2560 32  -    -    -    262144 interval layer_types layer_group_size=6 +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
deepseek_v2          32  4096 32  -    -    -    2048   full +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
deepseek_v3          61  7168 128 -    -    -    4096   full +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
deepseek_v32         61  7168 128 -    -    -    163840 (f) index_topk=2048 +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
glm4_moe_lite        47  2048 20  -    null -    202752 full +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=192 v_head_dim=256
glm5_next_text       45  4096 64  -    -    -    1048576 (nnnf) index_topk=2048
                     kv_lora_rank=512 qk_rope_head_dim=0 qk_nope_head_dim=256 v_head_dim=256
glm_moe_dsa          78  6144 64  -    -    -    202752 (f) index_topk=2048 +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=192 v_head_dim=256
hy_v4                34  2816 32  -    -    -    262144 (f) index_topk=2048 +yarn_scale +sinks
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=192 v_head_dim=256
kimi_k2              ?   ?    ?   -    -    -    null   full +yarn_scale
                     kv_lora_rank=? qk_rope_head_dim=? qk_nope_head_dim=? v_head_dim=?
kimi_linear          27  2304 32  -    -    -    1048576 linear_config layer_types linear_attn_config model_max_length
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
longcat_flash        num_layers=28 6144 64 - - - 131072 full +yarn_scale +attends_twice
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
minicpm3             62  2560 40  -    -    -    32768  full +yarn_scale
                     kv_lora_rank=256 qk_rope_head_dim=32 qk_nope_head_dim=64 v_head_dim=null
sarvam_mla           32  4096 64  -    -    -    4096   full +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128
youtu                32  2048 16  -    -    -    131072 full +yarn_scale
                     kv_lora_rank=512 qk_rope_head_dim=64 qk_nope_head_dim=128 v_head_dim=128

# These are not in Transformers, and come with code of their own.
bailing_moe          ?   ?    ?   ?    ?    -    null   full use_bias use_qkv_bias
bailing_moe_linear   ?   ?    ?   ?    ?    -    null   groups layer_group_size=? use_bias
                     use_qkv_bias
chatglm              -   4096 32  -    -    -    -      full num_layers=28 seq_length=2048
                     multi_query_attention=false multi_query_group_num=1 add_bias_linear
                     add_qkv_bias
internlm2            ?   ?    ?   ?    -    -    null   full bias=?
ouro                 32  4096 32  32   null 4096 32768  upper_window layer_types use_sliding_window
                     max_window_layers=28 total_ut_steps=4

# Multimodal types, each with the type of a text_config that names none. A +flat one may have its
# language model's keys at the top instead.
aria                     holds aria_text
aya_vision               holds cohere2
cohere2_vision           holds cohere2
emu3                     holds emu3_text_model
fuyu                     holds persimmon
gemma3                   holds gemma3_text
gemma3n                  holds gemma3n_text
gemma4                   holds gemma4_text
gemma4_unified           holds gemma4_unified_text
glm4v                    holds glm4v_text
glm4v_moe                holds glm4v_moe_text
glm5_next                holds glm5_next_text +flat
got_ocr2                 holds qwen2
idefics2                 holds mistral
idefics3                 holds llama
internvl                 holds qwen2
internvl_chat            holds qwen2
kimi_k25                 holds deepseek_v3
lfm2_vl                  holds lfm2
llama4                   holds llama4_text
llava                    holds llama
llava_next               holds llama
llava_next_video         holds llama
llava_onevision          holds qwen2
mistral3                 holds mistral
moss_transcribe_diarize  holds qwen3
qwen2_5_vl               holds qwen2_5_vl_text +flat
qwen2_audio              holds qwen2
qwen2_vl                 holds qwen2_vl_text +flat
qwen3_5                  holds qwen3_5_text
qwen3_5_moe              holds qwen3_5_moe_text
qwen3_vl                 holds qwen3_vl_text
qwen3_vl_moe             holds qwen3_vl_moe_text
smolvlm                  holds llama
step3p7                  holds step3p5
vipllava                 holds llama

refused: it mixes sparse and sliding latent attention, which --model does not plan
dots3_note dots3_note_text

refused: its decoder has cross-attention, and kvq's attention is causal self-attention
bart bigbird_pegasus blenderbot blenderbot-small blt marian mbart mllama mllama_text_model musicgen
mvp pegasus plbart prophetnet trocr whisper

refused: it has no KV cache
falcon_mamba mamba mamba2 openai-gpt rwkv xlstm

refused: its attention is not causal, and kvq's is
xlm xlnet

refused: it adds ALiBi or another bias to its logits, which --model does not plan (see --alibi)
bloom cpmant doge inkling_text inkling2_text inkling2_loop_text mpt

refused: its attention is sparse or compressed in a way that --model does not plan
big_bird deepseek_v4 kolibri1_1 qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text
reformer

refused: its differential attention weighs two heads' values with each softmax, and kvq's weighs
  one's
diffllama

refused: its query heads take the KV heads in turn, and kvq's take them in groups
jetmoe

refused: it drafts on another model's caches, so plan that model
gemma4_assistant gemma4_unified_assistant

refused: it is several models, for text and audio, and its config nests no language model
musicgen_melody

refused: its layers run in nested cycles, over a prefix that is not causal
hrm_text
)table";

} // namespace mlir::kvq
