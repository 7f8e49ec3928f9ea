"""The caches and outputs that vLLM wrote."""

from dataclasses import replace

import numpy as np

from kvq.config import Config
from kvq.paths import ROOT
from kvq_testing import load_file, require

VECTORS = ROOT.parent / "shared" / "vectors"
VECTOR_NAMES = [
    "turboquant_3bit_nc-aos-d128-q12-kv2-b16",
    "turboquant_3bit_nc-soa-d128-q12-kv2-b16",
    "turboquant_4bit_nc-aos-d128-q12-kv2-b16",
    "turboquant_4bit_nc-aos-d256-q8-kv1-b32",
    "turboquant_4bit_nc-soa-d128-q12-kv2-b16",
    "turboquant_4bit_nc-soa-d64-q8-kv1-b32-multi-sinks",
    "turboquant_k3v4_nc-aos-d128-q12-kv2-b16",
    "turboquant_k3v4_nc-soa-d128-q12-kv2-b16",
    "turboquant_k8v4-aos-d128-q12-kv2-b16",
    "turboquant_k8v4-soa-d128-q12-kv2-b16",
    "ultraquant_4bit-aos-d128-q8-kv2-b32",
    "ultraquant_4bit-aos-d256-q8-kv1-b64",
    "ultraquant_4bit-aos-d64-q8-kv2-b16",
]


def load_vector(name):
    """The path, configuration and tensors of a file that vLLM wrote."""
    path = require(VECTORS / f"{name}.safetensors")
    tensors, metadata = load_file(path)
    _, block_size, kv_heads, _ = tensors["cache"].shape
    _, q_heads, head_dim = tensors["query"].shape
    config = Config(metadata["preset"], metadata["layout"], head_dim, q_heads, kv_heads, block_size)
    if (longest := int(np.diff(tensors["query_start_loc"]).max())) > 1:
        config = replace(config, max_query_len=longest)
    return path, replace(config, sinks="sinks" in tensors), tensors
