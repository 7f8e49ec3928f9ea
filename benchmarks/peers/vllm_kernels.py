"""vLLM's kernels, in Triton and in AMD's FlyDSL, on the emulator.

The stats are the emulator's, over all of a step's kernels, and name a packed cache "cache".
They leave out what a launcher does with torch: all of TurboQuant's key normalisation and
rotation, and the query's rotation except in Triton's `soa` and FlyDSL's UltraQuant kernels.
"""

from collections.abc import Mapping
from typing import Literal

import ml_dtypes
import numpy as np

from kvq import reference
from kvq.config import Config
from kvq.reference.rotations import hadamard_matrix
from kvq.tensors import Array
from kvq.workload import random_batch
from peers.emulator import Stats
from peers.isolation import call
from peers.vllm_calls import MAX_SPLITS

Peer = Literal["triton", "flydsl"]
PEERS: tuple[Peer, ...] = ("triton", "flydsl")

_LAUNCHERS = "peers.child.vllm_launchers"


def unsupported(peer: Peer, chip: str, config: Config) -> str | None:
    """Why vLLM has no such kernel, or None if it has."""
    ultraquant = config.preset == "ultraquant_4bit"
    limits: dict[str, tuple[object, tuple[object, ...]]] = {
        "peer": (peer, PEERS),
        "chip": (chip, ("gfx942", "gfx950")),
        "preset": (config.preset, ("turboquant_4bit_nc", "ultraquant_4bit")),
        "layout": (config.layout, ("aos",) if ultraquant else ("aos", "soa")),
    }
    if peer == "flydsl":
        limits |= {
            "chip": (chip, ("gfx950",)),
            "layout": (config.layout, ("aos",) if ultraquant else ("soa",)),
            "head size": (config.head_dim, (256,) if ultraquant else (128,)),
            "group": (config.q_heads // config.kv_heads, (6, 8, 16)),
            "block size": (config.block_size, (16, 32, 64, 128, 256) if ultraquant else (16, 32)),
            "dtype": (config.dtype, ("bf16",)),
        }
    for name, (actual, allowed) in limits.items():
        if actual not in allowed:
            return f"{peer} on {config.preset}: expected a {name} among {allowed}, got {actual!r}"
    return None


def _require_supported(peer: Peer, chip: str, config: Config) -> None:
    if reason := unsupported(peer, chip, config):
        raise ValueError(reason)


def store(chip: str, config: Config, inputs: Mapping[str, Array]) -> tuple[Array, Stats]:
    """The cache after Triton's store, which is also the one that FlyDSL's decode reads."""
    _require_supported("triton", chip, config)
    return call(chip, f"{_LAUNCHERS}:store", config.preset, config.layout, dict(inputs))


def decode(
    peer: Peer, chip: str, config: Config, inputs: Mapping[str, Array]
) -> tuple[Array, Stats]:
    """The attention output. `config.splits` replaces vLLM's limit of 32 splits."""
    _require_supported(peer, chip, config)
    tensors, splits = _attended(inputs), config.splits or MAX_SPLITS
    return call(chip, f"{_LAUNCHERS}:decode", peer, config.preset, config.layout, tensors, splits)


def bf16_prefill(chip: str, inputs: Mapping[str, Array]) -> tuple[Array, Stats]:
    """The output of Triton's unified attention. vLLM's BF16 cache is kvq's `bf16` in `aos`."""
    tensors = _attended(inputs) | {"query_start_loc": inputs["query_start_loc"]}
    return call(chip, f"{_LAUNCHERS}:bf16_prefill", tensors)


def _attended(inputs: Mapping[str, Array]) -> dict[str, Array]:
    tensors = {name: inputs[name] for name in ("query", "cache", "seq_lens")}
    # vLLM pads its tables with the null block, and its kernels may read that.
    return tensors | {"block_table": np.maximum(inputs["block_table"], 0)}


def query_as_seen(config: Config, query: Array) -> Array:
    """The UltraQuant kernels cast the rotated query to E4M3. This is that query, rotated back."""
    if config.preset != "ultraquant_4bit":
        return query
    rotation = hadamard_matrix(config.head_dim)
    rotated = (query.astype(np.float64) @ rotation).astype(ml_dtypes.float8_e4m3fn)
    return np.asarray(rotated.astype(np.float64) @ rotation)


def count_store(chip: str, config: Config, tokens: int) -> Stats:
    return store(chip, config, random_batch(config, [tokens]))[1]


def count_decode(
    peer: Peer, chip: str, config: Config, context: int, max_context: int | None = None
) -> Stats:
    """One step of one random sequence.

    The launchers choose kernels and partitions from the block table's width, `max_context`
    tokens. Hold it fixed when subtracting the counts of two contexts.
    """
    if max_context is not None and max_context < context:
        raise ValueError(f"expected a max_context of at least {context}, got {max_context}")
    batch = random_batch(config, [context])
    reference.store(
        config.format, batch["key"], batch["value"], batch["slot_mapping"], batch["cache"]
    )
    padding = -(-(max_context or context) // config.block_size) - batch["block_table"].shape[1]
    batch["block_table"] = np.pad(batch["block_table"], ((0, 0), (0, padding)))
    return decode(peer, chip, config, batch)[1]
