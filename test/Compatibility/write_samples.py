"""Writes a release's samples into a folder that holds only its dialect.mlir."""

import argparse
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import kvq
from Compatibility.samples import BUNDLED_CACHE, parameters_from
from kvq import reference
from kvq.calibration import Calibration, LayerStatistics, Rope, SideStatistics
from kvq.compiler import compile_bundle
from kvq.formats import LAYOUTS, PRESETS, QJL, Codebook, Float, Hadamard, Orthogonal, Uniform
from kvq.paths import KVQ_OPT
from kvq.workload import random_batch
from kvq_testing import aligned_copy, assert_succeeded, kvq_run, load_file, save_file

LAYER = kvq.Config("bf16", "aos", head_dim=32, q_heads=2, kv_heads=2, block_size=16)
LENGTHS = [19, 5]
BLOCKS = 3
# What no preset has: a key, a value and their rotations.
MIXES = {
    "qjl2": (QJL(2, "gaussian", 1), Uniform(2), Hadamard(2), None),
    "qjl3": (QJL(3, "orthogonal", 3), Codebook(2, "plain"), Orthogonal(4), Hadamard(5)),
    "qjl4": (QJL(4, "hadamard", 6), Float("f8E4M3FN", 0.5), Hadamard(), None),
}


def configs():
    for layout in LAYOUTS:
        # The others take parameters or larger heads, so a program's results hold their bytes.
        for preset in (name for name in PRESETS if not name.startswith(("kvq", "octave"))):
            # Without fields, both layouts have the same bytes.
            if layout == "aos" or preset not in ("bf16", "f16", "fp8", "fp8_fnuz"):
                yield f"{preset}-{layout}", replace(LAYER, preset=preset, layout=layout)
        for name, mix in MIXES.items():
            parts = dict(zip(("key", "value", "key_rotation", "value_rotation"), mix, strict=True))
            yield f"{name}-{layout}", replace(LAYER, preset=None, layout=layout, **parts)


def write_caches(folder, workspace):
    batch = random_batch(LAYER, LENGTHS)
    del batch["cache"]
    batch["block_table"][:] = [[2, 0], [1, -1]]
    batch["slot_mapping"][:] = np.r_[32:48, 0:3, 16:21]
    save_file(folder / "batch.safetensors", batch)
    (folder / "caches").mkdir()
    for name, config in configs():
        path = folder / "caches" / f"{name}.safetensors"
        empty = np.zeros(config.cache_shape(BLOCKS), np.uint8)
        source = save_file(workspace / "in.safetensors", batch | {"cache": empty})
        assert_succeeded(
            kvq_run(kvq.compile(config, "cpu", cache=workspace), "store", source, path)
        )
        written, metadata = load_file(path)
        tokens = (batch[name] for name in ("key", "value", "slot_mapping"))
        cache = written["cache"]
        assert not reference.store_mismatches(config.format, *tokens, before=empty, after=cache)
        inputs = batch["query"], cache, batch["block_table"], batch["seq_lens"]
        expected = reference.attention(config.format, *inputs)
        save_file(path, written | {"expected": expected}, metadata)
        if path.name == BUNDLED_CACHE:
            for chip in ("cpu", "gfx942", "gfx950", "sm_90"):
                compile_bundle(config, chip, folder / "bundles" / chip)


def write_dialect(folder, workspace):
    # The bytecode holds the path that it is given.
    command = [KVQ_OPT, "dialect.mlir", "--emit-bytecode", "-o", "dialect.mlirbc"]
    subprocess.run(command, cwd=folder, check=True)
    rng = np.random.default_rng(0)
    inputs = {
        "rows": rng.standard_normal((10, 1, 32), np.float32),
        "query": rng.standard_normal((3, 1, 32), np.float32),
        "pairs": rng.standard_normal((2, 1, 2), np.float32),
        "sinks": np.array([0.5], np.float32),
        "slots": np.r_[8:12, 0:3, 4:7],
        "block_table": np.array([[2, 0], [1, -1]], np.int32),
        "seq_lens": np.array([7, 3], np.int32),
        "query_start_loc": np.array([0, 2, 3], np.int32),
        "cache": np.zeros((3, 4, 1, 26), np.uint8),
        "preset": np.zeros((3, 4, 1, 34), np.uint8),
        "parted": np.zeros((3, 4, 1, 22), np.uint8),
        "short_rows": rng.standard_normal((10, 1, 2), np.float32),
        "key_scale": rng.uniform(0.5, 2, (1, 32)).astype(np.float32),
        "mean": rng.standard_normal((1, 32), np.float32),
        "matrix": np.linalg.qr(rng.standard_normal((1, 32, 32))).Q.astype(np.float32),
        "centroids": np.array([[-0.3, -0.1, 0.05, 0.25]], np.float32),
        "rope_table": kvq.rope_table("halves", 0.5 ** np.arange(8), 32),
        "positions": np.r_[0:7, 0:3].astype(np.int32),
        "raw_slots": np.array([[8, 1, 2], [4, 5, 6]], np.int32),
        "raw_cache": np.zeros((3, 4, 1, 128), np.uint8),
        "calibrated": np.zeros((3, 4, 1, 50), np.uint8),
        "octave": np.zeros((3, 4, 1, 64), np.uint8),
        "wide_rows": rng.standard_normal((10, 1, 64), np.float32),
        "wide_query": rng.standard_normal((3, 1, 64), np.float32),
        "wide_mean": rng.standard_normal((1, 64), np.float32),
        "latent": np.zeros((3, 4, 1, 57), np.uint8),
        "nvfp4": np.zeros((3, 4, 1, 72), np.uint8),
        "chosen": np.array([[8, -1, 2], [-1, -1, -1], [5, 5, 11]], np.int32),
    }
    bundle = kvq.Bundle(kvq.compile(folder / "dialect.mlir", "cpu", cache=workspace))
    results = {}
    for entry in (entry["name"] for entry in bundle.manifest["entries"]):
        written = bundle[entry].run({name: aligned_copy(each) for name, each in inputs.items()})
        results |= {f"{entry}.{name}": array for name, array in written.items()}
    save_file(folder / "dialect.safetensors", inputs | results)


def write_calibration(folder):
    rng = np.random.default_rng(0)
    key, value = (
        SideStatistics(
            *rng.uniform(0.1, 2, (3, 2, 16)), np.stack([np.eye(16)] * 2), {2: np.eye(2, 4)}
        )
        for _ in "kv"
    )
    layer = LayerStatistics(key, value, Rope("halves", tuple(0.3 ** np.arange(8))), np.ones((2, 4)))
    path = folder / "calibration.safetensors"
    Calibration({"model_type": "llama"}, {0: layer}).save(path)
    save_file(folder / "parameters.safetensors", parameters_from(path))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only-dialect", action="store_true", help="write no caches or bundles")
    options = parser.parse_args()
    folder = options.folder
    if (names := [path.name for path in folder.iterdir()]) != ["dialect.mlir"]:
        parser.error(f"samples never change; expected only dialect.mlir in {folder}, got {names}")
    with tempfile.TemporaryDirectory() as workspace:
        write_dialect(folder, Path(workspace))
        write_calibration(folder)
        if not options.only_dialect:
            write_caches(folder, Path(workspace))
