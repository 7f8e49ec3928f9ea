"""The kernels that a user would otherwise run, and a plain read of memory."""

import functools
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
import triton
import triton.language as tl

from h100 import checks, workloads
from h100.cases import BLOCK_SIZE, FA3_BF16, XQA_FP8, Peer, Workload
from h100.timing import Call, copies_needed, microseconds
from h100.workloads import Tensors, random_heads
from peers.isolation import PACKAGES

_WORDS_PER_PROGRAM = 4096
# Zero leaves the choice to FlashAttention. vLLM gives it 32 in a captured graph.
_FLASH_SPLITS = (0, 1, 32)
_XQA_WORKSPACE_BYTES = 256 << 20


@functools.cache
def _load_flash() -> None:
    torch.ops.load_library(PACKAGES / "vllm" / "vllm_flash_attn" / "_vllm_fa3_C.abi3.so")


def _flash(
    workload: Workload, step: Tensors, caches: list[torch.Tensor], splits: int
) -> list[Call]:
    _load_flash()
    ops, dtype = torch.ops._vllm_fa3_C, caches[0].dtype
    batch, rows, tokens = len(workload.lengths), max(workload.queries), max(workload.lengths)
    starts, lengths = step["query_start_loc"], step["seq_lens"]
    heads = workload.q_heads, workload.kv_heads, workload.head_dim, workload.head_dim
    # The ops take no keywords.
    causal = (True, -1, -1)
    plan = ops.get_scheduler_metadata(
        *(batch, rows, tokens, *heads, dtype, lengths, starts, None, None, None, None),
        *(BLOCK_SIZE, 0, *causal, False, splits, None, 0),
    )
    scale = torch.ones(batch, workload.kv_heads, device="cuda") if dtype.itemsize == 1 else None
    query = step["query"].to(dtype)
    others = (
        *(None, None, None, step["output"], starts, None, None, None, lengths, rows, tokens),
        *(step["block_table"], None, None, None, None, None, scale, scale, scale),
        *(workload.head_dim**-0.5, *causal, 0.0, True, plan, splits, None, 0, None, 1, 0, None),
    )
    return [partial(ops.fwd, query, *cache, *others) for cache in caches]


def _xqa(workload: Workload, step: Tensors, caches: list[torch.Tensor]) -> list[Call]:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    attend = partial(
        xqa_batch_decode_with_kv_cache,
        step["query"],
        workspace_buffer=torch.zeros(_XQA_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda"),
        block_tables=step["block_table"],
        seq_lens=step["seq_lens"],
        max_seq_len=max(workload.lengths),
        bmm1_scale=workload.head_dim**-0.5,
        out=step["output"],
    )
    return [partial(attend, tuple(cache)) for cache in caches]


def flash_mla(workload: Workload, steps: list[Tensors]) -> list[Call]:
    """On a cache that kvq wrote. The first call makes the schedule that the others keep."""
    torch.ops.load_library(PACKAGES / "vllm" / "_flashmla_C.abi3.so")
    ops, scale = torch.ops._flashmla_C, workload.head_dim**-0.5
    schedule = [None, None]

    def attend(step: Tensors) -> None:
        query, cache, output = step["query"][:, None], step["cache"], step["output"][:, None]
        if workload.chosen:
            results = ops.sparse_decode_fwd(
                *(query, cache, step["slots"][:, None], None, None, *schedule),
                *(None, None, None, workload.latent, scale, output, False),
            )
        else:
            results = ops.dense_decode_fwd(
                *(query, cache.view(torch.bfloat16), workload.latent, step["seq_lens"]),
                *(step["block_table"], scale, False, *schedule, output),
            )
        schedule[:] = results[2:]

    return [partial(attend, step) for step in steps]


def _inputs(peer: Peer) -> tuple[Tensors, list[torch.Tensor]]:
    """A step, and copies of its keys and values to rotate among."""
    workload = peer.workload
    dtype = torch.bfloat16 if peer.name == FA3_BF16 else torch.float8_e4m3fn
    step = workloads.batch_of(workload)
    step["query"] = step["query"].to(dtype).bfloat16()
    blocks = workloads.count_blocks(workload)
    cache = random_heads(2, blocks, BLOCK_SIZE, workload.kv_heads, workload.head_dim).to(dtype)
    return step, workloads.copy_cache(cache, step)


def prepare_xqa(peers: Iterable[Peer]) -> None:
    """XQA runs nvcc on its first use with each geometry. Here those runs are side by side."""

    def use(workload: Workload) -> None:
        _xqa(workload, *_inputs(Peer(XQA_FP8, workload)))[0]()

    # Last, so that the machine's own Triton is the one in use.
    sys.path.append(str(PACKAGES))
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"
    wanted = (peer.workload for peer in peers if peer.name == XQA_FP8)
    with ThreadPoolExecutor() as pool:
        list(pool.map(use, {replace(each, lengths=(4096,), queries=(1,)) for each in wanted}))


def time_peer(peer: Peer) -> tuple[float, checks.Check]:
    step, caches = _inputs(peer)
    if peer.name == XQA_FP8:
        choices = [_xqa(peer.workload, step, caches)]
    else:
        choices = [_flash(peer.workload, step, caches, splits) for splits in _FLASH_SPLITS]
    time, fastest = min(((microseconds(calls), calls) for calls in choices), key=lambda x: x[0])
    step["output"].fill_(torch.nan)
    fastest[0]()
    return time, checks.plain_attention(peer.workload, step, caches[0])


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
