"""Which of a program's tensors are its function's arguments and results, and their names."""

import itertools
from dataclasses import dataclass
from typing import Self

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

_UPDATES = (OutputKind.USER_INPUT_MUTATION, OutputKind.BUFFER_MUTATION)


def tensors_of(program: ExportedProgram) -> dict[str, torch.Tensor]:
    """The module's parameters, buffers and other tensors, by the names that arguments get."""
    return {**program.state_dict, **program.constants}


@dataclass(frozen=True)
class Signature:
    arguments: list[str]
    weights: set[str]
    results: list[str]
    # Each argument's extents, as numbers or SymInts.
    shapes: list[torch.Size]

    @classmethod
    def settle(cls, program: ExportedProgram, external: set[str]) -> Self:
        """Makes constants of the module's tensors, but for the `external` and the updated."""
        specs, tensors = program.graph_signature, tensors_of(program)
        for spec in specs.output_specs:
            if spec.kind not in (OutputKind.USER_OUTPUT, *_UPDATES):
                raise ValueError(
                    f"expected a module that updates no parameter, but it updates '{spec.target}'"
                )
        updated = {spec.target for spec in specs.output_specs if spec.kind in _UPDATES}
        names, weights = {}, set()
        nodes = program.graph.find_nodes(op="placeholder")
        for spec, node in zip(specs.input_specs, nodes, strict=True):
            if not isinstance(spec.arg, TensorArgument):
                raise ValueError(f"expected every input to be a tensor, got {spec.arg}")
            if spec.kind == InputKind.USER_INPUT or spec.target in updated:
                names[node] = spec.target or spec.arg.name
            elif node.users and spec.target in external:
                names[node] = spec.target
                weights.add(spec.target)
            else:
                node.replace_all_uses_with(tensors[spec.target])
                program.graph.erase_node(node)
        shapes = [node.meta["val"].shape for node in names]
        return cls(list(names.values()), weights, _name_results(program, names), shapes)


def _name_results(program: ExportedProgram, arguments: dict[torch.fx.Node, str]) -> list[str]:
    names = []
    new_names = ("output" if count == 1 else f"output_{count}" for count in itertools.count(1))
    values = program.graph.output_node().args[0]
    for spec, value in zip(program.graph_signature.output_specs, values, strict=True):
        # Under another name, a bundle would leave the input without its stores.
        if spec.kind in _UPDATES and _holds_store(value):
            names.append(spec.target)
            continue
        # A cache keeps its name, because a bundle updates it in place.
        while getattr(value, "target", None) is torch.ops.kvq.store.default:
            value = value.args[0]
        names.append(arguments.get(value) or next(new_names))
    return names


def _holds_store(result: torch.fx.Node) -> bool:
    """Whether a store's bytes reach `result`, as they do when a slice of an input is the cache."""
    pending, seen = [result], {result}
    while pending:
        node = pending.pop()
        if node.target is torch.ops.kvq.store.default:
            return True
        if getattr(node.target, "namespace", None) != "kvq":
            pending += [source for source in node.all_input_nodes if source not in seen]
            seen.update(node.all_input_nodes)
    return False
