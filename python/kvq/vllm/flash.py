"""Prefill by vLLM's flash attention, on the raw chunk and a prefix that is decoded beside it."""

import math
from dataclasses import replace

import torch
from vllm import platforms
from vllm.v1.attention.backends import fa_utils

from kvq.config import Config
from kvq.torch.devices import launch
from kvq.vllm.entries import load_entry, merge_entry
from kvq.vllm.prefill_plan import Group, Keys, Planner
from kvq.vllm.shard import Shard
from kvq.vllm.step import Prefills, Step
from kvq.vllm.trial import Mismatch, Trial

# For decoded keys and values. A longer prefix takes several calls, whose results are merged.
DECODED_BYTES = 96 << 20
_ELEMENT_BYTES = 2


class FlashRoute:
    def __init__(self, config: Config, shard: Shard, device: torch.device) -> None:
        if not fa_utils.is_flash_attn_varlen_func_available():
            raise ImportError("vLLM has no flash attention here")
        if config.alibi or config.value_dim:
            raise Mismatch("flash attention is not used with ALiBi, or values of another size")
        self._config = config
        self._load, self._merge = load_entry(config, device), merge_entry(config, device)
        self._version = None
        if not platforms.current_platform.is_rocm():
            self._version = fa_utils.get_flash_attn_version(head_size=config.head_dim)

        self._size_for(rows=48, tokens=0, shard=Shard())
        self._try(device)
        token_bytes = 2 * config.kv_heads * config.head_dim * _ELEMENT_BYTES
        self._size_for(config.max_query_len or 1, DECODED_BYTES // token_bytes, shard)

    def _size_for(self, rows: int, tokens: int, shard: Shard) -> None:
        config = self._config
        # Flash attention cannot place a window in keys that lie before the chunk's own call.
        capacity = max(tokens, rows + (config.window or 1) - 1)
        self._planner = Planner(capacity, config.block_size, config.window, config.raw_chunk, shard)
        self._decoded_shape = 2, capacity, config.kv_heads, config.head_dim
        self._partial_shape = 0 if config.window else 2, rows, config.q_heads, config.head_dim
        elements = math.prod(self._decoded_shape) + math.prod(self._partial_shape)
        self.workspace_bytes = elements * _ELEMENT_BYTES

    def _try(self, device: torch.device) -> None:
        """With so little room, the longest request takes several calls."""
        trial = Trial(replace(self._config, max_query_len=20), device, [20, 5, 9])
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
        try:
            self.attend(*trial.as_step(), workspace)
        except Exception as error:  # Each build of it refuses in a way of its own.
            raise Mismatch(f"vLLM's flash attention failed: {error!r}") from error
        trial.judge_output()

    def attend(self, requests: Prefills, step: Step, workspace: torch.Tensor) -> None:
        elements = workspace[: self.workspace_bytes].view(step.query.dtype)
        boundary = math.prod(self._decoded_shape)
        decoded = elements[:boundary].view(self._decoded_shape)
        partials = elements[boundary:].view(self._partial_shape)
        for group in self._planner.plan(requests):
            lse = self._attend_group(group, step, decoded, partials)
            step.apply_sinks(group.rows, lse)

    def _attend_group(
        self, group: Group, step: Step, decoded: torch.Tensor, partials: torch.Tensor
    ) -> torch.Tensor:
        output = step.output[group.rows]
        last, *earlier = group.calls
        if not earlier:
            return self._call(group, last, step, decoded, output, is_causal=True)
        part, spare = partials[:, : len(output)]
        # A merge cannot work in place, so the sum alternates, and must end in the output.
        total, spare = (spare, output) if len(earlier) % 2 else (output, spare)
        lse = self._call(group, last, step, decoded, total, is_causal=True).contiguous()
        for keys in earlier:
            part_lse = self._call(group, keys, step, decoded, part, is_causal=False).contiguous()
            parts = {"lhs": total, "lhs_lse": lse, "rhs": part, "rhs_lse": part_lse}
            total, spare, lse = spare, total, torch.empty_like(lse)
            launch(self._merge, parts | {"output": total, "lse": lse})
        return lse

    def _call(
        self,
        group: Group,
        keys: Keys,
        step: Step,
        decoded: torch.Tensor,
        output: torch.Tensor,
        is_causal: bool,
    ) -> torch.Tensor:
        """Fills `output`, and returns the log-sum-exp as [rows, heads]."""
        config = self._config
        key, value = self._keys_and_values(group, keys, step, decoded)
        arguments = {
            "q": step.query[group.rows],
            "k": key,
            "v": value,
            "cu_seqlens_q": group.query_starts,
            "cu_seqlens_k": keys.starts,
            "max_seqlen_q": group.longest_query,
            "max_seqlen_k": keys.longest,
            "softmax_scale": config.scale,
            "causal": is_causal,
            "window_size": (config.window - 1, 0) if config.window else (-1, -1),
            "softcap": config.soft_cap or 0.0,
        }
        if self._version is None:
            # On ROCm it is the flash-attn package's, which allocates its output.
            result, lse, _ = fa_utils.flash_attn_varlen_func(**arguments, return_attn_probs=True)
            output.copy_(result)
        else:
            _, lse = fa_utils.flash_attn_varlen_func(
                **arguments, out=output, return_softmax_lse=True, fa_version=self._version
            )
        return lse.T

    def _keys_and_values(
        self, group: Group, keys: Keys, step: Step, decoded: torch.Tensor
    ) -> list[torch.Tensor]:
        own = [rows[group.rows] for rows in (step.key, step.value) if rows is not None]
        if keys.slots is None:
            return own
        sides = list(decoded[:, : len(keys.slots)])
        tensors = {**step.cached, "slot_mapping": keys.slots, "positions": keys.positions}
        launch(self._load, tensors | {"key": sides[0], "value": sides[1]})
        if (raw_cache := step.cached.get("raw_cache")) is not None:
            self._restore_first_tokens(keys, raw_cache, decoded[:, : len(keys.slots)])
        for index, side in enumerate(sides):
            self._planner.shard.gather_tokens(side)
            if keys.own_places is not None:
                # PyTorch copies an element at a time, so wider ones are faster.
                side.view(torch.int64).index_copy_(0, keys.own_places, own[index].view(torch.int64))
        return sides

    def _restore_first_tokens(
        self, keys: Keys, raw_cache: torch.Tensor, sides: torch.Tensor
    ) -> None:
        assert keys.slots is not None
        assert keys.positions is not None
        # A rank's first token is among the first of its request, as the ranks take turns.
        shard = self._planner.shard
        places = keys.starts[:-1].long() + shard.rank * shard.interleave
        places.clamp_(max=len(keys.slots) - 1)
        blocks = keys.slots[places] // self._config.block_size
        is_first = (keys.positions[places] == 0) & (blocks < len(raw_cache))
        raw = raw_cache[blocks * is_first, 0].view(sides.dtype).unflatten(-1, (2, -1)).movedim(2, 0)
        sides[:, places] = torch.where(is_first[:, None, None], raw, sides[:, places])
