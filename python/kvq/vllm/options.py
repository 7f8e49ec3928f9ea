"""The formats that an engine asks for, by its cache type and its additional config."""

import functools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from vllm.config import VllmConfig

from kvq import models
from kvq.calibration import Calibration
from kvq.formats import Format, resolve, resolve_for_any_head
from kvq.vllm.plugin import CUSTOM

# vLLM's readers decode these bytes too, and they are closer to the keys and values.
_WRITTEN_AS = {"ultraquant_4bit": "ultraquant_4bit_wide"}
_KEYS = ("calibration", "formats")


@dataclass(frozen=True)
class Options:
    """`formats` has one for all layers, or one for each. None leaves a layer unquantized."""

    formats: tuple[str | None, ...]
    calibration: Calibration | None
    rope_share: float

    @classmethod
    def of(cls, config: VllmConfig, cache_type: str) -> Self:
        additional = config.additional_config
        given = additional.get("kvq", {}) if isinstance(additional, dict) else {}
        model = config.model_config.hf_text_config
        try:
            if not isinstance(given, dict) or given.keys() - _KEYS:
                raise ValueError(f"expected an object with keys among {_KEYS}, got {given!r}")
            formats = _formats(given.get("formats"), cache_type, model.num_hidden_layers)
            if not isinstance(path := given.get("calibration"), str | None):
                raise ValueError(f"expected the path of a calibration, got {path!r}")
            calibration = (
                None if path is None else _load(path, Path(path).expanduser().stat().st_mtime_ns)
            )
            if calibration:
                calibration.check_model(model)
        except (OSError, ValueError) as error:
            raise ValueError(f'kvq cannot use "kvq" of --additional-config: {error}') from None
        return cls(formats, calibration, models.rope_share_of(model))

    def format_of(self, index: int, layout: str, head_size: int) -> Format | None:
        """A drafter's layers, which follow the model's, take the last one's."""
        if (given := self.formats[min(index, len(self.formats) - 1)]) is None:
            return None
        wanted = resolve(given, layout, head_size, int(head_size * self.rope_share))
        # Only what lies in a page is shared, rolled back, preempted and sent with its block.
        return replace(wanted, raw_first=min(wanted.raw_first, 1), raw_last=0)

    def all_formats(self, head_size: int) -> list[Format]:
        found = (self.format_of(index, "aos", head_size) for index in range(len(self.formats)))
        return list(filter(None, found))


@functools.lru_cache(maxsize=1)
def _load(path: str, changed_at: int) -> Calibration:
    """Every layer asks for it."""
    return Calibration.load(path)


def _formats(given: Any, cache_type: str, layers: int) -> tuple[str | None, ...]:
    if cache_type != CUSTOM:
        if given not in (None, cache_type):
            raise ValueError(f"expected --kv-cache-dtype {CUSTOM} with formats, got {cache_type}")
        return (given or _WRITTEN_AS.get(cache_type, cache_type),)
    formats = given if isinstance(given, list) else [given]
    if isinstance(given, list) and len(given) != layers:
        raise ValueError(f"expected a format for each of {layers} layers, got {len(given)}")
    if not any(formats) or not all(isinstance(each, str | None) for each in formats):
        raise ValueError(
            f"expected formats for {CUSTOM}: a preset, a #kvq.format or a list of them, "
            f"got {json.dumps(given):.60}"
        )
    for index, each in enumerate(formats):
        try:
            if each is not None and resolve_for_any_head(each).latent:
                raise ValueError(f"expected a format of keys and values, got a latent's, {each}")
        except ValueError as error:
            raise ValueError(f"format {index}: {error}") from None
    return tuple(formats)
