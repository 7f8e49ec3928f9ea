"""One layer's packed blocks, and the ops that write and read them."""

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

import kvq.torch  # noqa: F401
from kvq.formats import Format
from kvq.transformers.blocks import BlockAllocator

# kvq has one set of kernels for a few query tokens a sequence, and one for any number.
_QUERY_BOUNDS = (16, 2**20)
_OWNER = "_kvq_layer"


def owner_of(key: torch.Tensor, value: torch.Tensor) -> "PagedLayer":
    """The layer whose `update` gave these. They serve one call of attention."""
    layer = vars(key).pop(_OWNER, None)
    if not isinstance(layer, PagedLayer) or vars(value).pop(_OWNER, None) is not layer:
        raise ValueError(
            'expected the attention "kvq" to get its keys and values straight from a PagedCache, '
            "got others. Pass cache=PagedCache(model.config, ...). A model that changes them after "
            "caching, or shares them between layers, is not supported"
        )
    return layer


class PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """`blocks` is the only tensor that this keeps: uint8 `[blocks, BS, Hk, slot]`."""

    supports_early_init = False

    def __init__(self, cache_format: Format | None, allocator: BlockAllocator) -> None:
        """Without a format, the layer is unquantized."""
        super().__init__()
        self.format = cache_format
        self.allocator = allocator
        self.is_sliding = allocator.window is not None
        self._chosen_format = cache_format
        self.reset()

    def reset(self) -> None:
        self.blocks = torch.empty(0, dtype=torch.uint8)
        self.is_initialized = False
        self._positions = 0
        self.allocator.reset()

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        if key_states.shape != value_states.shape:
            raise ValueError(
                f"expected keys and values of one shape, got {tuple(key_states.shape)} and "
                f"{tuple(value_states.shape)}. Latent attention (MLA) is not supported"
            )
        plain = "f16" if key_states.dtype == torch.float16 else "bf16"
        self.format = self._chosen_format or Format.preset(plain, "aos")
        self._format_text = str(self.format)
        _, kv_heads, _, head_dim = key_states.shape
        shape = (0, self.allocator.block_size, kv_heads, self.format.slot_bytes(head_dim))
        self.blocks = key_states.new_empty(shape, dtype=torch.uint8)
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Only marks the rows as this layer's. Storing waits for `attend`, which has the mask."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        key, value = key_states.view_as(key_states), value_states.view_as(value_states)
        vars(key)[_OWNER] = vars(value)[_OWNER] = self
        return key, value

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        **options: Any,
    ) -> torch.Tensor:
        """Takes `[batch, heads, positions, D]`, and gives `[batch, positions, heads, D]`."""
        batch, heads, count, head_dim = query.shape
        if count > _QUERY_BOUNDS[-1]:
            raise ValueError(f"expected at most {_QUERY_BOUNDS[-1]} tokens at once, got {count}")
        step = self.allocator.step(mask, batch, self._positions, count, query.device)
        self._positions += count
        self._grow()

        def rows_of(states: torch.Tensor) -> torch.Tensor:
            rows = states.transpose(1, 2).flatten(0, 1)
            return rows if step.rows is None else rows[step.rows]

        query, key, value = map(rows_of, (query, key, value))
        torch.ops.kvq.store_(self.blocks, key, value, step.slot_mapping, self._format_text)
        if count > 1 or step.rows is not None:
            options["query_start_loc"] = step.query_start_loc
            options["max_query_len"] = next(bound for bound in _QUERY_BOUNDS if bound >= count)
        if count > 1 and self.allocator.raw_prefill:
            options |= {"chunk_key": key, "chunk_value": value}
        inputs = (query, self.blocks, step.block_table, step.seq_lens, self._format_text)
        output = torch.ops.kvq.paged_attention(*inputs, window=self.allocator.window, **options)
        if step.rows is not None:
            padded = output.new_zeros(batch * count, heads, head_dim)
            output = padded.index_copy_(0, step.rows, output)
        return output.unflatten(0, (batch, count))

    def _grow(self) -> None:
        if (lacking := self.allocator.blocks - len(self.blocks)) > 0:
            added = self.blocks.new_zeros(lacking, *self.blocks.shape[1:])
            self.blocks = torch.cat([self.blocks, added])

    def get_seq_length(self) -> int:
        """Counts padding, as Transformers does."""
        return self._positions

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._positions + query_length, 0

    def get_max_length(self) -> int:
        return -1
