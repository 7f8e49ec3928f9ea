"""The H100 benchmark's choice of cases and its report, on made-up times."""

import re

from h100 import report, targets
from h100.__main__ import select
from h100.cases import CASES
from pages import PERFORMANCE, with_tables

EQUAL_TIMES = dict.fromkeys(CASES, 100.0)


def test_a_run_on_each_card_decides_every_target_and_fills_the_page():
    assert report.decided_targets(EQUAL_TIMES) == targets.TARGETS
    tables = report.tables("an H100", EQUAL_TIMES) | report.tables("an H200", EQUAL_TIMES)
    page = with_tables(PERFORMANCE.read_text(), tables)
    assert page.count("(missed)") == sum(not t.is_met(EQUAL_TIMES) for t in targets.TARGETS) > 0
    assert "| M | 32 / 8 × 128 | 32 × 16K | 1 to 1K | 100 | 100 |  | ≤ 0.85 of Best FP8 |" in page


def test_a_subset_brings_its_peers_and_is_held_to_the_best():
    cases = select(re.compile("^P1: TurboQuant soa|L2: UltraQuant aos"))
    assert len(cases) == 5
    times = dict.fromkeys(cases, 100.0) | {"L2: UltraQuant aos": 51.2, "L2: XQA FP8": 80}
    summary = report.summary(times)
    assert "| L2: UltraQuant aos | 51.2 | Best FP8 | ≤ 0.63 | 0.64 (missed) |" in summary
    assert "| P1: TurboQuant soa | 100 | FA3 BF16 | ≤ 1.10 | 1.00 |" in summary


def test_no_decode_may_be_slower_than_its_peer():
    assert max(t.limit for t in targets.ATTENTION if CASES[t.case].workload.is_decode) == 1
