"""A Transformers model as an IREE module. Running one needs only IREE's runtime."""

import functools
import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from kvq.iree.compiling import compile, driver
from kvq.saving import replacing

_VERSION = 1
_MODULE, _WEIGHTS = "model.vmfb", "model.irpa"
# The key of the description among a function's reflection attributes, and the parameters' scope.
_KEY, _SCOPE = "kvq.model", "model"


def compile_model(
    model: Any, format: Any, chip: str, *, flags: Sequence[str] = (), **options: Any
) -> "CompiledModel":
    """`format` and `options` are a PagedCache's, and `flags` go to iree-compile."""
    program, weights = import_model(model, format, chip, **options)
    return CompiledModel(compile(program, chip, flags), weights)


def import_model(model: Any, format: Any, chip: str, **options: Any) -> tuple[str, Any]:
    """The program that `compile_model` compiles, and its weights as a ParameterIndex."""
    import iree.runtime
    import torch

    from kvq.torch_mlir import import_programs, tensors_of
    from kvq.transformers.exporting import export_model

    exported = export_model(model, format, chip != "cpu", **options)
    ends = getattr(model.generation_config, "eos_token_id", None)
    description = {
        "version": _VERSION,
        "chip": chip,
        "caches": [{"is_raw": is_raw, "shape": shape} for is_raw, shape in exported.caches],
        "vocabulary": exported.vocabulary,
        "max_cache_len": exported.max_cache_len,
        "end_tokens": [] if ends is None else np.ravel(ends).tolist(),
    }
    reflection = {_KEY: json.dumps(description)}
    program = import_programs(
        exported.programs, external_weights=True, check_shapes_once=True, reflection=reflection
    )
    weights = iree.runtime.ParameterIndex()
    for name, tensor in tensors_of(exported.programs["decode"]).items():
        # Tied weights have two names, of which the program uses one.
        if f'"{name}"' in program:
            # NumPy has no bfloat16.
            weights.add_buffer(name, tensor.detach().flatten().view(torch.uint8).numpy())
    return program, weights


def load_functions(module: bytes, weights: Any, config: Any) -> Any:
    """Those of a .vmfb, with a ParameterIndex of its weights, on the device of `config`."""
    import iree.runtime

    instance, provider = config.vm_instance, weights.create_provider(_SCOPE)
    parameters = iree.runtime.create_io_parameters_module(instance, provider)
    code = iree.runtime.VmModule.copy_buffer(instance, module)
    context = iree.runtime.SystemContext([parameters, *config.default_vm_modules, code], config)
    return context.modules[code.name]


class CompiledModel:
    """`module` is a .vmfb, and `weights` an `iree.runtime.ParameterIndex`."""

    def __init__(self, module: bytes, weights: Any) -> None:
        import iree.runtime

        self.module, self.weights = module, weights
        code = iree.runtime.VmModule.copy_buffer(iree.runtime.VmInstance(), module)
        decode = code.lookup_function("decode")
        if decode is None or _KEY not in decode.reflection:
            raise ValueError("expected a module of kvq.iree.compile_model, got another")
        self.description = json.loads(decode.reflection[_KEY])
        if (version := self.description["version"]) != _VERSION:
            raise ValueError(f"expected a model of version {_VERSION}, got {version}; update kvq")

    def save(self, folder: str | os.PathLike[str]) -> None:
        path = Path(folder).expanduser()
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise FileExistsError(f"expected a new or empty folder, got '{path}'")
        with replacing(path) as draft:
            draft.mkdir()
            (draft / _MODULE).write_bytes(self.module)
            self.weights.create_archive_file(str(draft / _WEIGHTS))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        import iree.runtime

        path, weights = Path(folder).expanduser(), iree.runtime.ParameterIndex()
        module = (path / _MODULE).read_bytes()
        weights.load(str(path / _WEIGHTS))
        return cls(module, weights)

    @functools.cached_property
    def config(self) -> Any:
        """The `iree.runtime.Config` with its device."""
        import iree.runtime

        return iree.runtime.Config(driver(self.description["chip"]))

    @functools.cached_property
    def functions(self) -> Any:
        """Has `prefill` and `decode`. The first use opens the device, and loads the weights."""
        return load_functions(self.module, self.weights, self.config)

    @property
    def block_size(self) -> int:
        return int(self.description["caches"][0]["shape"][1])

    def new_caches(self, sequences: int, blocks: int) -> list[Any]:
        """Empty, and on the device."""
        import iree.runtime

        caches = []
        for cache in self.description["caches"]:
            first, *rest = cache["shape"]
            zeros = np.zeros((first * (sequences if cache["is_raw"] else blocks), *rest), np.int8)
            caches.append(iree.runtime.asdevicearray(self.config.device, zeros))
        return caches

    def generate(self, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> list[list[int]]:
        """Each prompt's greedy continuation, up to and with an end token."""
        tokens = self._checked(prompts, max_new_tokens)
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        widths = -(-(lengths + max_new_tokens - 1) // self.block_size)
        is_used = np.arange(widths.max()) < widths[:, None]
        table = np.where(is_used, is_used.cumsum().reshape(is_used.shape) - 1, -1).astype(np.int32)
        starts = np.append(0, lengths.cumsum()).astype(np.int32)
        caches = self.new_caches(len(prompts), widths.sum())

        texts: list[list[int]] = [[] for _ in prompts]
        is_open = np.ones(len(prompts), bool)
        *caches, logits = self.functions.prefill(tokens, lengths, table, starts, *caches)
        for step in range(1, max_new_tokens + 1):
            if np.isnan(scores := logits.to_host()).any():
                raise ValueError(f"expected logits that are numbers, got a NaN for token {step}")
            tokens = scores.argmax(1)
            for sequence in is_open.nonzero()[0]:
                texts[sequence].append(int(tokens[sequence]))
            is_open &= ~np.isin(tokens, self.description["end_tokens"])
            if step == max_new_tokens or not is_open.any():
                break
            *caches, logits = self.functions.decode(tokens, lengths + step, table, *caches)
        return texts

    def _checked(self, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> Any:
        """All the prompts' tokens in a row."""
        if max_new_tokens < 1:
            raise ValueError(f"expected max_new_tokens of at least 1, got {max_new_tokens}")
        if isinstance(prompts, str) or not len(prompts):
            raise ValueError(f"expected a list of prompts, got {prompts!r}")
        size, limit = self.description["vocabulary"], self.description["max_cache_len"]
        for index, prompt in enumerate(prompts):
            if np.ndim(prompt) != 1 or not len(prompt):
                raise ValueError(f"expected prompt {index} to be a list of tokens, got {prompt!r}")
            if bad := [token for token in prompt if not 0 <= operator.index(token) < size]:
                raise ValueError(f"expected tokens below {size} in prompt {index}, got {bad[0]}")
            if (positions := len(prompt) + max_new_tokens - 1) > limit:
                raise ValueError(
                    f"expected at most max_cache_len={limit} positions for prompt {index}, "
                    f"got {positions}"
                )
        return np.concatenate(prompts).astype(np.int64)
