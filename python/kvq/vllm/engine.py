"""The engine's configuration and workspace, which vLLM does not hand to a backend."""

import weakref
from typing import Any

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.v1.worker.workspace import current_workspace_manager

_newest: list[weakref.ref[VllmConfig]] = []


def note_engine(config: VllmConfig) -> None:
    _newest[:] = [weakref.ref(config)]


def newest_engine_config() -> Any:
    """That of the newest layer, while its engine lives."""
    return _newest[0]() if _newest else None


def engine_config() -> Any:
    return get_current_vllm_config_or_none() or newest_engine_config()


def shared_workspace(size: int) -> torch.Tensor:
    """That many bytes of the workspace that all layers share."""
    return current_workspace_manager().get_simultaneous(((size,), torch.uint8))[0]
