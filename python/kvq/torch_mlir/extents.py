"""Asserts that a function's dynamic extents agree as they did when it was exported."""

from typing import Any

import torch
from torch_mlir import ir

from kvq.torch_mlir.signature import Signature

_EQUAL = 0


def assert_extents(function: ir.Operation, signature: Signature) -> None:
    """Each extent is `factor · symbol + offset`, which is all that torch.export.Dim can state."""
    body, index = function.regions[0].blocks[0], ir.IndexType.get()

    def make(name: str, *operands: ir.Value, type_: ir.Type = index, **attributes: Any) -> ir.Value:
        return ir.Operation.create(name, [type_], list(operands), attributes).result

    def constant(value: int) -> ir.Value:
        return make("arith.constant", value=ir.IntegerAttr.get(index, int(value)))

    def scaled(extent: ir.Value, offset: int, factor: int) -> ir.Value:
        return make("arith.muli", make("arith.subi", extent, constant(offset)), constant(factor))

    first: dict[Any, tuple[str, ir.Value, int, int]] = {}
    described = zip(signature.arguments, body.arguments, signature.shapes, strict=True)
    with ir.InsertionPoint.at_block_begin(body), function.location:
        for name, argument, shape in described:
            for dimension, size in enumerate(shape):
                if not isinstance(size, torch.SymInt) or not size.node.expr.free_symbols:
                    continue
                offset, term = size.node.expr.as_coeff_Add()
                factor, symbol = term.as_coeff_Mul()
                extent = make("tensor.dim", argument, constant(dimension))
                if symbol not in first:
                    first[symbol] = name, extent, offset, factor
                    continue
                other, known, its_offset, its_factor = first[symbol]
                agrees = make(
                    "arith.cmpi",
                    scaled(extent, offset, its_factor),
                    scaled(known, its_offset, factor),
                    type_=ir.IntegerType.get_signless(1),
                    predicate=ir.IntegerAttr.get(ir.IntegerType.get_signless(64), _EQUAL),
                )
                message = f"expected dimension {dimension} of '{name}' to be what '{other}' implies"
                ir.Operation.create("cf.assert", [], [agrees], {"msg": ir.StringAttr.get(message)})
