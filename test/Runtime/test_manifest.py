"""Bundles that the runtime refuses to load."""

import functools
import json
import operator
import re

import pytest

from kvq import Bundle, KvqError, Status

ENTRY = ("entries", 0)
LAUNCH = (*ENTRY, "launches", 0)
STARTS = {"name": "starts", "dtype": "i32", "shape": ["n"], "access": "read", "alignment": 4}
FAULTS = [
    (("version",), 2, "has version 2, but this runtime reads up to version 1"),
    (("chip",), "tpu", "expected the chip cpu, gfx* or sm_*, got 'tpu'"),
    (("code_object",), "../kernels.so", "expected the name of a file beside the manifest"),
    (("code_object",), "absent.so", "absent.so"),
    (ENTRY, {}, "manifest.entries[0]: the field 'name' is missing"),
    ((*ENTRY, "tensors", 0, "dtype"), "f64", 'tensors[0].dtype: expected a known dtype, got "f64"'),
    ((*ENTRY, "tensors", 0, "alignment"), 12, "expected a power of two, got 12"),
    ((*ENTRY, "tensors", 0, "shape"), ["rows"] * 9, "at most 8 dimensions in a tensor, got 9"),
    ((*ENTRY, "tensors", 1, "name"), "input", "expected a name that no other tensor has"),
    ((*ENTRY, "tensors", 0, "query_starts"), {}, 'tensors[0].dtype: expected "i32"'),
    (
        (*ENTRY, "tensors", 0),
        STARTS | {"query_starts": {"sequences": "absent", "max_query_len": 2}},
        "query_starts.sequences: expected some tensor's extent",
    ),
    ((*ENTRY, "tensors", 2, "indices", "slot_mappings"), ["input"], "a tensor of i64 and rank 1"),
    ((*ENTRY, "scratch_bytes", "divisor"), 0, "divisor: expected at least 1, got 0"),
    ((*ENTRY, "scratch_bytes", "factors"), {"heads": 1}, "factors.heads: expected a factor of"),
    ((*LAUNCH, "workgroup"), [8], "expected an array of 3, got an array of 1"),
    ((*LAUNCH, "kernel"), "absent", "has no function 'absent'"),
    ((*LAUNCH, "arguments", 0, "tensor"), "absent", "expected one of the entry's tensors"),
    ((*LAUNCH, "arguments", 2, "dimension"), 2, "dimension: expected less than 2, got 2"),
    ((*LAUNCH, "arguments", 3, "kind"), "pointer", "since pointers come first"),
]


def assert_load_fails(folder, message):
    with pytest.raises(KvqError, match=re.escape(message)) as refusal:
        Bundle(folder)
    assert refusal.value.status == Status.BUNDLE


@pytest.mark.parametrize(("where", "value", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_faulty_field_is_named(cpu_bundle, where, value, message):
    path = cpu_bundle / "manifest.json"
    manifest = json.loads(path.read_text())
    functools.reduce(operator.getitem, where[:-1], manifest)[where[-1]] = value
    path.write_text(json.dumps(manifest))
    assert_load_fails(cpu_bundle, message)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 1,', "manifest.json: not JSON"), ('{"version": 7}', "has version 7")],
)
def test_unreadable_manifest(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    assert_load_fails(tmp_path, message)


def test_folder_without_a_manifest(tmp_path):
    assert_load_fails(tmp_path, "manifest.json: No such file")
