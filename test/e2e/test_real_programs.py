"""Slices, constants, loops, stacked caches, RoPE and norms around the kvq ops of an entry."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import kvq
from batch_checks import assert_stored, assert_within, expected_attention, fill_cache
from e2e import real_programs as programs
from e2e.real_programs import CONFIG
from kvq import reference
from kvq.config import Config
from kvq.workload import random_batch
from kvq_testing import aligned_copy

LENGTHS = [37, 1, 20]


def entry_of(target, text, name="step"):
    return target.load(target.program(text))[name]


def purposes(entry):
    return [launch["kernel"].rsplit("_", 1)[1] for launch in entry.manifest["launches"]]


def test_slices_of_a_fused_projection(target):
    batch = random_batch(CONFIG, [1, 1, 1])
    interleaved = np.stack([batch["key"], batch["value"]], 2).reshape(3, 4, 64)
    qkv = aligned_copy(np.concatenate([batch["query"], interleaved], 1).reshape(3, -1))
    before = aligned_copy(batch["cache"])
    entry = entry_of(target, programs.FUSED_QKV)
    results = entry.run(batch | {"qkv": qkv})
    assert_stored(CONFIG, batch, before, results["cache"])
    assert_within(results["output"], expected_attention(CONFIG, batch))
    assert target.chip == "cpu" or purposes(entry) == ["write", "decode", "merge"]


def test_a_constant_operand(target):
    batch = fill_cache(CONFIG, random_batch(CONFIG, LENGTHS))
    output = entry_of(target, programs.CONSTANT_SINKS).run(batch)["output"]
    config = replace(CONFIG, sinks=True)
    assert_within(output, expected_attention(config, batch | {"sinks": programs.SINKS}))


@pytest.mark.usefixtures("compiler")
def test_a_loop_over_a_stack_of_caches(target):
    batch = random_batch(CONFIG, LENGTHS)
    stack = aligned_copy(np.stack([batch["cache"]] * programs.LAYERS))
    entry = entry_of(target, programs.STACK_IN_A_LOOP)
    output = entry.run(batch | {"stack": stack})["output"]

    # The same kernels, a layer at a time.
    for layer in stack:
        assert layer.tobytes() == target.store(CONFIG, batch).tobytes()
        batch |= {"query": target.attend(CONFIG, batch)}
        batch |= {"key": batch["value"], "value": batch["key"]}
    assert output.tobytes() == batch["query"].tobytes()
    derived = entry.manifest["derived_tensors"]
    assert sum("scratch_offset" in each for each in derived) == (0 if target.chip == "cpu" else 2)


def test_a_stack_of_another_format_is_refused(target):
    batch = random_batch(CONFIG, LENGTHS)
    stack = aligned_copy(np.stack([batch["cache"]] * programs.LAYERS))
    kvq.label_cache(stack, str(replace(CONFIG, layout="aos").format))
    with pytest.raises(kvq.KvqError, match="'stack': expected the format"):
        entry_of(target, programs.STACK_IN_A_LOOP).run(batch | {"stack": stack})
    assert not stack.any()


def test_two_attentions_and_their_merge(target):
    batch = fill_cache(CONFIG, random_batch(CONFIG, [37, 16, 20]))
    parts = {
        "seq_lens": np.full(3, 16, np.int32),
        "block_table_2": aligned_copy(batch["block_table"][:, 1:]),
        "seq_lens_2": batch["seq_lens"] - 16,
    }
    output = entry_of(target, programs.TWO_PARTS_MERGED).run(batch | parts)["output"]
    # Each part is rounded to bf16 first.
    assert_within(output, expected_attention(CONFIG, batch), 2 * reference.attention_bound())


TURNED = [
    CONFIG,
    Config("bf16", "aos", 96, 3, 1, 16),
    Config("ultraquant_4bit", "aos", 128, 8, 2, 16, dtype="f16", max_query_len=4),
    Config("turboquant_4bit_nc", "soa", 128, 4, 1, 16, max_query_len=512),
    Config("kvq_4bit", "soa", 64, 4, 2, 16),
]


@pytest.mark.configs(TURNED)
@pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")
@pytest.mark.usefixtures("compiler")
def test_a_norm_and_rope_are_fused(target, config):
    queries = np.minimum(LENGTHS, config.max_query_len or 1).tolist()
    batch = random_batch(config, LENGTHS, query_lengths=queries)
    seen = programs.add_tables(batch)
    bundle, plain = (
        target.load(each) for each in (target.program(programs.with_norm_and_rope(config)), config)
    )
    empty = {name: aligned_copy(batch[name]) for name in batch if name.endswith("cache")}
    expected = plain["store"].run(seen | empty)["cache"]
    # A key's last bit may round the other way, and take a code or a norm with it.
    assert (bundle["store"].run(batch)["cache"] != expected).mean() < 1e-3
    assert_within(bundle["attention"].run(batch)["output"], expected_attention(config, seen))
    if target.chip != "cpu":
        for entry in ("store", "attention"):
            assert purposes(bundle[entry]) == purposes(plain[entry])
    if target.chip.startswith("gfx") and config.max_query_len == 512:
        # A table's tile is 64 registers of a prefill.
        launches = bundle["attention"].manifest["launches"]
        assert max(each["resources"]["spills"] for each in launches) < 8


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.usefixtures("compiler")
def test_a_table_that_is_too_short_gives_nan(target, rows):
    if target.chip == "cpu":
        pytest.skip("linalg runs as it is written there")
    batch = fill_cache(CONFIG, random_batch(CONFIG, LENGTHS))
    seen = programs.add_tables(batch)
    batch["query_sin"] = batch["query_sin"][:rows].copy()
    output = entry_of(target, programs.with_norm_and_rope(CONFIG), "attention").run(batch)["output"]
    if rows:
        assert_within(output[:rows], expected_attention(CONFIG, seen)[:rows])
    assert np.isnan(output[rows:].astype(np.float32)).all()


MAP_ROWS = """
!rows = tensor<?x3x48xf16>
func.func @step(%x: !rows, %picks: tensor<?x48xi32> {kvq.name = "picks"}) -> tensor<?x3x48xf32> {
  %y = kvq.map_rows %x captures(%x, %picks) : (!rows, !rows, tensor<?x48xi32>)
      -> tensor<?x3x48xf32> {
  ^bb0(%own: f32, %t: i32, %h: i32, %d: i32, %all: !rows, %chosen: tensor<?x48xi32>):
    %pick = kvq.lookup %chosen[%t, %d] : tensor<?x48xi32>
    %other = kvq.lookup %all[%t, %h, %pick] : !rows
    %wide = arith.extf %other : f16 to f32
    %sum = kvq.row_sum %own
    %z = arith.subf %wide, %sum : f32
    kvq.yield %z
  }
  return %y : tensor<?x3x48xf32>
}"""


@pytest.mark.parametrize("options", ["", "vectors=none"])
def test_map_rows_alone(target, options):
    if options and target.chip != "cpu":
        pytest.skip("the reference runs on the cpu")
    rng = np.random.default_rng(0)
    x = aligned_copy(rng.standard_normal((5, 3, 48)).astype(np.float16))
    picks = aligned_copy(rng.integers(48, size=(5, 48), dtype=np.int32))
    expected = np.take_along_axis(x, picks[:, None], 2) - x.sum(2, np.float64, keepdims=True)
    picks[3, 7], expected[3, :, 7] = 48, np.nan
    entry = target.load(target.program(MAP_ROWS, options))["step"]
    output = entry.run({"input": x, "picks": picks})["output"]
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%heads[0, 8, 0] [%n,", "%heads[%c1, 8, 0] [%n,", "extract_slice' op has no GPU kernel"),
        (
            "%qkv[0, 0]",
            "%qkv[0, 2]",
            "slice of 'qkv' to start at a multiple of 16 bytes, but got 4",
        ),
    ],
)
def test_a_slice_that_no_kernel_can_take_is_refused(old, new, message):
    text = programs.FUSED_QKV.replace(old, new).replace(
        "%c0 =", "%c1 = arith.constant 1 : index %c0 ="
    )
    with pytest.raises(kvq.CompileError, match=message):
        kvq.compile(text, "sm_90")


@pytest.mark.usefixtures("compiler")
def test_a_manifest_with_a_view_beyond_its_base_is_refused(target_for, tmp_path):
    target = target_for("gfx942")
    folder = shutil.copytree(target.compile(target.program(programs.FUSED_QKV)), tmp_path / "copy")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["entries"][0]["derived_tensors"][0]["view"]["offsets"][1] += 256
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(kvq.KvqError, match="expected a view within its base"):
        kvq.Bundle(folder, emulate=True)


@pytest.mark.parametrize("gpu", ["gfx942", "sm_90"])
@pytest.mark.usefixtures("compiler")
def test_a_fused_query_takes_no_more_products(gpu):
    """It is rounded to bf16, so it needs no second term."""
    config = Config("bf16", "aos", 64, 4, 2, 16)
    fused, plain = (
        kvq.emit(each, gpu, "tile") for each in (programs.with_norm_and_rope(config), config)
    )
    assert fused.count("kvq_tile.matmul") == plain.count("kvq_tile.matmul") > 0
