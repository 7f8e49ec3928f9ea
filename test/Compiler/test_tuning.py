"""kvq-compile --tune, on the emulator and on a HIP library that forwards to it."""

import json
import os
import pty
import subprocess
from dataclasses import replace

import pytest

import kvq
from kvq import reference
from kvq.paths import KVQ_COMPILE, ROOT
from kvq.workload import random_batch
from kvq_testing import assert_refused, assert_succeeded, read_tree
from stand_in_hip import StandInHip

LAYER = kvq.Config("turboquant_4bit_nc", "aos", head_dim=64, q_heads=32, kv_heads=1, block_size=16)
STORED = ROOT / "test" / "Compatibility" / "Inputs" / "0.2-tuned" / "schedules.json"
TINY_BATCH = "--tune-batch=1", "--tune-context=40"


@pytest.fixture(autouse=True)
def file(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KVQ_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KVQ_SCHEDULES")
    return tmp_path / "cache" / "schedules.json"


def run(*flags, layer=LAYER, chip="gfx950"):
    command = [KVQ_COMPILE, *(layer.flags() if layer else ()), f"--chip={chip}", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def winners(file):
    return json.loads(file.read_text())["winners"]


def set_winner(file, **fields):
    contents = json.loads(STORED.read_text())
    file.parent.mkdir(exist_ok=True)
    for winner in contents["winners"].values():
        winner |= fields
    file.write_text(json.dumps(contents))


def count(folder, layer):
    """The clocks of a batch that tuning did not see, whose result is checked."""
    bundle, batch = kvq.Bundle(folder, emulate=True), random_batch(layer, [3000, 1500])
    bundle["store"].run(batch)
    bundle.take_emulator_stats()
    output = bundle["attention"].run(batch)["output"]
    inputs = (batch[name] for name in ("query", "cache", "block_table", "seq_lens"))
    expected = reference.attention(layer.format, *inputs)
    assert reference.relative_error(output, expected) <= reference.attention_bound()
    stats = bundle.take_emulator_stats()
    return max(stats["issue_slots"], stats["lds_clocks"])


def test_the_winner_is_right_and_cheaper_and_later_compiles_have_it(file, tmp_path):
    one_unit = "--pipeline-options=workgroups=1"
    assert_succeeded(run(one_unit, "-o=before"))
    tuned = run(one_unit, "--tune", "-o=tuned")
    assert_succeeded(tuned)
    assert "modelled clocks on the emulator" in tuned.stderr
    assert "\r" not in tuned.stderr
    (winner,) = winners(file).values()
    assert winner["cost"] < winner["default_cost"]
    assert count("tuned", LAYER) < count("before", LAYER)

    assert "is tuned to" in run(one_unit, "--explain", "-o=later").stderr
    assert read_tree(tmp_path / "later") == read_tree(tmp_path / "tuned")
    assert_succeeded(run(one_unit, "--schedules=none", "-o=plain"))
    assert read_tree(tmp_path / "plain") == read_tree(tmp_path / "before")


def test_a_winner_serves_only_its_kernel_and_yields_to_options(file):
    set_winner(file, waves=3)
    assert "waves = 3" in run("--emit=lowering", layer=replace(LAYER, scale=0.5)).stdout
    for other in (
        run("--emit=lowering", layer=replace(LAYER, q_heads=4)),
        run("--emit=lowering", chip="gfx942"),
        run("--emit=lowering", "--pipeline-options=pair-lut=false"),
        run("--emit=lowering", "--splits=2"),
    ):
        assert_succeeded(other)
        assert "waves = 3" not in other.stdout


def test_python_does_not_keep_a_bundle_from_before_tuning(file, tmp_path):
    def remarks():
        folders = kvq.compile(LAYER, "gfx950"), kvq.compiler.cached_bundle(LAYER, "gfx950", "kept")
        return ["tuned to" in (each / "manifest.json").read_text() for each in folders]

    assert remarks() == [False, False]
    set_winner(file, waves=4)
    assert remarks() == [True, True]


def test_the_environment_names_a_file_for_python_too(monkeypatch):
    def is_tuned():
        return "tuned to" in (kvq.compile(LAYER, "gfx950") / "manifest.json").read_text()

    assert not is_tuned()
    monkeypatch.setenv("KVQ_SCHEDULES", str(STORED))
    assert is_tuned()
    monkeypatch.setenv("KVQ_SCHEDULES", "typo.json")
    with pytest.raises(kvq.CompileError, match=r"KVQ_SCHEDULES .* 'typo.json' does not exist"):
        is_tuned()


@pytest.mark.parametrize(
    ("layer", "kernels"),
    [
        (
            replace(LAYER, q_heads=2, max_query_len=32, raw_chunk=True),
            ["chunk", "decode", "prefill"],
        ),
        (replace(LAYER, preset="kvq_4bit", layout="soa", window=100, soft_cap=30.0), ["decode"]),
        (replace(LAYER, sparse=True), ["decode"]),
    ],
    ids=["prefill", "calibrated", "sparse"],
)
def test_each_kernel_gets_a_winner(layer, kernels, file):
    assert_succeeded(run("--tune", "--emit=lowering", layer=layer))
    assert sorted(name.partition(",")[0] for name in winners(file)) == kernels


def test_a_program_adds_to_the_winners_of_a_file_of_ones_own(tmp_path):
    own = tmp_path / "own.json"
    assert_succeeded(run("--tune", "--emit=lowering", f"--schedules={own}"))
    own.write_text(own.read_text().replace("{", '{"note": "für uns",', 1), encoding="utf-8-sig")
    program = ROOT / "examples" / "minimax_m2_5.mlir"
    assert_succeeded(run(program, "--tune", "--emit=lowering", f"--schedules={own}", layer=None))
    assert len(winners(own)) == 2
    assert "für uns" in own.read_text()
    assert not (tmp_path / "cache").exists()


def test_a_gpu_is_timed_and_counts_do_not_replace_its_winner(file, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        hip = StandInHip(patch, tmp_path, "gfx950")
        flags = *TINY_BATCH, "--pipeline-options=workgroups=1"
        timed = run("--tune", "--emit=lowering", *flags)
    assert_succeeded(timed)
    assert "(1 x 40 tokens, 1 new: " in timed.stderr
    assert any(call.startswith("hipEventElapsedTime") for call in hip.take_calls())
    saved = file.read_text()
    assert "keeps" in run("--tune", "--emit=lowering").stderr
    assert file.read_text() == saved


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [KVQ_COMPILE, *LAYER.flags(), "--chip=gfx950", "--tune", "-o=bundle"]
    subprocess.run(command, stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "[........................]   0% decode, 32 / 1 heads of 64" in shown
    assert "[#####" in shown


@pytest.mark.parametrize(
    ("flags", "chip", "message"),
    [
        (["--tune"], "cpu", "expected --chip to be a GPU, but got cpu"),
        (["--tune", "--splits=2"], "gfx950", "expected no --splits"),
        (["--tune", "--tune-batch=0"], "gfx950", "expected --tune-batch to be from 1 to"),
        (["--tune-context=4k"], "gfx950", "expected --tune with --tune-context"),
        (["--tune", "--schedules=none"], "gfx950", "expected --schedules with a file"),
        (["--schedules=typo.json"], "gfx950", "'typo.json' does not exist"),
        (["--tune", "--alibi"], "gfx950", "score region or a fused query is not tuned"),
    ],
)
def test_what_cannot_be_tuned_is_refused(flags, chip, message, file):
    assert_refused(run(*flags, "-o=bundle", chip=chip), message)
    assert not file.exists()


def test_nvidia_needs_its_gpu(monkeypatch):
    monkeypatch.setenv("KVQ_CUDA_LIBRARY", "absent.so")
    assert_refused(run("--tune", "-o=bundle", chip="sm_90"), "expected a GPU to tune sm_90 on")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("my notes", "[1:1"),
        ('{"version": 2}', "expected version 1, but got 2"),
        ('{"version": 1, "winners": {"a": {"step-tokens": -1}}}', "winners.a.step-tokens"),
    ],
)
def test_another_file_is_refused_and_kept(text, message, tmp_path):
    (tmp_path / "own.json").write_text(text)
    assert_refused(run("--tune", "--schedules=own.json", "-o=bundle"), "'own.json'", message)
    assert (tmp_path / "own.json").read_text() == text
