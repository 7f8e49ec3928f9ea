"""Several query tokens, sinks, sliding windows and soft-capping, alone and together."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from e2e.batch_edits import (
    free_unseen_blocks,
    with_free_outer_blocks,
)
from e2e.harness import (
    FOUR_BIT_FORMATS,
    STANDARD_CONFIGS,
    assert_same_bits,
    assert_within,
    check_attention,
    check_launches_of_one_shape,
    expected_attention,
    fill_cache,
    filled_batch,
)
from kvq import KvqError, aligned_full, reference
from kvq.config import Config
from kvq.workload import random_batch

TURBO_AOS, TURBO_SOA, ULTRA_AOS, ULTRA_SOA = FOUR_BIT_FORMATS
# After the format: head size, query heads, KV heads, block size.
VARIANT_CONFIGS = [
    Config(*TURBO_AOS, 64, 3, 3, 16, max_query_len=8, window=5),
    Config(*TURBO_SOA, 128, 24, 4, 32, max_query_len=3),
    Config(*ULTRA_AOS, 256, 8, 1, 64, max_query_len=3, soft_cap=50.0),
    Config(*TURBO_AOS, 256, 6, 2, 48, splits=3, max_query_len=5, sinks=True, soft_cap=30.0),
    Config(*TURBO_SOA, 64, 16, 2, 64, sinks=True, window=128),
    Config(*ULTRA_AOS, 64, 32, 1, 32, splits=1, max_query_len=2, sinks=True, window=33),
    Config(*ULTRA_SOA, 128, 8, 1, 32, max_query_len=8, sinks=True, window=100, soft_cap=4.0),
    Config(*ULTRA_SOA, 256, 9, 3, 16, splits=8, window=2**30 - 1, soft_cap=0.5),
    Config("turboquant_k3v4_nc", "aos", 96, 32, 1, 32, "f16", sinks=True, soft_cap=2.5),
    Config("turboquant_k8v4", "soa", 192, 8, 1, 16, "f16", 8, 4, window=70, soft_cap=1.0),
    Config("f16", "aos", 128, 2, 2, 128, "f16", window=1),
    replace(STANDARD_CONFIGS[8], dtype="f16", splits=3, max_query_len=16, sinks=True),
]
# For the tests that vary only the data.
_BASES = [STANDARD_CONFIGS[index] for index in (2, 1, 4, 7)]
RAGGED_CONFIGS = [replace(c, max_query_len=4, window=40) for c in _BASES]
SINK_CONFIGS = [replace(c, splits=5, sinks=True, soft_cap=8.0) for c in reversed(_BASES)]

each_variant = pytest.mark.configs(VARIANT_CONFIGS)
each_ragged = pytest.mark.configs(RAGGED_CONFIGS)
each_with_sinks = pytest.mark.configs(SINK_CONFIGS)
one_ragged = pytest.mark.configs(RAGGED_CONFIGS[:1])


def seeded_batch(config):
    """Long, short and empty sequences; queries that are empty, full, and the whole sequence."""
    seed = zlib.crc32(str(config).encode())
    rng = np.random.default_rng(seed)
    most = config.max_query_len or 1
    shapes = [(rng.integers(260, 330), most), (most, most), (0, 0), (25, 0)]
    shapes += [(rng.integers(most, 90), rng.integers(1, most + 1)) for _ in range(2)]
    # The first rows of this one end in the block before the last row's.
    shapes += [(config.block_size + 1, most)]
    lengths, queries = rng.permutation(shapes).T.tolist()
    return filled_batch(config, lengths, seed, queries if config.takes_query_starts else None)


@each_variant
def test_variants_together(target, config):
    check_attention(target, config, seeded_batch(config))


@pytest.mark.parametrize("field", ["sinks", "window", "soft_cap"])
def test_the_batches_would_show_an_ignored_variant(field):
    effects = []
    for config in filter(lambda config: getattr(config, field), VARIANT_CONFIGS):
        batch = seeded_batch(config)
        without = expected_attention(replace(config, **{field: None}), batch)
        effects.append(reference.relative_error(without, expected_attention(config, batch)))
    assert np.median(effects) > 10 * reference.attention_bound()


@each_ragged
def test_rows_that_see_no_token_give_zeros(target, config):
    output = check_attention(target, config, filled_batch(config, [2, 0, 30], 0, [4, 3, 1]))
    is_zero = ~output.astype(np.float32).any(axis=(1, 2))
    assert is_zero.tolist() == [True, True, False, False, True, True, True, False]


@each_ragged
def test_batch_without_query_tokens(target, config):
    for lengths in ([], [20, 3]):
        batch = filled_batch(config, lengths, 0, [0] * len(lengths))
        assert target.attend(config, batch).shape == (0, config.q_heads, config.head_dim)


@each_ragged
@pytest.mark.parametrize("queries", [[4] * 6, [1, 2, 3, 1, 0, 2]], ids=["full", "short"])
def test_blocks_before_the_window_may_be_freed(target, config, queries):
    # The first token seen: mid-block, and at and around a block's start.
    firsts = [37, 48, 64, 79, 90, 273]
    lengths = [first + config.window + m - 1 for first, m in zip(firsts, queries, strict=True)]
    batch = filled_batch(config, lengths, 0, queries)
    expected = check_attention(target, config, with_free_outer_blocks(batch))
    free_unseen_blocks(config, batch)
    assert (batch["block_table"][:, :2] == -1).all()
    assert_same_bits(target.attend(config, batch), expected)


@each_with_sinks
def test_a_sink_counts_once_among_splits(target, config):
    batch = filled_batch(config, [1, 0, 40, 400])
    # Above the cap, and about half of the longest sequence's denominator.
    batch["sinks"][:] = np.linspace(5, 9, config.q_heads)
    check_attention(target, config, batch)


@each_with_sinks
def test_very_large_and_very_small_sinks(target, config):
    batch = filled_batch(config, [1, 0, 150])
    batch["sinks"][:] = [-np.inf, -3e38, -1e4, -100, 0, 10, 20, 40, 200, 1e4, 1e30, 3e38]
    output = check_attention(target, config, batch)
    # Head by head, as those with large sinks have tiny outputs.
    pairs = (array[:, :8].swapaxes(0, 1) for array in (output, expected_attention(config, batch)))
    assert_within(*pairs, reference.attention_bound())
    assert not output[:, 8:].astype(np.float32).any()


@each_with_sinks
def test_logits_far_beyond_the_cap(target, config):
    batch = filled_batch(config, [3, 70])
    # One channel, so that no logit is a difference of large terms.
    batch["query"][..., 1:] = 0
    batch["query"][..., 0] = 2.0**40
    batch["key"][..., 0] = np.copysign(16, batch["key"][..., 0].astype(np.float32))
    check_attention(target, config, fill_cache(config, batch))


@each_ragged
def test_one_launch_shape_serves_every_length(target, config):
    batch = filled_batch(config, [200, 200, 200], 0, [4, 4, 4])
    steps = [
        ([1, 1, 1], [1, 1, 1]),
        ([200, 17, 133], [4, 4, 4]),
        ([0, 200, 2], [0, 3, 2]),
        ([41, 43, 44], [2, 4, 4]),
        ([5, 0, 0], [4, 0, 0]),
    ]
    check_launches_of_one_shape(target, config, batch, steps)


@one_ragged
@pytest.mark.parametrize("extent", [0, 2, 4])
def test_query_starts_of_another_extent_are_refused(target, config, extent):
    batch = random_batch(config, [5, 9]) | {"query_start_loc": aligned_full([extent], np.int32)}
    message = rf"'query_start_loc': expected batch \+ 1 = 3 in dimension 0, got {extent}"
    with pytest.raises(KvqError, match=message):
        target.attend(config, batch)
