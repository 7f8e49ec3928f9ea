"""Long queries, in ragged batches among decodes, from the cache alone or with a raw chunk."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

import kvq
from e2e.batch_edits import (
    free_unseen_blocks,
    padded,
    renumbered,
    scale,
    sparse_zeros,
    with_free_outer_blocks,
)
from e2e.harness import (
    INT32_MAX,
    assert_no_spills_and_matrix_cores,
    assert_same_bits,
    assert_within,
    check_attention,
    check_launches_of_one_shape,
    expected_attention,
    fill_cache,
    filled_batch,
)
from kvq import KvqError, reference
from kvq.config import Config
from kvq.formats import MXFP4, QJL, Codebook, Float, Hadamard, Orthogonal, Uniform
from kvq.workload import chunk_tokens, random_batch
from kvq_testing import aligned_copy

LONGEST = 150


def prefill(*layer, max_query_len=LONGEST, **options):
    return Config(*layer, max_query_len=max_query_len, **options)


# After the format: head size, query heads, KV heads, block size. The first four give each GPU a
# layer with a raw chunk and one without.
PREFILL_CONFIGS = [
    prefill("turboquant_4bit_nc", "soa", 128, 6, 1, 32, max_query_len=1 << 20),
    prefill("ultraquant_4bit", "aos", 64, 4, 2, 16, raw_chunk=True),
    prefill("turboquant_3bit_nc", "aos", 64, 3, 1, 16, raw_chunk=True, window=40, sinks=True),
    prefill("turboquant_k8v4", "soa", 64, 4, 2, 16, splits=3, window=40, sinks=True),
    prefill("ultraquant_4bit", "soa", 256, 2, 1, 64, soft_cap=4.0),
    prefill("bf16", "aos", 80, 1, 1, 256, "f16", 8, raw_chunk=True, soft_cap=2.0),
    prefill(
        *(None, "aos", 96, 7, 1, 48, "f16"),
        raw_chunk=True,
        key=QJL(3, "hadamard", 5),
        value=Codebook(2, "corrected"),
        key_rotation=Orthogonal(1),
        value_rotation=Hadamard(2),
    ),
    prefill(
        *(None, "soa", 192, 32, 1, 16),
        max_query_len=17,
        key=Uniform(3),
        value=MXFP4(),
        value_rotation=Orthogonal(3),
    ),
    # A raw chunk for speculative decoding, which no prefill kernel serves.
    prefill(
        *("fp8", "aos", 128, 8, 2, 32),
        max_query_len=4,
        raw_chunk=True,
        window=3,
        value=Float("f8E4M3FN", 0.25),
    ),
]
PLAIN, RAW = PREFILL_CONFIGS[:2]

each_prefill = pytest.mark.configs(PREFILL_CONFIGS)
each_basic = pytest.mark.configs(PREFILL_CONFIGS[:4])
each_unwindowed = pytest.mark.configs(PREFILL_CONFIGS[:2])


def withhold_chunk(config, batch):
    """Spoils the slots and the table entries that a raw chunk stands in for."""
    if not config.raw_chunk:
        return batch
    lengths, queries = batch["seq_lens"], np.diff(batch["query_start_loc"])
    codec = reference.CacheCodec(config.format, config.head_dim)
    slots = batch["slot_mapping"][chunk_tokens(lengths, queries)]
    codec.write(batch["cache"], slots, dict.fromkeys(codec.field_bytes, 0xFF))
    for row, prefix in zip(batch["block_table"], lengths - queries, strict=True):
        row[-(-prefix // config.block_size) :] = INT32_MAX
    return batch


def prefill_batch(config, shapes, edit=lambda batch: None):
    """Sequences of (cached tokens, query tokens). Every slot that is not to be read holds 0xFF."""
    queries = [min(count, config.max_query_len) for _, count in shapes]
    lengths = [prefix + count for (prefix, _), count in zip(shapes, queries, strict=True)]
    batch = random_batch(config, lengths, zlib.crc32(str(config).encode()), queries)
    edit(batch)
    if config.raw_chunk:
        for name in ("key", "value"):
            batch[f"chunk_{name}"][...] = batch[name][chunk_tokens(lengths, queries)]
    batch["cache"][...] = 0xFF
    return withhold_chunk(config, fill_cache(config, batch))


@each_prefill
def test_decodes_among_fresh_and_continued_prefills(target, config):
    """No sequence is longer than the longest query, which has been mistaken for no prefix."""
    shapes = [(70, 1), (0, LONGEST), (0, 0), (95, 45), (30, 0), (0, 1), (41, 16), (21, 3), (1, 17)]
    check_attention(target, config, prefill_batch(config, shapes))


@each_prefill
def test_a_long_prefix(target, config):
    check_attention(target, config, prefill_batch(config, [(9, 1), (777, 37)]))


@pytest.mark.parametrize("cdna", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("head_dim", "options"), [(512, {}), (64, {"spans": True, "window": 12})])
@pytest.mark.usefixtures("compiler")
def test_the_largest_tiles_spill_nothing(cdna, head_dim, options, tmp_path):
    config = Config("turboquant_4bit_nc", "soa", head_dim, 16, 2, 16, max_query_len=128, **options)
    entry = kvq.Bundle(kvq.compile(config, cdna, cache=tmp_path), emulate=True)["attention"]
    assert {launch["resources"]["spills"] for launch in entry.manifest["launches"]} == {0}


@each_prefill
def test_nothing_spills(target, config):
    if not target.chip.startswith("gfx"):
        pytest.skip("only an AMD code object reports spills")
    assert_no_spills_and_matrix_cores(target, config)


@each_basic
def test_queries_around_every_tile_size(target, config):
    counts = [size + step for size in (16, 32, 64, 128) for step in (-1, 0, 1)]
    shapes = list(zip([0, 1, 15, 16, 17, 63] * 2, counts, strict=True))
    check_attention(target, config, prefill_batch(config, shapes))


@each_unwindowed
def test_more_prefills_than_lanes(target, config):
    shapes = np.random.default_rng(0).integers((0, 14), (9, 20), (66, 2)).tolist()
    check_attention(target, config, prefill_batch(config, shapes))


@each_basic
def test_batches_of_one_kind(target, config):
    for shapes in ([(50, 1), (3, 2)], [(0, 40)]):
        check_attention(target, config, prefill_batch(config, shapes))
    for shapes in ([], [(20, 0)]):
        assert len(target.attend(config, prefill_batch(config, shapes))) == 0


def test_the_batches_would_show_an_ignored_chunk():
    batch = filled_batch(RAW, [140], 0, [45])
    cached = expected_attention(replace(RAW, raw_chunk=False), batch)
    error = reference.relative_error(cached, expected_attention(RAW, batch))
    assert error > 10 * reference.attention_bound()


@pytest.mark.configs([PLAIN])
def test_rows_before_the_first_token_give_zeros(target, config):
    output = check_attention(target, config, filled_batch(config, [30, 0], 0, [50, 20]))
    is_zero = ~output.astype(np.float32).any(axis=(1, 2))
    assert is_zero.tolist() == [True] * 20 + [False] * 30 + [True] * 20


@each_unwindowed
def test_a_token_far_above_the_rest_is_hidden_from_earlier_rows(target, config):
    def plant(batch):
        """Every query leans one way, and the key of row 40 scores about 150 along it."""
        batch["query"][..., 0] = 4
        batch["key"][..., 0] = 0
        batch["key"][30 + 40, :, 0] = 37.5 * np.sqrt(config.head_dim)

    batch = prefill_batch(config, [(30, 60)], plant)
    output = check_attention(target, config, batch, largest_logit=200)
    expected = expected_attention(config, batch)
    assert_within(output[:40], expected[:40], reference.attention_bound())


@each_basic
@pytest.mark.parametrize(
    "factors",
    [{"value": 1e-4}, {"value": 4e4}, {"key": 200, "query": 0.01}, {"key": 2e4, "query": 1e-4}],
    ids=["small-values", "huge-values", "large-keys", "huge-keys"],
)
def test_extreme_values(target, config, factors):
    def rescale(batch):
        for name, factor in factors.items():
            scale(batch[name], factor)

    check_attention(target, config, prefill_batch(config, [(50, 40)], rescale))


@pytest.mark.configs([PLAIN, replace(PLAIN, value=Uniform(8))], on_every_chip=True)
def test_uniform_rows_of_every_size(target, config):
    """From f16's subnormals to its largest number, in rows with and without a far offset."""
    sizes = [2.0**exponent for exponent in (-19, -12, 5, 7, 8, 9, 11, 14)]
    rows = [(size, 0) for size in sizes] + [(30, 32700), (2000, -60000)]

    def resize(batch):
        for index, (size, offset) in enumerate(rows):
            values = batch["value"][40 * index : 40 * (index + 1)]
            values[...] = values.astype(np.float64) * size + offset

    check_attention(target, config, prefill_batch(config, [(20, 20)] * len(rows), resize))


@each_unwindowed
@pytest.mark.parametrize("largest", [40, 200])
def test_large_logits(target, config, largest):
    def sharpen(batch):
        keys = np.repeat(batch["key"].astype(np.float64), config.q_heads // config.kv_heads, 1)
        logits = np.einsum("mhd,thd->mht", batch["query"].astype(np.float64), keys)
        peaks = np.abs(logits).max(axis=-1, keepdims=True) / np.sqrt(config.head_dim)
        # Quantizing the keys moves the logits by a tenth or so.
        scale(batch["query"], 0.8 * largest / peaks)

    check_attention(target, config, prefill_batch(config, [(50, 40)], sharpen), largest)


@each_basic
def test_nan_and_infinity_stay_in_their_sequence(target, config):
    batch = prefill_batch(config, [(10, 19), (20, 21), (5, 1), (0, 18)])
    clean = check_attention(target, config, batch)
    for name in ("query", "chunk_key", "chunk_value"):
        if name in batch:
            batch[name][19:40:2], batch[name][20:40:2] = np.nan, np.inf
    batch["cache"][batch["block_table"][1, 0]] = 0xFF
    others = np.r_[:19, 40:59]
    assert_same_bits(target.attend(config, batch)[others], clean[others])


@each_basic
def test_blocks_that_no_row_sees_may_be_freed(target, config):
    batch = filled_batch(config, [200, 129, 90, 112], 0, [70, 26, 0, 1])
    expected = check_attention(target, config, with_free_outer_blocks(batch))
    free_unseen_blocks(config, batch)
    assert not config.window or (batch["block_table"][:, :4] == -1).all()
    assert_same_bits(target.attend(config, batch), expected)


@each_unwindowed
def test_blocks_beyond_the_cache_spoil_only_their_sequence(target, config):
    batch = prefill_batch(config, [(10, 19), (130, 21)])
    clean = check_attention(target, config, batch)
    batch["block_table"][1, :4] = [len(batch["cache"]), -1, INT32_MAX, -(2**31)]
    output = target.load(config)["attention"].run(batch, checked=False)["output"]
    assert_same_bits(output[:19], clean[:19])
    assert np.isnan(output[19:].astype(np.float32)).all()


@each_unwindowed
def test_blocks_past_4_gib(target, config):
    batch = filled_batch(config, [100], 0, [30])
    expected = check_attention(target, config, batch)
    blocks = (4 << 30) // batch["cache"][0].nbytes - 1 + np.arange(len(batch["cache"]))
    far = renumbered(config, batch, blocks)
    far["cache"] = sparse_zeros(config.cache_shape(blocks[-1] + 1))
    far["cache"][blocks] = batch["cache"]
    assert_same_bits(target.attend(config, far), expected)


@each_basic
def test_slices_of_a_fused_tensor(target, config):
    batch = prefill_batch(config, [(33, 40), (7, 2)])
    expected = check_attention(target, config, batch)
    names = [name for name in ("query", "chunk_key", "chunk_value") if name in batch]
    fused, _ = padded(np.concatenate([batch[name] for name in names], axis=1), 2, 8)
    ends = np.cumsum([batch[name].shape[1] for name in names])
    batch |= dict(zip(names, np.split(fused, ends[:-1], axis=1), strict=True))
    batch["output"], gap = padded(np.zeros_like(expected), 2, 32)
    batch["cache"], _ = padded(batch["cache"], 1, 8)
    assert_same_bits(target.attend(config, batch), expected)
    assert (gap.copy().view(np.uint8) == 0xFF).all()


@pytest.mark.configs([RAW], on_every_chip=True)
@pytest.mark.parametrize("gap", [2, 4])
def test_chunk_rows_that_are_not_16_bytes_apart(target, config, gap):
    """A load straight to LDS takes only the aligned ones, and sm_90 has no other."""
    batch = prefill_batch(config, [(3, 100)])
    expected = check_attention(target, config, batch)
    for name in ("chunk_key", "chunk_value"):
        batch[name], _ = padded(batch[name], 2, gap)
    if target.chip == "sm_90":
        with pytest.raises(KvqError, match="a multiple of 16 in dimension 1"):
            target.attend(config, batch)
    else:
        assert_same_bits(target.attend(config, batch), expected)


@each_basic
def test_one_launch_shape_serves_decodes_and_prefills(target, config):
    batch = filled_batch(config, [120, 120, 120], 0, [20, 20, 20])
    steps = [
        ([1, 1, 1], [1, 1, 1]),
        ([120, 20, 77], [20, 20, 20]),
        ([0, 120, 2], [0, 58, 2]),
        ([60, 0, 0], [60, 0, 0]),
    ]
    check_launches_of_one_shape(target, config, batch, steps)


@pytest.mark.configs([RAW], start=1)
def test_prefills_far_apart_among_decodes(target, config):
    shapes = [(3, 1)] * 400
    for index in (0, 63, 64, 399):
        shapes[index] = (20, 70)
    check_attention(target, config, prefill_batch(config, shapes))


@pytest.mark.configs([RAW], start=1)
def test_cutting_a_batch_into_segments_is_linear(target, config):
    if not target.emulated:
        pytest.skip("only the emulator counts instructions")
    slots = []
    for count in (100, 800):
        batch = random_batch(config, [0] * count, 0, [0] * count)
        target.load(config).take_emulator_stats()
        target.attend(config, batch)
        segments = target.load(config).take_emulator_stats()["launches"][0]
        assert segments["kernel"].endswith("segments")
        slots.append(sum(segments["workgroup_issue_slots"]))
    assert slots[1] <= 8.1 * slots[0]


def over_repeated_blocks(config, prefix, queries):
    """One sequence whose table draws on a few blocks, as the reference is slow to encode more."""
    batch = filled_batch(config, [61 * config.block_size], 0, [queries])
    width = -(-(prefix + queries) // config.block_size)
    batch["block_table"] = aligned_copy(np.resize(batch["block_table"], (1, width)))
    batch["seq_lens"][:] = prefix + queries
    return batch


@each_basic
def test_scratch_does_not_grow_with_the_prefix(target, config):
    entry = target.load(config)["attention"]
    short, long = (over_repeated_blocks(config, prefix, LONGEST) for prefix in (100, 200_000))
    long["cache"] = sparse_zeros(config.cache_shape(long["block_table"].size))
    sizes = [
        entry.scratch_bytes(batch | {"output": batch["query"].copy()}) for batch in (short, long)
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.configs([RAW], start=1)
def test_a_prefix_of_200k_tokens(target, config):
    check_attention(target, config, over_repeated_blocks(config, 200_000, 17))


@pytest.mark.configs([RAW], start=1)
@pytest.mark.parametrize("name", ["chunk_key", "chunk_value"])
def test_a_missing_or_short_chunk_is_refused(target, config, name):
    batch = random_batch(config, [30], 0, [20])
    with pytest.raises(KvqError, match=rf"'{name}'.*20.*19"):
        target.attend(config, batch | {name: batch[name][1:]})
    del batch[name]
    with pytest.raises(KvqError, match=name):
        target.attend(config, batch)
