"""Several query tokens and other formats meet their targets, in a case or two of each."""

from dataclasses import replace

import pytest

from cdna import count_kvq, targets
from cdna.cases import (
    AGAINST_FP8,
    FP8,
    LATENTS,
    PREFILLS,
    SPECULATIVE_TOKENS,
    TURBOQUANT,
    ULTRAQUANT,
    Case,
)
from Counts.test_targets import assert_met


@pytest.mark.parametrize(
    "plain",
    [
        Case("gfx942", TURBOQUANT, "soa", group=6),
        Case("gfx950", ULTRAQUANT, "aos").with_heads_of("G"),
    ],
    ids=str,
)
def test_query_tokens_share_one_read(plain):
    case = replace(plain, query_tokens=SPECULATIVE_TOKENS)
    counts = count_kvq.decode(case), count_kvq.decode(plain)
    assert_met(targets.speculative_slots(case, *counts), targets.speculative_reads(case, *counts))


@pytest.mark.parametrize(
    "case",
    [
        Case("gfx950", TURBOQUANT, "soa", group=6, bits=(3, 4)),
        Case("gfx942", TURBOQUANT, "soa", group=6, bits=(3, 3)),
        Case("gfx950", TURBOQUANT, "aos", group=6, bits=(2, 2)),
    ],
    ids=str,
)
def test_fewer_bits_cost_little_more(case):
    assert_met(targets.low_bit_slots(case, count_kvq.decode(case), count_kvq.decode(case.plain)))


@pytest.mark.parametrize("case", LATENTS, ids=str)
def test_a_latent_can_be_memory_bound(case):
    assert_met(targets.latent_issue_load(case, count_kvq.decode(case)))
    assert_met(targets.spills(case, count_kvq.report(case)))


@pytest.mark.parametrize(
    "case",
    [replace(LATENTS[-1], preset="fp8_ds_mla"), Case("gfx950", "kvq_4bit", "soa", 512)],
    ids=str,
)
def test_the_widest_rows_do_not_spill(case):
    assert_met(targets.spills(case, count_kvq.report(case)))


@pytest.mark.parametrize("case", [PREFILLS[0], PREFILLS[2], PREFILLS[4]], ids=str)
def test_a_prefill_is_mostly_matrix_work(case):
    assert_met(targets.prefill_on_matrix_cores(case, count_kvq.decode(case)))


@pytest.mark.parametrize("group", [8, 16])
def test_fp4_values_cost_less_than_decoded_ones(group):
    case = Case("gfx950", ULTRAQUANT, "soa", group=group)
    in_fp4 = count_kvq.decode(case, "product-bits=8", checked=False).token
    decoded = count_kvq.decode(case).token
    assert in_fp4.slots < decoded.slots
    # Up to 8 queries, decoded values are not transposed, and FP4 ones still are.
    assert (in_fp4.lds_clocks < decoded.lds_clocks) == (group > 8)


def test_ultraquant_against_fp8():
    case = AGAINST_FP8[-1]
    assert_met(targets.against_fp8(case, count_kvq.decode(case), count_kvq.decode(FP8)))
