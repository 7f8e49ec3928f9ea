"""Checks and counts vLLM's Triton kernels and AMD's FlyDSL kernels."""

from dataclasses import replace

import numpy as np

from cdna import workloads
from cdna.cases import ULTRAQUANT, Case
from cdna.cost_model import CONTEXTS, STORED_TOKENS, TokenCost, count_token
from kvq.tensors import Array
from kvq.workload import random_batch
from peers import vllm_kernels
from peers.emulator import Stats
from peers.isolation import PeerError
from peers.vllm_kernels import Peer

# Few enough that each has whole tiles at both contexts. With one, vLLM takes another kernel.
_TRITON_SPLITS = 4
_FLYDSL_MOST_PARTITIONS = {"turboquant_4bit_nc": 32, "ultraquant_4bit": 512}


def counterpart(peer: Peer, case: Case) -> Case | None:
    """The peer's kernel for the same job. UltraQuant's `soa` is kvq's own, so it faces `aos`."""
    if case.preset == ULTRAQUANT:
        case = replace(case, layout="aos")
    return None if vllm_kernels.unsupported(peer, case.chip, case.config) else case


def decode(peer: Peer, case: Case) -> TokenCost | None:
    """None if the kernel asks for more LDS than the chip has."""
    config = case.config

    def attend(step: dict[str, Array]) -> Stats:
        if peer == "triton":
            launched = replace(config, splits=_TRITON_SPLITS)
        else:
            # The table sets the partitions, and empty ones run their prologue too. This
            # width makes each a loop, as long contexts do.
            launched = config
            width = _FLYDSL_MOST_PARTITIONS[case.preset] * max(CONTEXTS) // config.block_size
            padding = width - step["block_table"].shape[1]
            step = step | {"block_table": np.pad(step["block_table"], ((0, 0), (0, padding)))}
        output, stats = vllm_kernels.decode(peer, case.chip, launched, step)
        seen = step | {"query": vllm_kernels.query_as_seen(config, step["query"])}
        workloads.check_attention(f"{peer} {case}", config, seen, output)
        return stats

    try:
        return count_token(case, attend)[0]
    except PeerError as error:
        if f"bytes of LDS on {case.chip}" not in str(error):
            raise
        return None


def bf16_prefill(case: Case) -> TokenCost:
    def attend(step: dict[str, Array]) -> Stats:
        output, stats = vllm_kernels.bf16_prefill(case.chip, step)
        workloads.check_attention(f"triton {case}", case.config, step, output)
        return stats

    return count_token(case, attend)[0]


def store(case: Case) -> float:
    """Issue slots for one token and KV head."""
    batch = random_batch(case.config, [STORED_TOKENS])
    cache, stats = vllm_kernels.store(case.chip, case.config, batch)
    workloads.check_store(f"triton {case}", case.config, batch, cache)
    return float(stats["issue_slots"]) / (STORED_TOKENS * case.kv_heads)
