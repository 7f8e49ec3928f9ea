"""What the tests of the vLLM backend share."""

import contextlib
import json
import math
from unittest import mock

import numpy as np
import torch
import vllm.engine.arg_utils  # It binds the platform, so it must not be imported within `machine`.
import vllm.plugins
import vllm.v1.attention.backends.triton_attn  # It binds the platform too.
import vllm.v1.worker.cpu.shm  # Turns PyTorch's calls to an accelerator into no-ops.
from vllm import ModelRegistry
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.granite import GraniteForCausalLM
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import _cached_get_attn_backend
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from kvq import reference
from kvq.tensors import host_array
from kvq.vllm.metadata import KvqMetadataBuilder
from kvq.vllm.plugin import fits_this_vllm

MEMBERS = (AttentionBackendEnum.TURBOQUANT, AttentionBackendEnum.ULTRAQUANT)
# A Llama that can have sliding layers and sinks.
GRANITE = {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "attention_multiplier": 1 / 8,
}

# The one such call that vLLM leaves; an engine makes it at exit.
torch.accelerator.empty_host_cache = lambda: None
# Given only the name, vLLM would start a process to inspect the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
ModelRegistry.register_model("GraniteForCausalLM", GraniteForCausalLM)
ModelRegistry.register_model("DeepseekV3ForCausalLM", DeepseekV3ForCausalLM)


def machine(vendor, *capabilities):
    """Within this, vLLM's platform reports GPUs of those compute capabilities."""

    class Machine(Platform):
        _enum = PlatformEnum[vendor]

        def device_count(self):
            return len(capabilities)

        def get_device_capability(self, device_id=0):
            if isinstance(capability := capabilities[device_id], Exception):
                raise capability
            return capability and DeviceCapability(*capability)

    return mock.patch("vllm.platforms._current_platform", Machine())


def forget_plugins():
    vllm.plugins.plugins_loaded = False
    fits_this_vllm.cache_clear()
    _cached_get_attn_backend.cache_clear()
    for member in (*MEMBERS, AttentionBackendEnum.TRITON_MLA):
        member.clear_override()


def load_plugins_as_on_an_mi355x():
    with machine("ROCM", (9, 5)):
        vllm.plugins.load_general_plugins()


def engine_options(folder, layers, config=(), **options):
    """A small Llama with random weights. `config` changes its config.json."""
    model = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "vocab_size": 128,
        "max_position_embeddings": 128,
        **dict(config),
    }
    (folder / "config.json").write_text(json.dumps(model))
    return {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "block_size": 16,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 64,
        "kv_cache_memory_bytes": 1 << 19,
        "worker_cls": "VLLM.host_worker.HostWorker",
        "kernel_config": {"enable_jit_warmup": False},
        **options,
    }


def spec_of(preset, head_size, block_size=16, kv_heads=2):
    """A layer's cache, before its backend says how it is packed."""
    return AttentionSpec(
        block_size=block_size,
        num_kv_heads=kv_heads,
        head_size=head_size,
        dtype=torch.uint8,
        kv_quant_mode=get_kv_quant_mode(preset),
    )


def copy_of(tensor):
    return host_array("tensor", tensor.detach().contiguous()).copy()


def _part_of_pages(layer, first, tokens, slot_bytes):
    pages = copy_of(layer.kv_cache.transpose(1, 2))
    shape = tokens, layer.num_kv_heads, slot_bytes
    return (
        pages.reshape(len(pages), -1)[:, first:][:, : math.prod(shape)].reshape(-1, *shape).copy()
    )


def cache_of(layer):
    slot_bytes = layer.impl.settled.format.slot_bytes(layer.head_size, layer.head_size_v)
    return _part_of_pages(layer, 0, layer.kv_cache.shape[2], slot_bytes)


def raw_cache_of(layer):
    return _part_of_pages(layer, cache_of(layer)[0].size, 1, 4 * layer.head_size)


def assert_stored(cache_format, key, value, slots, before, after, **parameters):
    tokens = map(copy_of, (key, value, slots))
    caches = {"before": before, "after": after}
    assert reference.store_mismatches(cache_format, *tokens, **caches, **parameters) == []


def assert_attended(cache_format, layer, batch, query, key, value, output, raw, **options):
    """Judges each request's rows. `raw` lists the requests that see their chunk unquantized."""
    starts, table, lengths = map(
        copy_of, (batch.query_start_loc, batch.block_table_tensor, batch.seq_lens)
    )
    sinks = layer.impl.sinks
    for request in range(batch.num_reqs):
        if cache_format.raw_tokens:
            options |= {"raw_cache": raw_cache_of(layer), "raw_slots": table[request, None, :1]}
        chunk = {"chunk_key": copy_of(key), "chunk_value": copy_of(value)}
        expected = reference.attention(
            cache_format,
            copy_of(query),
            cache_of(layer),
            table[request : request + 1],
            lengths[request : request + 1],
            query_start_loc=starts[request : request + 2],
            sinks=None if sinks is None else copy_of(sinks.to(torch.float32)),
            window=layer.sliding_window,
            value_dim=layer.head_size_v,
            **options,
            scale=layer.impl.scale,
            **(chunk if request in raw else {}),
        )
        rows = slice(starts[request], starts[request + 1])
        errors = list(map(reference.relative_error, copy_of(output)[rows], expected[rows]))
        assert max(errors, default=0) <= reference.attention_bound(), (request, errors)


@contextlib.contextmanager
def judging(layer, drafts):
    """The reference judges each step. Yields the list that gets each step's positions."""
    batches, caches, steps, first_rows = [], [], [], set()
    build, settled = KvqMetadataBuilder.build, layer.impl.settled
    parameters = {name: copy_of(each) for name, each in settled.parameters.items()}

    def record(builder, common_prefix_len, common_attn_metadata, **options):
        batches.append(common_attn_metadata)
        return build(builder, common_prefix_len, common_attn_metadata, **options)

    def judge(_, inputs, output):
        batch = batches[-1]
        counts = torch.diff(batch.query_start_loc).tolist()
        runs = [range(n - m, n) for n, m in zip(batch.seq_lens.tolist(), counts, strict=True)]
        steps.append(runs)
        query, key, value, output = (t.unflatten(1, (-1, 64)) for t in (*inputs, output))
        positions = np.concatenate(runs).astype(np.int32)
        at = {"positions": positions} if settled.frequencies else {}
        stored = key, value, batch.slot_mapping, caches.pop(), cache_of(layer)
        assert_stored(settled.format, *stored, **parameters, **at)
        if settled.format.raw_tokens:
            rows = torch.cat([key, value], dim=2)[positions == 0]
            first_rows.update(row.numpy().tobytes() for row in rows)
            held = raw_cache_of(layer)[batch.block_table_tensor[: len(runs), 0].tolist()]
            assert {row.tobytes() for row in held} <= first_rows
        raw = [i for i in range(len(counts)) if max(counts[: i + 1]) > drafts + 1]
        tensors = query, key, value, output
        assert_attended(settled.format, layer, batch, *tensors, raw, **parameters)

    layer.register_forward_pre_hook(lambda *_: caches.append(cache_of(layer)))
    layer.register_forward_hook(judge)
    with mock.patch.object(KvqMetadataBuilder, "build", record):
        yield steps
