"""What the tests of the hosts share."""

import importlib.util
from dataclasses import replace

import numpy as np

import kvq.iree
from kvq.config import Config
from kvq.formats import Hadamard, Orthogonal
from kvq.paths import ROOT
from kvq.workload import random_batch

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


def load_in_iree(module, chip, function):
    import iree.runtime

    config = iree.runtime.Config(kvq.iree.driver(chip))
    loaded = iree.runtime.VmModule.copy_buffer(config.vm_instance, module)
    return iree.runtime.load_vm_module(loaded, config)[function]
