"""Chooses between the layouts aos and soa, which vLLM's cache types do not name."""

import os
from collections.abc import Iterator
from typing import Any

from vllm import platforms
from vllm.config import VllmConfig

from kvq.formats import LAYOUTS

VARIABLE = "KVQ_VLLM_LAYOUT"
# These cut a block by head, to serve an engine with another count of ranks.
_CUT_BY_HEAD = ("Nixl", "Mooncake", "MoRIIO")


def layout_for(preset: str, kv_heads: int, config: VllmConfig) -> str:
    """The fastest, unless another engine may read the blocks. `kv_heads` are this rank's."""
    chosen = os.environ.get(VARIABLE)
    if chosen and chosen not in LAYOUTS:
        raise ValueError(f"expected {VARIABLE} to be one of {LAYOUTS}, got {chosen!r}")
    if not exchanges_blocks(config):
        return chosen or ("soa" if preset.startswith(("turboquant", "kvq")) else "aos")
    if not chosen and stock_layout(preset) == "soa":
        raise ValueError(
            f"kvq expected {VARIABLE} beside a KV connector, got none. vLLM alone writes soa on "
            "this machine, which has FlyDSL, and aos on others, and a block does not say which. "
            "Set it alike in all engines: soa to share with vLLM alone here, and otherwise aos"
        )
    if chosen == "soa" and (cutting := connector_that_cuts(kv_heads, config)):
        raise ValueError(
            f"kvq expected {VARIABLE}=aos beside {cutting}, got soa. That connector may cut a "
            "block by head, and soa keeps all heads' scales together"
        )
    return chosen or "aos"


def connector_that_cuts(kv_heads: int, config: VllmConfig) -> str | None:
    """The name of one that may take only some of a block's heads."""
    cutting = (name for name, options in _connectors(config) if _cuts_by_head(name, options))
    return next(cutting, None) if kv_heads > 1 else None


def stock_layout(preset: str) -> str:
    """The one that vLLM's own kernels write on this machine."""
    if not preset.startswith("turboquant") or not platforms.current_platform.is_rocm():
        return "aos"
    from vllm.v1.attention.ops.flydsl_turboquant_decode import is_flydsl_available

    return "soa" if is_flydsl_available() else "aos"


def exchanges_blocks(config: VllmConfig) -> bool:
    """Whether blocks can leave this engine. Offloading to its own host memory keeps them in it."""
    return not all(_is_private(name, options) for name, options in _connectors(config))


def _connectors(config: VllmConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    transfer = config.kv_transfer_config
    pending = [vars(transfer)] if transfer and transfer.kv_connector else []
    while pending:
        connector = pending.pop()
        options = connector.get("kv_connector_extra_config") or {}
        if connector["kv_connector"] == "MultiConnector":
            pending += options.get("connectors", [])
        else:
            yield connector["kv_connector"], options


def _cuts_by_head(name: str, options: dict[str, Any]) -> bool:
    return name.startswith(_CUT_BY_HEAD) or bool(options.get("canonical_layout"))


def _is_private(name: str, options: dict[str, Any]) -> bool:
    if name == "OffloadingConnector":
        in_host_memory = options.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec"
        return in_host_memory and not _cuts_by_head(name, options)
    return name == "SimpleCPUOffloadConnector"
