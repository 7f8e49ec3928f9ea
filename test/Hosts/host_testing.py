"""What the tests of the hosts share."""

import importlib.util
from dataclasses import replace

import numpy as np

import kvq.iree
from kvq import reference
from kvq.config import Config
from kvq.formats import Hadamard, Orthogonal
from kvq.paths import ROOT
from kvq.workload import random_batch

OPTIONAL_TENSORS = ("query_start_loc", "sinks", "chunk_key", "chunk_value")
LENGTHS = [45, 3, 17]
CONFIG = Config("turboquant_4bit_nc", "soa", head_dim=64, q_heads=8, kv_heads=2, block_size=16)
VARIANT = replace(CONFIG, max_query_len=3, sinks=True, window=20, soft_cap=9.5)
# The most launches, and a rotation whose matrix is constant data in the code object.
PREFILL = replace(
    CONFIG,
    preset="turboquant_3bit_nc",
    max_query_len=64,
    raw_chunk=True,
    key_rotation=Orthogonal(seed=1),
    value_rotation=Hadamard(seed=2),
)


def batch_for(config, lengths=LENGTHS):
    query_lengths = np.minimum([40, 1, 2], config.max_query_len or 1)[: len(lengths)]
    return random_batch(config, lengths, query_lengths=query_lengths.tolist())


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def store_in_reference(config, batch):
    tokens = (batch[name] for name in ("key", "value", "slot_mapping"))
    reference.store(config.format, *tokens, batch["cache"])
    return batch


def assert_stored(config, batch, after):
    """`batch` still has the cache from before the store."""
    tokens = (batch[name] for name in ("key", "value", "slot_mapping"))
    wrong = reference.store_mismatches(config.format, *tokens, before=batch["cache"], after=after)
    assert wrong == []


def expected_attention(config, batch):
    inputs = (batch[name] for name in ("query", "cache", "block_table", "seq_lens"))
    optional = {name: batch[name] for name in OPTIONAL_TENSORS if name in batch}
    return reference.attention(
        config.format, *inputs, **optional, window=config.window, soft_cap=config.soft_cap
    )


def assert_close_rows(actual, expected):
    assert actual.shape == expected.shape
    errors = list(map(reference.relative_error, actual, expected))
    assert max(errors) <= reference.attention_bound(), errors


def load_in_iree(module, chip, function):
    import iree.runtime

    config = iree.runtime.Config(kvq.iree.driver(chip))
    loaded = iree.runtime.VmModule.copy_buffer(config.vm_instance, module)
    return iree.runtime.load_vm_module(loaded, config)[function]
