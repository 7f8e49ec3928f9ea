"""The engine's configuration, which vLLM does not give with every question to a backend."""

import weakref
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config_or_none

_newest: list[weakref.ref[VllmConfig]] = []


def note_engine(config: VllmConfig) -> None:
    _newest[:] = [weakref.ref(config)]


def newest_engine_config() -> Any:
    """That of the newest layer, while its engine lives."""
    return _newest[0]() if _newest else None


def engine_config() -> Any:
    return get_current_vllm_config_or_none() or newest_engine_config()
