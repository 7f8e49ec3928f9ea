"""The kernels meet their targets, and cost no more than the baseline records."""

import pytest

from cdna import baseline, count_kvq, count_peers, targets
from cdna.cases import DECODES, TURBOQUANT, ULTRAQUANT, Case

# The peers are slow to compile, so only the benchmark runs every pairing.
FLYDSL_CASES = [
    Case("gfx950", TURBOQUANT, "soa"),
    Case("gfx950", ULTRAQUANT, "aos").with_heads_of("F"),
]
# Whole launches are slow too. Any two of chip, preset and layout meet in every way here.
LAUNCH_CASES = [
    Case("gfx950", TURBOQUANT, "soa"),
    Case("gfx942", ULTRAQUANT, "soa"),
    Case("gfx950", ULTRAQUANT, "aos"),
    Case("gfx942", TURBOQUANT, "aos"),
]
EACH_CHIP = LAUNCH_CASES[:2]
# The store's lead is smallest at D 256.
STORE_CASES = [case.with_heads_of("F") for case in (LAUNCH_CASES[0], LAUNCH_CASES[2])]


def assert_met(*verdicts):
    assert [verdict for verdict in verdicts if not verdict.met] == []


@pytest.mark.parametrize("case", DECODES, ids=str)
def test_costs_of_a_token(case):
    decode, report = count_kvq.decode(case), count_kvq.report(case)
    actual = baseline.figures(decode, count_kvq.store(case))
    regressions = baseline.regressions(baseline.read(case), actual)
    assert regressions == [], "if this is meant, run scripts/benchmark-cdna --update-baseline"
    assert_met(
        targets.issue_load(case, decode),
        targets.lds_load(case, decode),
        targets.in_flight(case, decode, report),
        targets.spills(case, report),
    )
    if (case.chip, case.preset, case.layout) == ("gfx950", ULTRAQUANT, "soa"):
        assert_met(targets.lean_issue_load(case, decode))


@pytest.mark.parametrize("case", EACH_CHIP, ids=str)
def test_loads_stay_in_flight_while_a_wave_computes(case):
    """The peak can be as high with no prefetch, so its target would not notice the loss."""
    without = count_kvq.decode(case, "prefetch=false")
    assert count_kvq.decode(case).mean_bytes_in_flight > 2 * without.mean_bytes_in_flight


@pytest.mark.parametrize("case", FLYDSL_CASES, ids=str)
def test_decode_against_flydsl(case):
    peer = count_peers.decode("flydsl", case)
    assert_met(targets.against_flydsl(case, count_kvq.decode(case), peer.slots))


@pytest.mark.parametrize("case", STORE_CASES, ids=str)
def test_store_against_vllm(case):
    assert_met(targets.store_against_vllm(case, count_kvq.store(case), count_peers.store(case)))


@pytest.mark.parametrize("case", LAUNCH_CASES, ids=str)
def test_light_load_fills_the_chip_and_fetches_little_extra(case):
    launch = count_kvq.launch(case, "E")
    assert_met(targets.fetched(case, launch), targets.every_cu_works(case, launch))


@pytest.mark.parametrize("case", EACH_CHIP, ids=str)
def test_one_kv_head_fills_the_chip(case):
    assert_met(targets.every_cu_works(case, count_kvq.launch(case, "F")))


@pytest.mark.parametrize("case", EACH_CHIP, ids=str)
def test_one_long_sequence_is_shared_out(case):
    assert_met(targets.balance(case, count_kvq.launch(case, "skewed")))
