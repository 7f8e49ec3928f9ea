"""Exports an unmodified model as two programs, a prefill and a decode step, on paged caches."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.export import Dim, ExportedProgram
from transformers import Cache, PreTrainedModel

from kvq import models
from kvq.transformers.attention import IMPLEMENTATION
from kvq.transformers.cache import PagedCache
from kvq.transformers.layer import MOST_QUERIES, PagedLayer
from kvq.transformers.masks import CausalMask, check_window
from kvq.transformers.stand_in import StandIn
from kvq.transformers.static_steps import StaticStep, StaticSteps

_PROBE_LENGTHS = (5, 3)
# Of the logits' norm. Rounding may flip a code or two, but wrong positions change far more.
_LARGEST_ERROR = 2**-4


@dataclass(frozen=True)
class ExportedModel:
    programs: dict[str, ExportedProgram]
    # The shape of each cache with one block, or of each raw cache with one sequence.
    caches: list[tuple[bool, tuple[int, ...]]]
    vocabulary: int
    max_cache_len: int


class _CacheLength(StandIn):
    def as_tensor(self, use: str) -> NoReturn:
        raise ValueError(
            "expected a model that takes its positions from position_ids, got one that calls "
            f"{use} on its cache's length, which differs among sequences"
        )


class _GivenStep(StaticSteps):
    """The one step that a program's inputs describe."""

    def __init__(self, limit: int, step: StaticStep) -> None:
        super().__init__(limit)
        self._step = step

    def store(
        self, layer: PagedLayer, key: torch.Tensor, value: torch.Tensor, mask: object, *_: Any
    ) -> StaticStep:
        if not isinstance(mask, CausalMask) or mask.dense is not None:
            raise ValueError("expected a causal mask, got a model that builds or edits its own")
        check_window(mask, layer.allocator.window)
        layer.write(key, value, self._step)
        return self._step


class _GivenCache(PagedCache):
    """A PagedCache's layers and formats, on tensors that a program is given."""

    def __init__(self, settled: PagedCache) -> None:
        self._config = settled._config
        Cache.__init__(self, layers=[copy.copy(layer) for layer in settled.layers])

    def _running(self) -> StaticSteps | None:
        return self._static

    def _begin_on_host(self, *_: Any) -> None:
        """The caller has planned the pass."""

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return _CacheLength()

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


class _Steps(torch.nn.Module):  # type: ignore[misc]
    """docs/iree-models.md describes its inputs. It is a decode step without `query_start_loc`."""

    def __init__(self, model: PreTrainedModel, settled: PagedCache, limit: int) -> None:
        super().__init__()
        self.model, self._limit = model, limit
        self.vocabulary = model.get_input_embeddings().weight.shape[0]
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._cache = _GivenCache(settled)
        self.formats = torch.nn.ModuleList(torch.nn.Module() for _ in self._layers())
        for layer, holder in zip(self._layers(), self.formats, strict=True):
            for name, tensor in layer.parameters_for(limit - 1).items():
                holder.register_buffer(name, tensor)
        self.block_size = self._layers()[0].allocator.block_size
        self.caches = [
            (is_raw, (layer.format.raw_tokens if is_raw else 1, *tensor.shape[1:]))
            for layer in self._layers()
            for is_raw, tensor in ((False, layer.blocks), (True, layer.raw))
            if tensor is not None
        ]

    def _layers(self) -> list[PagedLayer]:
        return list(self._cache._started_layers())

    def new_caches(self, sequences: int, blocks: int) -> list[torch.Tensor]:
        return [
            torch.zeros(first * (sequences if is_raw else blocks), *rest, dtype=torch.uint8)
            for is_raw, (first, *rest) in self.caches
        ]

    def _plan(
        self,
        tokens: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
        starts: torch.Tensor | None,
    ) -> StaticStep:
        """Every index is clamped, as IREE checks none. A bad row gets no slot."""
        rows, size = torch.arange(tokens.shape[0]), self.block_size
        if starts is None:
            sequences, positions = rows, seq_lens - 1
            starts = torch.arange(tokens.shape[0] + 1, dtype=torch.int32)
        else:
            sequences = (rows[:, None] >= starts[1:]).sum(1).clamp(max=seq_lens.shape[0] - 1)
            positions = (seq_lens[sequences] + rows - starts[sequences + 1]).int()
        entries, width = positions.clamp(min=0).long() // size, block_table.shape[1]
        blocks = block_table.flatten()[sequences * width + entries.clamp(max=width - 1)].long()
        is_good = (positions >= 0) & (positions < self._limit) & (entries < width)
        is_good = is_good & (tokens >= 0) & (tokens < self.vocabulary) & (blocks >= 0)
        is_good = is_good & (positions < seq_lens[sequences])
        slots = torch.where(is_good, blocks * size + positions % size, -1)
        positions = positions.clamp(0, self._limit - 1)
        return StaticStep(slots, block_table, seq_lens, starts, positions, sequences=sequences)

    def forward(
        self,
        tokens: torch.Tensor,
        seq_lens: torch.Tensor,
        block_table: torch.Tensor,
        *rest: Any,
    ) -> torch.Tensor:
        *starts, caches = rest
        cache, given = self._cache, iter(caches)
        for layer, holder in zip(self._layers(), self.formats, strict=True):
            blocks, raw = next(given), None if layer.raw is None else next(given)
            layer.adopt(blocks, raw, dict(holder.named_buffers()))
        step = self._plan(tokens, seq_lens, block_table, starts[0] if starts else None)
        cache._static = _GivenStep(self._limit, step)
        # A prefill is one long row of a batch, and a decode step one column.
        axis = 0 if starts else 1
        inputs = {
            "input_ids": tokens.clamp(0, self.vocabulary - 1).unsqueeze(axis),
            "position_ids": step.positions.long().unsqueeze(axis),
            "cache": cache,
        }
        is_bad = step.slot_mapping < 0
        if not starts:
            logits = self.model(**inputs).logits[:, 0]
        else:
            last = (starts[0][1:].long() - 1).clamp(0, tokens.shape[0] - 1)
            if self._picks_logits:
                logits = self.model(**inputs, logits_to_keep=last).logits[0]
            else:
                logits = self.model(**inputs).logits[0, last]
            is_own = step.sequences == torch.arange(seq_lens.shape[0])[:, None]
            is_bad = ((is_own & is_bad).sum(1) > 0) | (starts[0][1:] <= starts[0][:-1])
        return torch.where(is_bad[:, None], torch.nan, logits.float())


@contextlib.contextmanager
def _exportable(model: PreTrainedModel) -> Iterator[None]:
    attention, experts = model.config._attn_implementation, model.get_experts_implementation()
    model.set_attn_implementation(IMPLEMENTATION)
    try:
        if model._can_set_experts_implementation():
            # The others' shapes depend on the router's choices.
            model.set_experts_implementation("batched_mm")
        with torch.no_grad():
            yield
    finally:
        model.set_attn_implementation(attention)
        model.set_experts_implementation(experts)


def _probe(
    model: PreTrainedModel, cache: PagedCache, prompts: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Each prompt's logits before and after its last token. It settles the cache's formats."""
    logits = []
    for prompt in prompts:
        cache.reset()
        logits += [
            model(part[None], cache=cache).logits[0, -1] for part in prompt.split(len(prompt) - 1)
        ]
    return torch.stack(logits).float().unflatten(0, (-1, 2)).transpose(0, 1)


def _inputs_of(steps: _Steps, prompts: Sequence[torch.Tensor]) -> dict[str, tuple[Any, ...]]:
    lengths = torch.tensor([len(prompt) for prompt in prompts], dtype=torch.int32)
    # Export takes equal extents, and those of 1, for lasting facts.
    width = max(_PROBE_LENGTHS) + 2
    table = torch.arange(len(prompts) * width, dtype=torch.int32).reshape(-1, width)
    starts = torch.nn.functional.pad((lengths - 1).cumsum(0, dtype=torch.int32), (1, 0))
    caches = steps.new_caches(len(prompts), table.numel())
    return {
        "prefill": (torch.cat([each[:-1] for each in prompts]), lengths - 1, table, starts, caches),
        "decode": (torch.stack([each[-1] for each in prompts]), lengths, table, caches),
    }


def _check_agreement(actual: torch.Tensor, expected: torch.Tensor) -> None:
    expected, actual = (each - each.mean(-1, keepdim=True) for each in (expected, actual))
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    if not error <= _LARGEST_ERROR:
        raise ValueError(
            "expected a model whose tokens meet only in attention, and get their positions from "
            f"position_ids, got logits that change by {error:.2g} when prompts share a row"
        )


def export_model(
    model: PreTrainedModel,
    format: Any,
    for_gpu: bool,
    *,
    max_cache_len: int | None = None,
    **options: Any,
) -> ExportedModel:
    """`format` and `options` are a PagedCache's. The model is left as it was."""
    if model.training:
        raise ValueError("expected a model in eval mode, got one in training. Call model.eval()")
    if others := {str(each.device) for each in model.parameters()} - {"cpu"}:
        raise ValueError(f"expected a model on the cpu to export, got one on {min(others)}")
    if max_cache_len is None:
        max_cache_len = models.context_of(model.config.get_text_config(decoder=True))
    if max_cache_len < max(_PROBE_LENGTHS):
        raise ValueError(
            f"expected a max_cache_len of at least {max(_PROBE_LENGTHS)}, got {max_cache_len}"
        )
    with _exportable(model):
        cache = PagedCache(model.config, format, **options)
        if cache._has_states:
            raise ValueError("expected only keys and values to cache, got a layer with a state")
        size = model.get_input_embeddings().weight.shape[0]
        seeded = torch.Generator().manual_seed(0)
        prompts = torch.randint(size, (sum(_PROBE_LENGTHS),), generator=seeded).split(
            _PROBE_LENGTHS
        )
        expected = _probe(model, cache, prompts)
        for layer in cache._started_layers():
            layer.is_for_gpu = for_gpu
        steps = _Steps(model, cache, max_cache_len)
        inputs = _inputs_of(steps, prompts)
        _check_agreement(torch.stack([steps(*each) for each in inputs.values()]), expected)

        batch, count = Dim("batch", max=MOST_QUERIES), Dim("tokens", max=MOST_QUERIES)
        caches = [{0: Dim.DYNAMIC}] * len(steps.caches)
        shared = {0: batch}, {0: batch, 1: Dim("width")}
        shapes = {
            "prefill": ({0: count}, *shared, ({0: batch + 1}, caches)),
            "decode": ({0: batch}, *shared, (caches,)),
        }
        try:
            programs = {
                name: torch.export.export(steps, inputs[name], dynamic_shapes=shapes[name])
                for name in inputs
            }
        except RuntimeError as error:
            raise ValueError(
                "expected a model that torch.export can trace for any number of tokens, "
                f"got this: {str(error).partition(chr(10))[0]}"
            ) from error
    return ExportedModel(programs, steps.caches, steps.vocabulary, max_cache_len)
