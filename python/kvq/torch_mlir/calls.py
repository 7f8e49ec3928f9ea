"""Carries kvq's ops through torch-mlir's pipelines, as calls of declarations."""

import re
from typing import Any

import torch
from torch_mlir import ir

from kvq._compiling.call import Call, TensorType
from kvq.torch import ops

_OP_PREFIX = "torch.kvq."


def find_ops(module: ir.Module, prefix: str) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name.startswith(prefix):
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _tensor_type(value: ir.Value) -> TensorType:
    match = re.fullmatch(r"!torch\.vtensor<\[(.*)\],[su]?(\w+)>", str(value.type))
    if not match:
        raise ValueError(f"expected a tensor of known rank and dtype, got {value.type}")
    return TensorType(tuple(None if e == "?" else int(e) for e in match[1].split(",")), match[2])


def _argument(op: str, name: str, value: ir.Value) -> Any:
    if str(value.type).startswith("!torch.vtensor"):
        return _tensor_type(value)
    producer = getattr(value.owner, "name", "an input")
    if not producer.startswith("torch.constant."):
        raise ValueError(f"kvq::{op}: expected {name} to be a constant, got {producer}")
    attributes = value.owner.attributes
    return attributes["value"].value if "value" in attributes else None


def _convert(name: str, value: ir.Value, type_: ir.Type) -> ir.Value:
    return ir.Operation.create(f"torch_c.{name}", [type_], [value]).result


def _builtin_type(tensor: TensorType) -> ir.Type:
    dynamic = ir.ShapedType.get_dynamic_size()
    shape = [dynamic if extent is None else extent for extent in tensor.shape]
    return ir.RankedTensorType.get(shape, ir.Type.parse(tensor.element))


def replace_ops_with_calls(module: ir.Module) -> None:
    """--kvq-expand-calls then makes ops of them again."""
    for index, op in enumerate(find_ops(module, "torch.operator")):
        if not (name := op.attributes["name"].value).startswith(_OP_PREFIX):
            continue
        name = name.removeprefix(_OP_PREFIX)
        values = ops.bind(getattr(torch.ops.kvq, name).default, tuple(op.operands), {})
        arguments = {key: _argument(name, key, value) for key, value in values.items()}
        results = [_tensor_type(result) for result in op.results]
        symbol = f"kvq.{name}.{index}"
        tensors = [key for key, argument in arguments.items() if isinstance(argument, TensorType)]

        result_types = list(map(_builtin_type, results))
        with ir.InsertionPoint(op), op.location:
            operands = [
                _convert("to_builtin_tensor", values[key], _builtin_type(arguments[key]))
                for key in tensors
            ]
            callee = {"callee": ir.FlatSymbolRefAttr.get(symbol)}
            call = ir.Operation.create("func.call", result_types, operands, callee)
            for old, new in zip(op.results, call.results, strict=True):
                old.replace_all_uses_with(_convert("from_builtin_tensor", new, old.type))
        function_type = ir.FunctionType.get([value.type for value in operands], result_types)
        attributes = {
            "sym_name": ir.StringAttr.get(symbol),
            "sym_visibility": ir.StringAttr.get("private"),
            "function_type": ir.TypeAttr.get(function_type),
            "kvq.call": ir.StringAttr.get(Call.of(name, arguments, results).text),
        }
        ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
        )
        op.erase()
