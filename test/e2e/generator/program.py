"""Steps on one or two layers, dealt into entries."""

from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from e2e.generator.attend import Attend
from e2e.generator.function import Function
from e2e.generator.layer import Cache, Layer
from e2e.generator.store import Store
from e2e.generator.unfused import (
    Copy,
    Dequantize,
    Load,
    Merge,
    Quantize,
    Read,
    ReadCodes,
    Rotate,
    WriteCodes,
)

FUSED_STEPS = (Store, Attend)
UNFUSED_STEPS = (*FUSED_STEPS, Copy, Merge, Quantize, Read, Rotate)
ROW_STEPS = (Dequantize, Load, Merge, Quantize, ReadCodes, Rotate, WriteCodes)


class Step(NamedTuple):
    name: str
    layer: Layer
    action: object


class StepWriter:
    """A step's part of a function. Its tensors take the step's name as a prefix."""

    def __init__(self, function, step, tensors):
        self.function, self._prefix, self._tensors = function, f"{step.name}_", tensors

    def shape(self, name):
        return self._tensors[self._prefix + name].shape

    def tensor(self, name, dynamic=1):
        return self.function.tensor(
            self._prefix + name, self._tensors[self._prefix + name], dynamic
        )

    def codes_type(self, like, encoding, layer=None):
        """With a layer, `like` gives only the tokens."""
        shape = self.shape(like) + ((layer.kv_heads, layer.head_dim) if layer else ())
        return f"!kvq.quantized<{self.function.extents(shape)}, #kvq.{encoding}>"

    def codes(self, name, encoding, layer):
        extents = self.function.extents((*self.shape(name)[:2], layer.head_dim))
        type_ = f"!kvq.quantized<{extents}, #kvq.{encoding}>"
        return self.function.argument(self._prefix + name, type_)

    def give(self, name, value):
        self.function.give(self._prefix + name, value)


def _near_copy(rng, action, fresh):
    """Equal, so that the two share kernels, or different in one way, so that they must not."""
    names = [f.name for f in fields(action) if f.name not in ("max_query_len", "chunk_dtypes")]
    changed = rng.sample(names, min(rng.randint(0, 1), len(names)))
    return replace(action, **{name: getattr(fresh, name) for name in changed})


class Program:
    def __init__(self, rng, on_gpu, kinds=None, draw_layer=Layer.draw):
        first = draw_layer(rng, "cache0", on_gpu)
        seconds = (replace(first, name="cache1"), draw_layer(rng, "cache1", on_gpu))
        layers = [first, first, first, rng.choice(seconds)]
        self.steps = self._draw_steps(rng, layers, on_gpu, kinds or self._draw_kinds(rng, on_gpu))
        cut = rng.randint(0, len(self.steps))
        self.entries = {
            name: steps
            for name, steps in (("early", self.steps[:cut]), ("late", self.steps[cut:]))
            if steps
        }
        self.static = rng.random() < 0.2
        self._calls = rng.random() < 0.2
        self._takes_bytes = rng.random() < 0.3

    @staticmethod
    def _draw_kinds(rng, on_gpu):
        extra = rng.choices(FUSED_STEPS, k=rng.choice((0, 0, 0, 1, 2)))
        extra += rng.sample(UNFUSED_STEPS, 1 if on_gpu else 3)
        return [Store, Attend, *extra]

    @staticmethod
    def _draw_steps(rng, layers, on_gpu, kinds):
        steps = []
        for index, kind in enumerate(rng.sample(kinds, len(kinds))):
            layer = rng.choice(layers)
            action = kind.draw(rng, layer, on_gpu)
            for earlier in steps:
                alike = replace(earlier.layer, name=layer.name) == layer
                if alike and type(earlier.action) is kind and rng.random() < 0.6:
                    action = _near_copy(rng, earlier.action, action)
            steps.append(Step(f"step{index}", layer, action))
        return steps

    def draw_inputs(self, rng):
        """Each layer's cache, and every tensor of the entries, by name."""
        caches = {layer.name: Cache(rng, layer) for layer in _layers_of(self.steps)}
        tensors = {name: cache.memory for name, cache in caches.items()}
        for name, layer, action in self.steps:
            inputs = action.draw_inputs(rng, caches[layer.name])
            tensors |= {f"{name}_{role}": array for role, array in inputs.items()}
        return caches, tensors

    def text(self, tensors):
        aliases = (layer.alias for layer in _layers_of(self.steps))
        functions = (self._write(name, steps, tensors) for name, steps in self.entries.items())
        return "\n".join([*aliases, *map(str, functions), ""])

    def _write(self, name, steps, tensors):
        function = Function(name, self.static, self._calls)
        arguments, first, last = {}, {}, {}
        for layer in _layers_of(step for step in steps if _uses_cache(step)):
            if self._takes_bytes:
                arguments[layer.name] = function.tensor(layer.name, tensors[layer.name])
                first[layer.name] = function.unary(
                    "view_as_cache", arguments[layer.name], layer.type
                )
            else:
                first[layer.name] = function.argument(layer.name, layer.type)
        for step in steps:
            cache = last.get(step.layer.name, first.get(step.layer.name))
            writer = StepWriter(function, step, tensors)
            if (written := step.action.emit(writer, step.layer, cache)) != cache:
                last[step.layer.name] = written
        for layer, cache in last.items():
            if self._takes_bytes:
                cache = function.unary("view_as_bytes", cache, arguments[layer].type)
            function.give(layer, cache)
        return function

    def check(self, caches, tensors):
        """`tensors` are as the entries left them, with their results added."""
        for name, layer, action in self.steps:
            prefix = f"{name}_"
            own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
            try:
                action.check(caches[layer.name], own)
            except AssertionError as error:
                error.add_note(f"in {name}, {action!r:.500}, on {layer.alias:.500}")
                raise
        for cache in caches.values():
            np.testing.assert_array_equal(cache.memory, cache.expected)
            assert (cache.gap == 0xFF).all()


def _uses_cache(step):
    return isinstance(step.action, Store | Attend | Copy | Read | WriteCodes)


def _layers_of(steps):
    return list(dict.fromkeys(step.layer for step in steps))
