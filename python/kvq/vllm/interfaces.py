"""Whether the installed vLLM still has the interfaces that kvq uses, whatever its version says."""

import dataclasses
import inspect
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any

_MLA = "vllm.model_executor.layers.attention.mla_attention"
# What kvq calls or reads, with the parameters or fields that it names.
_USED = {
    "vllm.model_executor.layers.attention:Attention": (
        "num_heads head_size scale num_kv_heads alibi_slopes cache_config logits_soft_cap "
        "per_layer_sliding_window prefix attn_type attn_backend head_size_v use_mm_prefix "
        "mm_prefix_clamp_sliding_window"
    ),
    f"{_MLA}:MLACommonImpl._compute_prefill_context": "q attn_metadata k_scale",
    f"{_MLA}:MLACommonPrefillMetadata.ContextChunk": (
        "request_slice token_slice num_context_tokens cu_seq_lens starts token_to_seq"
    ),
    f"{_MLA}:accumulate_mla_context_chunk": "chunk attn_output attn_softmax_lse output output_lse",
    f"{_MLA}:init_mla_context_partial": "chunked_context attn_output attn_softmax_lse num_tokens",
    "vllm.v1.attention.backend:CommonAttentionMetadata": (
        "query_start_loc query_start_loc_cpu seq_lens seq_lens_cpu_upper_bound num_reqs "
        "num_actual_tokens max_query_len max_seq_len block_table_tensor causal mm_req_doc_ranges"
    ),
    "vllm.v1.attention.backends.fa_utils:get_flash_attn_version": "head_size",
    "vllm.v1.attention.backends.utils:fill_mm_prefix_query_ranges": "out mm_prefix_range",
    "vllm.v1.attention.backends.utils:get_dcp_local_seq_lens": "seq_lens dcp_size dcp_rank",
    "vllm.v1.attention.backends.utils:split_decodes_and_prefills": "decode_threshold",
    "vllm.v1.attention.ops.dcp:cp_lse_ag_out_rs": "return_lse",
    "vllm.v1.kv_cache_interface:AttentionSpec": (
        "block_size head_size head_size_v kv_quant_mode state_content_bytes dcp_sharded"
    ),
    "vllm.v1.worker.workspace:WorkspaceManager.get_simultaneous": "",
}


def first_mismatch() -> str | None:
    try:
        return next(_mismatches(), None)
    except (AttributeError, ImportError, TypeError) as error:
        return f"{type(error).__name__}: {error}"


def _mismatches() -> Iterator[str]:
    for path, names in _USED.items():
        parameters = inspect.signature(resolve_name(path)).parameters
        for name in names.split():
            if name not in parameters:
                yield f"expected {path} to take {name}, got ({', '.join(parameters)})"

    from kvq.vllm.plugin import BACKENDS, stock_backend

    for name, path in BACKENDS.items():
        backend = resolve_name(path)
        for ours in (backend, backend.get_impl_cls(), backend.get_builder_cls()):
            yield from _override_mismatches(ours)
        yield from _page_mismatches(backend, stock_backend(name))


def _override_mismatches(ours: type) -> Iterator[str]:
    """vLLM must find every method that it needs, and be able to call each as it calls its own."""
    base = next(each for each in ours.__mro__ if each.__module__.startswith("vllm."))
    for name in sorted(getattr(ours, "__abstractmethods__", ())):
        yield f"expected no abstract method {base.__name__}.{name}, got one"
    for name, theirs in inspect.getmembers(base, inspect.isroutine):
        if name.startswith("_") and name != "__init__":
            continue
        passed, taken = (inspect.signature(f).parameters for f in (theirs, getattr(ours, name)))
        passes_all_on = any(each.kind == each.VAR_POSITIONAL for each in taken.values())
        if not passes_all_on and list(taken)[: len(passed)] != list(passed):
            yield f"expected {base.__name__}.{name}({', '.join(taken)}), got ({', '.join(passed)})"


def _page_mismatches(ours: Any, theirs: Any) -> Iterator[str]:
    """A format that vLLM has changed most likely has another size."""
    import torch
    from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

    plain = AttentionSpec(block_size=16, num_kv_heads=1, head_size=128, dtype=torch.uint8)
    for preset in theirs.supported_kv_cache_dtypes:
        spec = dataclasses.replace(plain, kv_quant_mode=get_kv_quant_mode(preset))
        expected, actual = (each.customize_spec(spec).page_size_bytes for each in (ours, theirs))
        if expected != actual:
            yield f"expected pages of {expected} bytes for {preset}, got {actual}"
