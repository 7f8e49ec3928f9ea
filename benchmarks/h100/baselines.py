"""BF16 attention from PyTorch, and a plain read of memory."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from h100 import checks
from h100.timing import copies_needed, microseconds
from h100.workloads import random_heads
from kvq.benchmark import Shape

_WORDS_PER_PROGRAM = 4096


def _caches(shape: Shape) -> list[torch.Tensor]:
    """Copies of the same keys and values, to rotate among."""
    cache = random_heads(2, shape.batch, shape.kv_heads, shape.context, shape.head_dim)
    return [cache, *(cache.clone() for _ in range(copies_needed(cache.nbytes) - 1))]


def time_bf16(shape: Shape) -> float:
    """The fastest of cuDNN and flash, unpaged, with the group given as heads or as query rows."""
    caches = _caches(shape)
    as_heads = random_heads(shape.batch, shape.q_heads, 1, shape.head_dim)
    as_rows = as_heads.view(shape.batch, shape.kv_heads, -1, shape.head_dim)
    times = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        for query in (as_heads, as_rows):
            attend = partial(scaled_dot_product_attention, query, enable_gqa=query is as_heads)
            with sdpa_kernel(backend):
                times.append(microseconds([partial(attend, *cache) for cache in caches]))
    return min(times)


def time_flash_prefill(shape: Shape, tokens: int) -> tuple[float, checks.Check]:
    """The context's last `tokens` attend to it, unpaged."""
    caches = _caches(shape)
    query = random_heads(1, shape.q_heads, tokens, shape.head_dim)
    # is_causal would align the mask with the context's first token, and skip the prefix.
    mask = causal_lower_right(tokens, shape.context)
    attend = partial(scaled_dot_product_attention, query, attn_mask=mask, enable_gqa=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        key, value = caches[0]
        check = checks.plain_attention(query, key, value, attend(key, value))
        return microseconds([partial(attend, *cache) for cache in caches]), check


@triton.jit  # type: ignore[untyped-decorator]
def _read(words: tl.tensor, sums: tl.tensor, count: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    tl.store(sums + program, tl.sum(tl.load(words + program * count + tl.arange(0, count))))


def time_read(data_bytes: int) -> float:
    programs = -(-data_bytes // (4 * _WORDS_PER_PROGRAM))
    sums = torch.empty(programs, dtype=torch.int32, device="cuda")
    size = (programs * _WORDS_PER_PROGRAM,)
    copies = [
        torch.randint(1 << 30, size, dtype=torch.int32, device="cuda")
        for _ in range(copies_needed(data_bytes))
    ]
    kernel = _read[(programs,)]
    return microseconds([partial(kernel, words, sums, _WORDS_PER_PROGRAM) for words in copies])
