"""Every release's samples open and run. e2e/test_stored_bundles.py runs their bundles."""

import re
import subprocess

import numpy as np
import pytest

import kvq
from Compatibility.samples import SAMPLES, check_cache, find, parameters_from, sample_name
from kvq.paths import KVQ_OPT, ROOT
from kvq_testing import aligned_copy, load_file

LAYER = """
!cache = !kvq.cache<{format}, block_size = 16, kv_heads = 2, head_dim = 32>
!rows = tensor<?x2x32xbf16>
func.func @store(%k: !rows, %v: !rows, %cache: !cache, %slots: tensor<?xi64>) -> !cache {{
  %new = kvq.store %k, %v into %cache[%slots] {rotate_key} {rotate_value}
      : (!rows, !rows, !cache, tensor<?xi64>) -> !cache
  return %new : !cache
}}
func.func @attention(%q: !rows, %cache: !cache, %table: tensor<?x?xi32>, %lens: tensor<?xi32>)
    -> !rows {{
  %output = kvq.paged_attention %q, %cache[%table, %lens] {rotate_query} {unrotate_output}
      : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !rows
  return %output : !rows
}}
"""
ROTATED = {
    "rotate_key": "key_rotation",
    "rotate_query": "key_rotation",
    "rotate_value": "value_rotation",
    "unrotate_output": "value_rotation",
}


@pytest.mark.parametrize("path", find("caches/*"), ids=sample_name)
def test_cache_keeps_its_label_its_meaning_and_its_bytes(path, tmp_path):
    label = load_file(path)[1]
    text = label["cache.format"]
    flags = {flag: flag * (rotation in text) for flag, rotation in ROTATED.items()}
    bundle = kvq.Bundle(kvq.compile(LAYER.format(format=text, **flags), "cpu", cache=tmp_path))
    cache = bundle["store"].manifest["tensors"][2]["cache"]
    assert (cache["format"], cache["layout_version"]) == (text, int(label["cache.layout_version"]))
    assert cache["preset"] == label.get("preset", "")
    check_cache(bundle, path)


@pytest.mark.parametrize("path", find("dialect*.mlirbc"), ids=sample_name)
def test_bytecode_is_the_program_of_its_text(path):
    assert kvq.run_pipeline(path, "") == kvq.run_pipeline(path.with_name("dialect.mlir"), "")


@pytest.mark.parametrize("path", find("dialect.mlirbc"), ids=sample_name)
def test_program_gives_its_stored_results(path, tmp_path):
    tensors = load_file(path.with_suffix(".safetensors"))[0]
    bundle = kvq.Bundle(kvq.compile(path, "cpu", cache=tmp_path))
    results = {}
    for entry in (entry["name"] for entry in bundle.manifest["entries"]):
        inputs = {name: aligned_copy(each) for name, each in tensors.items()}
        written = bundle[entry].run(inputs, checked=True)
        results |= {f"{entry}.{name}": array for name, array in written.items()}
    assert results.keys() == {name for name in tensors if "." in name}
    for name, array in results.items():
        np.testing.assert_allclose(array, tensors[name], 1e-5, 1e-5, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("path", find("calibration.safetensors"), ids=sample_name)
def test_calibration_gives_its_stored_parameters(path):
    """A cache can be read only with the parameters that it was written with."""
    expected = load_file(path.with_name("parameters.safetensors"))[0]
    actual = parameters_from(path)
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        np.testing.assert_allclose(array, expected[name], 1e-6, err_msg=name)


def declared(file, pattern):
    names = re.findall(pattern, (ROOT / "include/kvq/Dialect/KVQ/IR" / file).read_text())
    assert names, pattern
    return set(names)


def test_samples_hold_all_that_the_dialect_declares():
    command = [KVQ_OPT, "--mlir-print-op-generic"]
    text = "".join(subprocess.check_output([*command, p], text=True) for p in find("dialect.mlir"))
    formats = "".join(load_file(path)[1]["cache.format"] for path in find("caches/*"))
    stored = declared("KVQAttrs.td", r'KVQ_(?:Encoding|Rotation)<"\w+", "(\w+)"')
    stored |= declared("KVQAttrs.td", r'I32EnumCase<"\w+", \d+, "(\w+)"')
    # These take operands or larger heads, so their caches are among a program's stored results.
    of_programs = re.findall(r"(?:_scale = |rope = |#kvq\.(?=octave|nvfp4|scaled_fp8))(\w+)", text)
    assert stored - {*re.findall(r"\w+", formats), *of_programs, "none"} == set()

    names = declared("KVQOps.td", r'KVQ_Op<"(\w+)"')
    names |= declared("KVQTypes.td", r'KVQ_Type<"\w+", "(\w+)"')
    names |= declared("KVQAttrs.td", r'KVQ_(?:Attr|Encoding|Rotation)<"\w+", "(\w+)"')
    assert names - set(re.findall(r"kvq\.(\w+)", text)) == set()
    parameters = declared("KVQOps.td", r"Attr(?:Interface)?>?:\$(\w+)")
    parameters |= declared("KVQAttrs.td", r":\$([a-z_]+)\b") - {"element", "fields"}
    # A builder's arguments are not stored.
    parameters -= declared("KVQAttrs.td", r"CArg<[^>]*>:\$(\w+)")
    format_code = (ROOT / "lib/Dialect/KVQ/IR/Format.cpp").read_text()
    parameters |= set(re.findall(r'\{"([a-z_]+)", &', format_code))
    assert parameters - set(re.findall(r"\w+", text)) == set()


def test_samples_are_small_and_name_no_folder():
    for release in SAMPLES.iterdir():
        files = [path.read_bytes() for path in release.rglob("*") if path.is_file()]
        assert sum(map(len, files)) < 512 << 10
        assert not [found for data in files for found in re.findall(rb"/[a-z]{3,}/\w{2,}", data)]
