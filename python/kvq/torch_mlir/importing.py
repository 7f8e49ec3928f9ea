"""Runs torch-mlir's importer and pipelines."""

import re
from collections.abc import Mapping

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras.fx_importer import FxImporter
from torch_mlir.passmanager import PassManager

import kvq
from kvq.torch_mlir.calls import find_ops, replace_ops_with_calls
from kvq.torch_mlir.extents import assert_extents
from kvq.torch_mlir.functional import functionalize
from kvq.torch_mlir.signature import Signature, tensors_of

_TO_TORCH_BACKEND = "builtin.module(torchdynamo-export-to-torch-backend-pipeline{{{options}}})"
_KEEP_ATTENTION = "backend-legal-ops=aten.scaled_dot_product_attention"
_TO_LINALG = "builtin.module(torch-backend-to-linalg-on-tensors-backend-pipeline)"
# Without this, each op checks again that its dynamic extents agree.
_STRICT_SHAPES = "torch.assume_strict_symbolic_shapes"


def import_program(
    program: ExportedProgram,
    function_name: str = "main",
    *,
    external_weights: bool = False,
    recognize_attention: bool = False,
    check_shapes_once: bool = False,
) -> str:
    """The text of a module with one function. docs/torch-mlir.md describes it."""
    return import_programs(
        {function_name: program},
        external_weights=external_weights,
        recognize_attention=recognize_attention,
        check_shapes_once=check_shapes_once,
    )


def import_programs(
    programs: Mapping[str, ExportedProgram],
    *,
    external_weights: bool = False,
    recognize_attention: bool = False,
    check_shapes_once: bool = False,
    reflection: Mapping[str, str] | None = None,
) -> str:
    """A function for each. IREE's runtime gives `reflection` back with any of them."""
    external = _weights_of(programs) if external_weights else set()
    with ir.Context() as context, ir.Location.unknown():
        torch_dialect.register_dialect(context)
        # Only a pass that needs the torch_c dialect can load it.
        PassManager.parse(_TO_LINALG).run(ir.Module.create().operation)
        importer = FxImporter(context=context)
        functions = []
        for name, given in programs.items():
            program = functionalize(given, recognize_attention)
            signature = Signature.settle(program, external)
            function = importer.import_graph_module(program.graph_module, func_name=name)
            if check_shapes_once:
                function.attributes[_STRICT_SHAPES] = ir.UnitAttr.get()
            functions.append((function, signature))
        replace_ops_with_calls(importer.module)
        _lower_to_linalg(importer.module, _KEEP_ATTENTION if recognize_attention else "")
        for function, signature in functions:
            _describe(function, signature, reflection)
            if check_shapes_once:
                assert_extents(function, signature)
        # kvq's tools read the generic form even of the dialects that only torch-mlir has.
        text = importer.module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    pipeline = "kvq-expand-calls,canonicalize,cse"
    if recognize_attention:
        pipeline += ",kvq-recognize-attention,canonicalize,cse"
    return kvq.run_pipeline(text, pipeline, allow_unregistered_dialects=True)


def _weights_of(programs: Mapping[str, ExportedProgram]) -> set[str]:
    """The names of parameters and buffers. Each program numbers its other tensors anew."""
    weights: dict[str, torch.Tensor] = {}
    for function, program in programs.items():
        tensors = tensors_of(program)
        for spec in program.graph_signature.input_specs:
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
                tensor = tensors[spec.target]
                if not weights.setdefault(spec.target, tensor).is_set_to(tensor):
                    raise ValueError(
                        f"expected '{spec.target}' to be one tensor in all programs, "
                        f"got another in '{function}'"
                    )
    return set(weights)


def _lower_to_linalg(module: ir.Module, options: str) -> None:
    # The final check allows no call that takes tensors.
    to_linalg = re.sub(r",\s*torch-verify-[\w-]+", "", str(PassManager.parse(_TO_LINALG)))
    try:
        for pipeline in (_TO_TORCH_BACKEND.format(options=options), to_linalg):
            PassManager.parse(pipeline).run(module.operation)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        # The error may be about a constant that only the real obstacle keeps alive.
        if "torch.constant" not in first.message:
            raise ValueError(
                f"{first.location}: expected torch-mlir to lower every op, got: {first.message}"
            ) from None
    for op in (*find_ops(module, "torch.aten"), *find_ops(module, "torch")):
        raise ValueError(f"{op.location}: expected torch-mlir to lower {op.name} to linalg")


def _describe(
    function: ir.Operation, signature: Signature, reflection: Mapping[str, str] | None
) -> None:
    def attributes_of(name: str) -> ir.DictAttr:
        weight = {"kvq.weight": ir.UnitAttr.get()} if name in signature.weights else {}
        return ir.DictAttr.get({"kvq.name": ir.StringAttr.get(name), **weight})

    for attribute, names in (("arg_attrs", signature.arguments), ("res_attrs", signature.results)):
        function.attributes[attribute] = ir.ArrayAttr.get(list(map(attributes_of, names)))
    if reflection:
        entries = {key: ir.StringAttr.get(text) for key, text in reflection.items()}
        function.attributes["iree.reflection"] = ir.DictAttr.get(entries)
