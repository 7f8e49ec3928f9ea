"""The schemas of torch.ops.kvq, their checks and their results. docs/pytorch.md describes them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import kvq
from kvq.formats import parse
from kvq.torch.binding import BoundCall, signature_of
from kvq.torch.gradients import without_gradients

Arguments = Mapping[str, Any]
Results = list[torch.Tensor]
Allocate = Callable[[Arguments], Results]

_PARAMETERS = {
    f"{side}_{kind}": (ranks, (torch.float32,))
    for kind, ranks in {"scale": (1, 2), "mean": (2,), "matrix": (3,), "centroids": (2,)}.items()
    for side in ("key", "value")
} | {"rope_table": ((2,), (torch.float16,))}
_OF_FORMAT = ", ".join(f"Tensor? {name}=None" for name in _PARAMETERS)
_STORE = (
    "Tensor key, Tensor value, Tensor slot_mapping, str format, "
    f"bool rotate_key=True, bool rotate_value=True, {_OF_FORMAT}, Tensor? positions=None"
)
_ATTENTION = (
    "Tensor query, Tensor cache, Tensor block_table, Tensor seq_lens, str format, "
    "Tensor? query_start_loc=None, Tensor? sinks=None, "
    "Tensor? chunk_key=None, Tensor? chunk_value=None, "
    "int? max_query_len=None, float? scale=None, int? window=None, float? soft_cap=None, "
    "bool rotate_query=True, bool unrotate_output=True, ScalarType? out_dtype=None, "
    "int? value_dim=None, int? lookahead=None, Tensor? alibi_slopes=None, "
    "Tensor? bias=None, Tensor? tree_mask=None, Tensor? span_ends=None, "
    f"{_OF_FORMAT}, Tensor? raw_cache=None, Tensor? raw_slots=None"
)
_SPARSE_ATTENTION = (
    "Tensor query, Tensor cache, Tensor slots, str format, Tensor? sinks=None, "
    "float? scale=None, float? soft_cap=None, bool rotate_query=True, bool unrotate_output=True, "
    f"ScalarType? out_dtype=None, int? value_dim=None, {_OF_FORMAT}"
)
_LOAD = (
    "Tensor cache, Tensor slot_mapping, str format, int head_dim, ScalarType? out_dtype=None, "
    f"int? value_dim=None, {_OF_FORMAT}, Tensor? positions=None"
)
_MERGE = "Tensor lhs, Tensor lhs_lse, Tensor rhs, Tensor rhs_lse"
_ROTATE = (
    'Tensor input, str rotation="#kvq.hadamard", bool inverse=False, ScalarType? out_dtype=None'
)
# Inductor moves an op down to its first user, unless it has this tag. Attention that moved past a
# later store would need the cache as it was, so that store would copy the whole cache.
_STAYS_IN_ORDER = (torch.Tag.nondeterministic_seeded,)

# Of one op. A server's shapes repeat, but a long conversation's never do.
_MOST_BOUND_CALLS = 4096

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_ROWS = ((3,), _FLOATS)
_RANKS_AND_DTYPES = {
    **dict.fromkeys(("input", "key", "value", "query", "chunk_key", "chunk_value"), _ROWS),
    **dict.fromkeys(("lhs", "rhs", "bias"), _ROWS),
    **dict.fromkeys(("lhs_lse", "rhs_lse"), ((2,), (torch.float32,))),
    **dict.fromkeys(
        ("seq_lens", "query_start_loc", "span_ends", "positions"), ((1,), (torch.int32,))
    ),
    **dict.fromkeys(("sinks", "alibi_slopes"), ((1,), (torch.float32,))),
    **_PARAMETERS,
    **dict.fromkeys(("cache", "raw_cache"), ((4,), (torch.uint8,))),
    "slot_mapping": ((1,), (torch.int64,)),
    **dict.fromkeys(("block_table", "slots", "raw_slots"), ((2,), (torch.int32,))),
    "tree_mask": ((2,), (torch.uint8,)),
}


def bind(op: Any, positional: tuple[Any, ...], named: Arguments) -> dict[str, Any]:
    """Every argument of a call to an overload, by name and in the schema's order."""
    return {
        parameter.name: positional[index]
        if index < len(positional)
        else named.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(op._schema.arguments)
    }


def _check(arguments: Arguments) -> None:
    """What must hold before the compiler is given a call. The dialect checks the rest."""
    first_name, first = next(iter(arguments.items()))
    for name, tensor in arguments.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        ranks, dtypes = _RANKS_AND_DTYPES[name]
        if tensor.dim() not in ranks:
            rank = " or ".join(map(str, ranks))
            raise ValueError(f"expected {name} to have rank {rank}, got {tuple(tensor.shape)}")
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise ValueError(f"expected {name} to hold {expected}, got {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(
                f"expected {name} on {first.device}, like {first_name}, got {tensor.device}"
            )
    if arguments.get("out_dtype") not in (None, *_FLOATS):
        raise ValueError(f"expected out_dtype to be in {_FLOATS}, got {arguments['out_dtype']}")
    if not arguments.get("format", "#kvq.format<").startswith("#kvq.format<"):
        raise ValueError(
            "expected format to be #kvq.format<...>, as str() of a kvq.formats.Format is, "
            f"got {arguments['format']!r}"
        )
    if len(chunk := [n for n in ("chunk_key", "chunk_value") if arguments.get(n) is not None]) == 1:
        raise ValueError(f"expected both chunk_key and chunk_value, got only {chunk[0]}")


def _dense_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor.new_empty(tensor.shape, dtype=dtype)


def _store_results(arguments: Arguments) -> Results:
    return [_dense_like(arguments["cache"])]


def _size(arguments: Arguments, name: str, default: int = 0) -> int:
    if (size := default if arguments[name] is None else arguments[name]) < 1:
        raise ValueError(f"expected a positive {name}, got {size}")
    return size


def _check_variants(arguments: Arguments) -> None:
    """To the kernels, an index outside one of these tensors would only be a NaN."""
    rows, heads, _ = arguments["query"].shape
    leading = {"alibi_slopes": heads, "bias": rows, "tree_mask": rows, "span_ends": rows}
    for name, expected in leading.items():
        tensor = arguments.get(name)
        if tensor is not None and (actual := tensor.shape[0]) != expected:
            raise ValueError(f"expected {name} to have a first extent of {expected}, got {actual}")
    if (bias := arguments.get("bias")) is not None and bias.shape[1] not in (1, heads):
        raise ValueError(f"expected a bias of 1 or {heads} heads, got {bias.shape[1]}")


def _attention_results(arguments: Arguments) -> Results:
    _check_variants(arguments)
    query = arguments["query"]
    shape = *query.shape[:2], _size(arguments, "value_dim", query.shape[2])
    return [query.new_empty(shape, dtype=arguments["out_dtype"])]


def _attention_results_with_lse(arguments: Arguments) -> Results:
    query = arguments["query"]
    return [*_attention_results(arguments), query.new_empty(query.shape[:2], dtype=torch.float32)]


def _load_results(arguments: Arguments) -> Results:
    cache, head_dim = arguments["cache"], _size(arguments, "head_dim")
    value_dim = _size(arguments, "value_dim", head_dim)
    rows = arguments["slot_mapping"].shape[0], cache.shape[2]
    return [
        cache.new_empty(*rows, channels, dtype=arguments["out_dtype"] or torch.float32)
        for channels in parse(arguments["format"]).channels(head_dim, value_dim)
    ]


def _merge_results(arguments: Arguments) -> Results:
    lhs = arguments["lhs"]
    if arguments["rhs"].dtype != lhs.dtype:
        raise ValueError(f"expected rhs to hold {lhs.dtype}, got {arguments['rhs'].dtype}")
    for name, shape in (("rhs", lhs.shape), ("lhs_lse", lhs.shape[:2]), ("rhs_lse", lhs.shape[:2])):
        if (actual := arguments[name].shape) != shape:
            raise ValueError(f"expected {name} of shape {tuple(shape)}, got {tuple(actual)}")
    return [_dense_like(lhs), _dense_like(arguments["lhs_lse"])]


def _rotate_results(arguments: Arguments) -> Results:
    return [_dense_like(arguments["input"], arguments["out_dtype"] or torch.float32)]


def _checked(
    name: str, positional: tuple[Any, ...], allocate: Allocate
) -> tuple[Arguments, Results]:
    """A call's arguments by name, and its results, which hold nothing yet."""
    arguments = bind(getattr(torch.ops.kvq, name).default, positional, {})
    try:
        _check(arguments)
        return arguments, allocate(arguments)
    except ValueError as error:
        raise ValueError(f"kvq::{name}: {error}") from None


def _as_returned(results: Results) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _launcher(name: str, allocate: Allocate) -> Callable[..., Any]:
    bound_calls: dict[tuple[Any, ...], BoundCall] = {}

    def launch(*positional: Any) -> Any:
        signature = signature_of(positional)
        if (bound := bound_calls.get(signature)) is None:
            if len(bound_calls) >= _MOST_BOUND_CALLS:
                bound_calls.clear()
            bound = BoundCall(name.removesuffix("_"), *_checked(name, positional, allocate))
            bound_calls[signature] = bound
        return _as_returned(bound(positional))

    return launch


def _store_in_a_copy(cache: torch.Tensor, *rest: Any) -> torch.Tensor:
    _, (copy,) = _checked("store", (cache, *rest), _store_results)
    kvq.restore_labels({"cache": copy.copy_(cache)}, kvq.cache_metadata({"cache": cache}))
    torch.ops.kvq.store_(copy, *rest)
    return copy


def _store_in_place(cache: torch.Tensor, *rest: Any) -> None:
    _launch_store(cache, *rest)
    torch.autograd.graph.increment_version(cache)


def _define(
    name: str,
    schema: str,
    allocate: Allocate,
    tags: tuple[torch.Tag, ...] = (),
    implementation: Callable[..., Any] | None = None,
) -> None:
    """The fake and the real op check and allocate alike, so the two cannot disagree."""

    def fake(*positional: Any) -> Any:
        return _as_returned(_checked(name, positional, allocate)[1])

    # torch.library.custom_op would add more host time than all the rest of a call takes.
    _LIBRARY.define(name + schema, tags=(*tags, torch.Tag.pt2_compliant_tag))
    implementation = implementation or _launcher(name, allocate)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvq::{name}", fake, lib=_LIBRARY)
    if name.startswith("store"):
        # Its result is bytes, which have no gradient.
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        kernel = without_gradients(getattr(torch.ops.kvq, name).default, implementation)
        _LIBRARY.impl(name, kernel, "Autograd", with_keyset=True)


_LIBRARY = torch.library.Library("kvq", "DEF")
_launch_store = _launcher("store_", lambda _: [])
_define("store_", f"(Tensor(a!) cache, {_STORE}) -> ()", lambda _: [], (), _store_in_place)
_define("store", f"(Tensor cache, {_STORE}) -> Tensor", _store_results, (), _store_in_a_copy)
_define("load", f"({_LOAD}) -> (Tensor, Tensor)", _load_results, _STAYS_IN_ORDER)
for _name, _schema in {
    "paged_attention": _ATTENTION,
    "sparse_attention": _SPARSE_ATTENTION,
}.items():
    _define(_name, f"({_schema}) -> Tensor", _attention_results, _STAYS_IN_ORDER)
    _define(
        f"{_name}_with_lse",
        f"({_schema}) -> (Tensor, Tensor)",
        _attention_results_with_lse,
        _STAYS_IN_ORDER,
    )
_define("merge_attention", f"({_MERGE}) -> (Tensor, Tensor)", _merge_results)
_define("rotate", f"({_ROTATE}) -> Tensor", _rotate_results)
