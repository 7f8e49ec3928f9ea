"""Does once what all calls of an op share whose tensors differ only in their addresses."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import kvq
from kvq import _extensions
from kvq._compiling.call import RESULT_NAMES, Call, TensorType
from kvq.torch import devices

ELEMENT_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.uint8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
# The dimensions that may change without another compilation. Of other tensors, the first may.
_DYNAMIC_DIMENSIONS = {
    **dict.fromkeys(("block_table", "slots", "tree_mask"), (0, 1)),
    **dict.fromkeys(("sinks", "alibi_slopes"), ()),
    "bias": (0, 2),
}
# Those of Inductor's generated code, which use the current GPU. torch.empty takes as long as a
# launch does.
_ALLOCATORS = {
    "cpu": torch._C._dynamo.guards._empty_strided_cpu,
    "cuda": torch._C._dynamo.guards._empty_strided_cuda,
}


def signature_of(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Equal for calls that one `BoundCall` serves."""
    return devices.emulated_chip.get(), _extensions.runtime.describe_call(arguments)


class BoundCall:
    """`arguments` are in the schema's order. `results` are what the op would return for them."""

    def __init__(
        self, op: str, arguments: Mapping[str, Any], results: Sequence[torch.Tensor]
    ) -> None:
        inputs = {name: each for name, each in arguments.items() if isinstance(each, torch.Tensor)}
        names = RESULT_NAMES[op]
        # A store's result is its argument.
        outputs = dict(zip(names, results, strict=False))
        tensors = inputs | outputs
        types = {name: _type_of(name, tensor) for name, tensor in tensors.items()}
        typed = tuple((name, types[name] if name in inputs else v) for name, v in arguments.items())
        device = next(iter(inputs.values())).device
        result_types = tuple(types[name] for name in names)
        self._entry = _entry(op, typed, result_types, devices.chip_of(device), device)
        self._inputs = [(name, index) for index, name in enumerate(arguments) if name in inputs]
        self._copied = [
            spec["name"]
            for spec in self._entry.manifest["tensors"]
            if spec["access"] == "read"
            and "cache" not in spec
            and not _is_readable(inputs[spec["name"]], spec["alignment"])
        ]
        self._empty = _ALLOCATORS[device.type]
        self._gpu = device.index if device.type == "cuda" else -1
        self._outputs = [
            (name, (*each.shape,), each.stride(), each.dtype) for name, each in outputs.items()
        ]
        self._scratch_bytes = self._entry.scratch_bytes(self._with_dense_copies(tensors))

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        tensors, results, scratch = {}, [], None
        for name, index in self._inputs:
            tensors[name] = arguments[index]
        if self._copied:
            tensors = self._with_dense_copies(tensors)
        callers_gpu = torch.cuda._exchange_device(self._gpu)
        try:
            for name, shape, strides, dtype in self._outputs:
                tensors[name] = result = self._empty(shape, strides, dtype)
                results.append(result)
            if self._scratch_bytes:
                scratch = self._empty((self._scratch_bytes,), (1,), torch.uint8)
        finally:
            if callers_gpu != self._gpu:
                torch.cuda._maybe_exchange_device(callers_gpu)
        devices.launch(self._entry, tensors, scratch)
        return results

    def _with_dense_copies(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        dense = torch.contiguous_format
        return tensors | {name: tensors[name].clone(memory_format=dense) for name in self._copied}


def _type_of(name: str, tensor: torch.Tensor) -> TensorType:
    is_parameter = name.startswith(("key_", "value_"))
    dynamic = _DYNAMIC_DIMENSIONS.get(name, () if is_parameter else (0,))
    shape = (None if index in dynamic else extent for index, extent in enumerate(tensor.shape))
    return TensorType(tuple(shape), ELEMENT_TYPES[tensor.dtype])


@functools.cache
def _entry(
    op: str,
    arguments: tuple[tuple[str, Any], ...],
    results: tuple[TensorType, ...],
    chip: str,
    device: torch.device,
) -> kvq.Entry:
    """`chip` only tells the emulated chips apart, which share a device."""
    call = Call.of(op, dict(arguments), results)
    return devices.load_bundle(call, device)[call.op]


def _is_readable(tensor: torch.Tensor, alignment: int) -> bool:
    """Whether the kernels take its address and strides."""
    *outer, last = tensor.stride()
    offsets = (tensor.data_ptr(), *(stride * tensor.element_size() for stride in outer))
    return last == 1 and not any(offset % alignment for offset in offsets)
