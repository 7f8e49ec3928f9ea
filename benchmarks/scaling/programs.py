"""Programs of many layers, each a store and then attention.

Layer i's tensors have the usual names with `_i` after them.
"""

from collections.abc import Sequence

from kvq.config import Config
from kvq.formats import NoRotation


def _inputs(config: Config) -> dict[str, str]:
    """Each tensor's type, in the order of the ops' operands."""
    rows = f"tensor<?x{config.kv_heads}x{config.head_dim}x{config.dtype}>"
    types = {
        "key": rows,
        "value": rows,
        "slot_mapping": "tensor<?xi64>",
        "query": f"tensor<?x{config.q_heads}x{config.head_dim}x{config.dtype}>",
        "cache": f"!kvq.cache<{config.format}, block_size = {config.block_size}, "
        f"kv_heads = {config.kv_heads}, head_dim = {config.head_dim}>",
        "block_table": "tensor<?x?xi32>",
        "seq_lens": "tensor<?xi32>",
    }
    if config.takes_query_starts:
        types["query_start_loc"] = "tensor<?xi32>"
    if config.sinks:
        types["sinks"] = f"tensor<{config.q_heads}xf32>"
    if config.raw_chunk:
        types |= {"chunk_key": rows, "chunk_value": rows}
    return types


def _ops(config: Config, i: int) -> str:
    types = _inputs(config)
    keys, values = (
        rotation != NoRotation()
        for rotation in (config.format.key_rotation, config.format.value_rotation)
    )
    clauses = {
        f"query_start_loc(%query_start_loc_{i})": config.takes_query_starts,
        f"max_query_len({config.max_query_len})": config.takes_query_starts,
        f"sinks(%sinks_{i})": config.sinks,
        f"chunk(%chunk_key_{i}, %chunk_value_{i})": config.raw_chunk,
        "rotate_query": keys,
        "unrotate_output": values,
        f"scale({config.scale or 0:e})": config.scale,
        f"window({config.window})": config.window,
        f"soft_cap({config.soft_cap or 0:e})": config.soft_cap,
    }
    key, value, slots, *read = types.values()
    return f"""
  %new_{i} = kvq.store %key_{i}, %value_{i} into %cache_{i}[%slot_mapping_{i}]
      {"rotate_key" * keys} {"rotate_value" * values}
      : ({key}, {value}, {types["cache"]}, {slots}) -> {types["cache"]}
  %output_{i} = kvq.paged_attention %query_{i}, %new_{i}[%block_table_{i}, %seq_lens_{i}]
      {" ".join(clause for clause, wanted in clauses.items() if wanted)}
      : ({", ".join(read)}) -> {types["query"]}"""


def _function(name: str, layers: dict[int, Config]) -> str:
    arguments, results, returned, types = [], [], [], []
    for i, config in layers.items():
        inputs = _inputs(config)
        arguments += [f'%{n}_{i}: {text} {{kvq.name = "{n}_{i}"}}' for n, text in inputs.items()]
        results += [inputs["cache"], f'{inputs["query"]} {{kvq.name = "output_{i}"}}']
        returned += [f"%new_{i}", f"%output_{i}"]
        types += [inputs["cache"], inputs["query"]]
    return f"""
func.func @{name}({", ".join(arguments)}) -> ({", ".join(results)}) {{
  {"".join(_ops(config, i) for i, config in layers.items())}
  return {", ".join(returned)} : {", ".join(types)}
}}"""


def one_function(layers: Sequence[Config]) -> str:
    """The entry `model` runs every layer."""
    return _function("model", dict(enumerate(layers)))


def function_each(layers: Sequence[Config]) -> str:
    """The entry `layer_i` runs layer i."""
    return "".join(_function(f"layer_{i}", {i: config}) for i, config in enumerate(layers))
