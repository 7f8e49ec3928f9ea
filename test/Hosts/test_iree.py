"""IREE compiles kvq's dispatches, and runs them on its CPU driver and on HIP over the emulator."""

import functools
import json
import sys
from dataclasses import replace

import numpy as np
import pytest

import kvq.iree
from batch_checks import assert_stored, assert_within, expected_attention, fill_cache
from e2e import real_programs
from Hosts.host_testing import PREFILL, VARIANT, batch_for, load_example, load_in_iree
from kvq import Bundle, reference
from kvq.workload import random_batch

example = load_example("iree_decode")
STEP_INPUTS = ("cache", "key", "value", "slot_mapping", "query", "block_table", "seq_lens")


@functools.cache
def example_module(chip):
    return kvq.iree.compile(example.PROGRAM, chip)


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["iree_decode.py", *map(str, arguments)])
    return example.main()


def test_the_example(monkeypatch, capsys, tmp_path):
    assert run_example(monkeypatch, "--output", tmp_path) == 0
    assert capsys.readouterr().out.count("tokens stored") == example.STEPS
    for chip in ("gfx942", "gfx950"):
        assert run_example(monkeypatch, "--run", chip, "--module", tmp_path / f"{chip}.vmfb") == 0
    assert b".target sm_90" in (tmp_path / "sm_90.vmfb").read_bytes()


def test_the_example_notices_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(
        example, "PROGRAM", example.PROGRAM.replace("rotate_query", "{kvq.rotated_query}")
    )
    assert run_example(monkeypatch, "--run", "gfx942") == 1
    assert "gfx942, step 3: attention's error is" in capsys.readouterr().out


def test_iree_passes_what_the_manifest_asks_for(monkeypatch, tmp_path):
    named = example.PROGRAM.replace("%cache: !cache", '%cache: !cache {kvq.name = "cache"}')
    entry = Bundle(kvq.compile(named, "gfx950"), emulate=True)["step"].manifest
    alignments = {tensor["name"]: tensor["alignment"] for tensor in entry["tensors"]}
    batch = random_batch(example.CONFIG, [40, 7])
    batch["output"] = batch["query"]
    step = load_in_iree(example_module("gfx950"), "gfx950", "step")
    monkeypatch.setenv("KVQ_STAND_IN_LOG", str(tmp_path / "log"))
    step(*(batch[name] for name in STEP_INPUTS))

    calls = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    first = next(index for index, call in enumerate(calls) if "kernel" in call)
    addresses = {}
    # Any copy from the first launch on would make the lengths differ.
    for launch, call in zip(entry["launches"], calls[first:], strict=True):
        for argument, value in zip(launch["arguments"], call["arguments"], strict=True):
            name = argument.get("tensor", "scratch")
            if argument["kind"] == "extent":
                assert value == batch[name].shape[argument["dimension"]]
            elif argument["kind"] == "byte_stride":
                assert value == batch[name].strides[argument["dimension"]]
            else:
                assert value % alignments.get(name, entry["scratch_alignment"]) == 0
                assert value == addresses.setdefault(name, value)


def test_an_empty_launch_is_skipped():
    batch = fill_cache(example.CONFIG, random_batch(example.CONFIG, [40, 7]))
    batch |= {name: batch[name][:0] for name in ("key", "value", "slot_mapping")}
    step = load_in_iree(example_module("gfx950"), "gfx950", "step")
    _, output = step(*(batch[name] for name in STEP_INPUTS))
    assert_within(output.to_host(), expected_attention(example.CONFIG, batch))


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("value", 3, "kvq.store: expected dimension 0 of 'value' to be the tokens"),
        ("seq_lens", 1, "kvq.paged_attention: expected dimension 0 of 'seq_lens' to be the batch"),
        ("cache", 0, "expected 'cache' to have at least one block"),
    ],
)
def test_extents_are_checked_at_run_time(name, keep, message):
    batch = random_batch(example.CONFIG, [40, 7])
    batch[name] = batch[name][:keep]
    step = load_in_iree(example_module("gfx950"), "gfx950", "step")
    with pytest.raises(RuntimeError, match=message):
        step(*(batch[name] for name in STEP_INPUTS))


def test_a_table_that_spans_too_much_is_refused():
    config = kvq.Config("fp8", "aos", 16, 1, 1, 2**16)
    module = kvq.iree.compile(kvq.emit(config, "cpu", "graph"), "cpu")
    attend = load_in_iree(module, "cpu", "attention")
    batch = random_batch(config, [1])
    for sequences, width, most in [(1, 2**14 + 1, 2**30), (64, 2**14, 2**36 - 1)]:
        table, lengths = np.zeros((sequences, width), np.int32), np.zeros(sequences, np.int32)
        with pytest.raises(RuntimeError, match=f"to span at most {most} tokens"):
            attend(batch["query"].repeat(sequences, 0), batch["cache"], table, lengths)


@pytest.mark.parametrize("chip", ["cpu", "gfx942"])
@pytest.mark.parametrize(
    "config",
    [replace(VARIANT, preset="ultraquant_4bit", layout="aos", dtype="f16"), PREFILL],
    ids=str,
)
def test_a_layer_from_flags(chip, config):
    graph = kvq.emit(config, chip, "graph")
    module = kvq.iree.compile(graph, chip)
    batch = batch_for(config)
    entries = Bundle(kvq.compile(graph, "cpu")).manifest["entries"]
    inputs = {
        entry["name"]: [spec["name"] for spec in entry["tensors"] if spec["access"] != "write"]
        for entry in entries
    }

    store = load_in_iree(module, chip, "store")
    cache = store(*(batch[name] for name in inputs["store"])).to_host().view(np.uint8)
    assert_stored(config, batch, batch["cache"], cache)
    batch["cache"] = cache
    attend = load_in_iree(module, chip, "attention")
    output = attend(*(batch[name] for name in inputs["attention"]))
    assert_within(output.to_host(), expected_attention(config, batch))

    batch["query_start_loc"] = batch["query_start_loc"][1:]
    with pytest.raises(RuntimeError, match=r"'query_start_loc' to have batch \+ 1 elements"):
        attend(*(batch[name] for name in inputs["attention"]))


@pytest.mark.parametrize(
    "name", ["FUSED_QKV", "CONSTANT_SINKS", "STACK_IN_A_LOOP", "TWO_PARTS_MERGED"]
)
def test_real_programs_give_what_their_bundles_do(name):
    text, batch = getattr(real_programs, name), random_batch(real_programs.CONFIG, [1, 1, 1])
    reference.store_of(real_programs.CONFIG, batch)
    rows = [batch[each] for each in ("query", "key", "value")]
    batch |= {"block_table_2": batch["block_table"], "seq_lens_2": batch["seq_lens"]}
    batch["qkv"] = np.concatenate(rows, 1).reshape(3, -1)
    batch["stack"] = np.zeros((real_programs.LAYERS, *batch["cache"].shape), np.uint8)
    entry = kvq.Bundle(kvq.compile(text, "gfx942"), emulate=True)["step"]
    inputs = [each["name"] for each in entry.manifest["tensors"] if each["access"] != "write"]
    step = load_in_iree(kvq.iree.compile(text, "gfx942"), "gfx942", "step")
    results = step(*(batch[each] for each in inputs))
    output = results[-1] if isinstance(results, tuple | list) else results
    assert output.to_host().tobytes() == entry.run(batch)["output"].tobytes()


@pytest.mark.parametrize("chip", ["cpu", "gfx942"])
def test_codes_leave_one_cache_and_enter_another(chip):
    batch = random_batch(real_programs.CONFIG, [5, 1, 18])
    cache, slots = np.zeros_like(batch["cache"]), batch["slot_mapping"]
    filled = fill_cache(real_programs.CONFIG, batch)["cache"]
    module = kvq.iree.compile(real_programs.READ_AND_WRITE, chip)
    codes = load_in_iree(module, chip, "read")(filled, slots)
    copy = load_in_iree(module, chip, "write")(*(each.to_host() for each in codes), cache, slots)
    assert filled.any()
    assert copy.to_host().tobytes() == filled.tobytes()
