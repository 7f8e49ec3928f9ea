"""The standard configurations, and the checks that judge what kernels do."""

import re
import subprocess

import numpy as np

from batch_checks import assert_stored, assert_within, expected_attention, fill_cache
from kvq import KvqError, aligned_full, reference
from kvq._compiling.call import Call, TensorType
from kvq.config import Config
from kvq.formats import LAYOUTS, QJL, Codebook, Hadamard, Orthogonal, Uniform
from kvq.workload import random_batch
from kvq_testing import aligned_copy, llvm_tool

FOUR_BIT_FORMATS = [
    (preset, layout) for preset in ("turboquant_4bit_nc", "ultraquant_4bit") for layout in LAYOUTS
]
# For the tests that vary only the data: every kind of encoding and of rotation. The heads are
# those of vLLM's files, whose bundles they share.
STANDARD_CONFIGS = [
    *(Config(preset, layout, 128, 12, 2, 16) for preset, layout in FOUR_BIT_FORMATS),
    Config("turboquant_3bit_nc", "aos", 128, 12, 2, 16),
    Config("turboquant_k8v4", "soa", 128, 12, 2, 16),
    Config("fp8", "aos", 64, 12, 2, 16, key=Uniform(2), key_rotation=Hadamard(1)),
    Config("bf16", "soa", 96, 12, 2, 16),
    Config(
        *(None, "aos", 80, 12, 2, 16),
        key=QJL(4),
        value=Codebook(3),
        key_rotation=Hadamard(),
        value_rotation=Orthogonal(1),
    ),
    Config("turboquant_4bit_nc", "aos", 576, 24, 2, 16, value_dim=512, latent=True),
]
# On sm_90 a team shares out their tokens and channels. They join the others under --chip.
TEAM_CONFIGS = [
    Config("turboquant_4bit_nc", "aos", 128, 48, 2, 16),
    Config("ultraquant_4bit", "soa", 256, 24, 2, 16),
]
INT32_MAX = 2**31 - 1


def filled_batch(config, lengths, seed=0, query_lengths=None):
    return fill_cache(config, random_batch(config, lengths, seed, query_lengths))


def decoded(config, cache, slots):
    """The keys and values as attention sees them."""
    keys, values = reference.load(config.format, config.head_dim, cache, slots, config.value_dim)
    return reference.whole_keys(config.format, keys, values), values


def check_store(target, config, batch):
    before = aligned_copy(batch["cache"])
    assert_stored(config, batch, before, target.store(config, batch))


def check_attention(target, config, batch, largest_logit=0):
    output = target.attend(config, batch)
    assert output.dtype == batch["query"].dtype
    bound = reference.attention_bound(largest_logit)
    assert_within(output, expected_attention(config, batch), bound)
    return output


def check_load(target, config, batch):
    parameters = reference.parameters_of(config, batch)
    inputs = {"cache": batch["cache"], "slot_mapping": batch["slot_mapping"], **parameters}
    elements = {"uint8": "i8", "int64": "i64", "int32": "i32", "float16": "f16", "float32": "f32"}
    arguments = {
        name: TensorType(
            array.shape if array.dtype == np.float32 else (None, *array.shape[1:]),
            elements[array.dtype.name],
        )
        for name, array in inputs.items()
    }
    results = [TensorType((None, *batch[side].shape[1:]), "f32") for side in ("key", "value")]
    call = Call.of("load", arguments | {"format": str(config.format)}, results)
    loaded = target.load(call)["load"].run(inputs)
    sizes = config.format, config.head_dim, batch["cache"], batch["slot_mapping"], config.value_dim
    for side, expected in zip(("key", "value"), reference.load(*sizes, **parameters), strict=True):
        assert_within(loaded[side], expected, 1e-5)


def assert_same_bits(actual, expected):
    actual, expected = (np.ascontiguousarray(array).view(np.uint8) for array in (actual, expected))
    np.testing.assert_array_equal(actual, expected)


def holds_rows_twice(config):
    """A sketch or a dense rotation does, in f32, and may spill around the kernel's loop."""
    parts = config.format
    rotations = (parts.key_rotation, parts.value_rotation)
    return isinstance(parts.key, QJL) or any(isinstance(r, Orthogonal) for r in rotations)


def assert_no_spills_and_matrix_cores(target, config):
    (code_object,) = target.compile(config).glob("*.hsaco")
    notes = subprocess.check_output([llvm_tool("llvm-readelf"), "--notes", code_object], text=True)
    fields = ["vgpr_spill_count", "private_segment_fixed_size"]
    # Scalar registers spill only into lanes of vector ones.
    for field in fields + ["sgpr_spill_count"] * (not holds_rows_twice(config)):
        assert set(re.findall(rf"\.{field}:\s+(\d+)", notes)) == {"0"}, field
    assembly = subprocess.check_output([llvm_tool("llvm-objdump"), "-d", code_object], text=True)
    assert "v_mfma" in assembly


def check_launches_of_one_shape(target, config, batch, steps, program=None):
    """As under a captured graph: the same shapes and scratch, for steps of (lengths, queries)."""
    entry = target.load(program or config)["attention"]
    batch["output"] = aligned_copy(batch["query"][..., : config.value_dim])
    place = entry.bundle.upload if target.on_gpu else lambda array: array
    resident = {name: place(array) for name, array in batch.items()}
    scratch = place(aligned_full([entry.scratch_bytes(batch)], np.uint8, 0xFF))
    for lengths, queries in steps:
        batch["seq_lens"][:] = lengths
        resident["seq_lens"] = place(batch["seq_lens"])
        if config.takes_query_starts:
            batch["query_start_loc"][1:] = np.cumsum(queries)
            resident["query_start_loc"] = place(batch["query_start_loc"])
        entry.launch(resident, scratch, stream=0)
        output = entry.bundle.download(resident["output"]) if target.on_gpu else batch["output"]
        owned = slice(sum(queries))
        expected = expected_attention(config, batch)
        assert_within(output[owned], expected[owned], reference.attention_bound())


def run_unchecked(entry, tensors):
    """Runs as on indices that lie on a GPU, and gives what the kernels reported, if anything."""
    # A report is an error, which would take with it the outputs that `run` allocates.
    tensors |= entry._missing_outputs({n: t for n, t in tensors.items() if n in entry._tensors})
    try:
        tensors |= entry.run(tensors, checked=False)
    except KvqError as error:
        if "a kernel did not" not in str(error):
            raise
        return str(error)
    return None
