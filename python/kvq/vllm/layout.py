"""Chooses between the layouts aos and soa, which vLLM's cache types do not name."""

import os

from kvq.formats import LAYOUTS

VARIABLE = "KVQ_VLLM_LAYOUT"


def layout_for(preset: str) -> str:
    """By default the one that vLLM would write here, so that stored blocks stay readable."""
    if chosen := os.environ.get(VARIABLE):
        if chosen not in LAYOUTS:
            raise ValueError(f"expected {VARIABLE} to be one of {LAYOUTS}, got {chosen!r}")
        return chosen
    return "soa" if preset.startswith("turboquant") and _vllm_writes_soa() else "aos"


def _vllm_writes_soa() -> bool:
    from vllm.platforms import current_platform

    if not current_platform.is_rocm():
        return False
    from vllm.v1.attention.ops.flydsl_turboquant_decode import is_flydsl_available

    return bool(is_flydsl_available())
