"""Rewrites an exported program to the ops without effects that torch-mlir imports."""

import copy
import warnings

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch_mlir.extras.fx_decomp_util import get_decomposition_table

from kvq.torch import ops


def functionalize(program: ExportedProgram, keeps_attention: bool) -> ExportedProgram:
    module = copy.copy(program.graph_module)
    with warnings.catch_warnings():
        # PyTorch warns of its own classes while it copies them.
        warnings.simplefilter("ignore", FutureWarning)
        module.graph = copy.deepcopy(program.graph)
    _replace_stores_in_place(module.graph)
    module.recompile()
    signature = copy.deepcopy(program.graph_signature)
    for spec in signature.input_specs:
        # PyTorch follows writes to a buffer, but not to a module's other tensors.
        if spec.kind == InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False

    decompositions = dict(get_decomposition_table())
    # PyTorch's would rewrite a whole stack of caches for one; torch-mlir makes an insert_slice.
    decompositions.pop(torch.ops.aten.select_scatter.default, None)
    if keeps_attention:
        decompositions = {op: it for op, it in decompositions.items() if "attention" not in str(op)}
    program = program._update(module, signature).run_decompositions(decompositions)
    _drop_copies_of_stores(program.graph)
    # torch-mlir lowers only a sorted top-k, which serves where any order would.
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        node.args = node.args[:4]
    return program


def _replace_stores_in_place(graph: torch.fx.Graph) -> None:
    """PyTorch would wrap store_ in an op that torch-mlir cannot import."""
    for node in list(graph.nodes):
        if "auto_functionalized" in str(node.target):
            raise ValueError(
                "expected a program from torch.export.export, but got one on which "
                f"run_decompositions has wrapped {node.args[0]}"
            )
        if node.target is torch.ops.kvq.store_.default:
            arguments = tuple(ops.bind(node.target, node.args, node.kwargs).values())
            with graph.inserting_before(node):
                new = graph.call_function(torch.ops.kvq.store.default, arguments)
            new.meta = node.meta | {"val": arguments[0].meta["val"]}
            node.target = torch.ops.aten.copy_.default
            node.args, node.kwargs, node.meta = (arguments[0], new), {}, dict(new.meta)


def _drop_copies_of_stores(graph: torch.fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
        target, source = node.args[:2]
        is_store = getattr(source, "target", None) is torch.ops.kvq.store.default
        if is_store and source.args[0] is target:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
