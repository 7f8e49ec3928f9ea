"""Drives vLLM's own Attention layer and metadata, and has the reference judge each step."""

from dataclasses import replace

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager

from VLLM import vllm_testing as testing

Q_HEADS, KV_HEADS, BLOCK_SIZE = 4, 2, 16
REQUESTS, BLOCKS_EACH, DRAFTS = 6, 6, 3
CPU = torch.device("cpu")


class Runner:
    """Drives one layer as vLLM's model runner does, from buffers that outlive a step."""

    def __init__(
        self,
        folder,
        preset="turboquant_4bit_nc",
        drafts=DRAFTS,
        dtype=torch.bfloat16,
        head_size=64,
        scale=None,
        engine=(),
        **options,
    ):
        testing.load_plugins_as_on_an_mi355x()
        init_workspace_manager(CPU)
        speculation = {"method": "ngram", "num_speculative_tokens": drafts} if drafts else None
        choices = {"kv_cache_dtype": preset, "dtype": dtype, "speculative_config": speculation}
        engine = testing.engine_options(folder, layers=1, **choices, **dict(engine))
        self.config = EngineArgs(**engine).create_engine_config()
        self.preset = preset
        # By how much the host's lengths exceed the true ones.
        self.overestimate = 0
        # What the reference must know of the layer, and of the next step.
        self.variant = {
            "soft_cap": options.get("logits_soft_cap"),
            "alibi_slopes": options.get("alibi_slopes"),
        }
        self.dtype, self.head_size, self.scale = dtype, head_size, scale or head_size**-0.5
        self.layer = self.add_layer("layers.0.attn", **options)
        spec = testing.spec_of(preset, head_size, BLOCK_SIZE, KV_HEADS)
        self.spec = self.layer.attn_backend.customize_spec(
            replace(spec, head_size_v=self.layer.head_size_v)
        )

        torch.manual_seed(0)
        blocks = REQUESTS * BLOCKS_EACH
        self.table = torch.randperm(blocks, dtype=torch.int32).view(REQUESTS, -1)
        self.cache = torch.zeros(blocks, self.spec.page_size_bytes, dtype=torch.uint8)
        self.starts = torch.zeros(REQUESTS + 1, dtype=torch.int32)
        self.lengths = torch.zeros(REQUESTS, dtype=torch.int32)
        self.slots = torch.zeros(64, dtype=torch.int64)
        self.qkv = torch.zeros(64, Q_HEADS + 2 * KV_HEADS, head_size, dtype=dtype)

    @property
    def format(self):
        return self.layer.impl.settled.format

    def add_layer(self, name, **options):
        with set_current_vllm_config(self.config), set_default_torch_dtype(self.dtype):
            shape = Q_HEADS, self.head_size, self.scale, KV_HEADS
            layer = Attention(*shape, cache_config=self.config.cache_config, prefix=name, **options)
        layer.process_weights_after_loading()
        return layer

    def start(self):
        layers = self.config.compilation_config.static_forward_context
        for layer in layers.values():
            layer.kv_cache = self.cache.view(len(self.cache), BLOCK_SIZE, KV_HEADS, -1).swapaxes(
                1, 2
            )
        builder = self.layer.attn_backend.get_builder_cls()
        # vLLM gives a builder only its own backend's layers.
        own = [name for name, each in layers.items() if type(each.impl) is type(self.layer.impl)]
        self.builder = builder(self.spec, own, self.config, CPU)
        current_workspace_manager().lock()
        return self

    def schedule(self, counts, rows=None):
        """Gives request i `counts[i]` new tokens. `rows` pads the batch."""
        rows, requests = rows or sum(counts), len(counts)
        self.starts[: requests + 1] = torch.tensor(np.cumsum([0, *counts]))
        self.slots.fill_(-1)
        for request, count in enumerate(counts):
            positions = self.lengths[request] + torch.arange(count)
            slots = self.table[request, positions // BLOCK_SIZE] * BLOCK_SIZE
            self.slots[self.starts[request] :][:count] = slots + positions % BLOCK_SIZE
            self.lengths[request] = self.lengths[request] + count if count else 0
        self.qkv.normal_()
        return CommonAttentionMetadata(
            query_start_loc=self.starts[: requests + 1],
            query_start_loc_cpu=self.starts[: requests + 1].clone(),
            seq_lens=self.lengths[:requests],
            seq_lens_cpu_upper_bound=self.lengths[:requests] + self.overestimate,
            num_reqs=requests,
            num_actual_tokens=rows,
            max_query_len=max(counts),
            max_seq_len=BLOCKS_EACH * BLOCK_SIZE,
            block_table_tensor=self.table[:requests],
            slot_mapping=self.slots[:rows],
        )

    def inputs(self, rows):
        query, key, value = self.qkv[:rows].split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
        return query, key, value[..., : self.layer.head_size_v]

    def forward(self, layer, metadata, rows):
        slots = {} if metadata is None else {layer.layer_name: self.slots[:rows]}
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            return layer(*self.inputs(rows)).view(rows, Q_HEADS, -1)

    def assert_right(self, batch, before, output, raw):
        query, key, value = self.inputs(batch.num_actual_tokens)
        after = testing.cache_of(self.layer)
        testing.assert_stored(self.format, key, value, batch.slot_mapping, before, after)
        tensors = query, key, value, output
        testing.assert_attended(self.format, self.layer, batch, *tensors, raw, **self.variant)

    def step(self, counts, raw=(), rows=None, **fields):
        batch, before = self.schedule(counts, rows).replace(**fields), testing.cache_of(self.layer)
        output = self.forward(self.layer, self.builder.build(0, batch), batch.num_actual_tokens)
        self.assert_right(batch, before, output, raw)
        return batch


def converse(runner):
    runner.step([21, 5, 33], raw=[0, 1, 2])
    runner.step([1, 1, 1])
    runner.step([4, 2, 4])
    # vLLM sorts a decode without drafts after those with, and may put it after a prefill.
    runner.step([4, 1, 30, 19, 1], raw=[2, 3, 4], rows=64)
    runner.step([1, 1, 1, 1, 0, 0], rows=5)
