"""The H100 benchmark's choice of cases and its report, on made-up times."""

import re

from h100 import report
from h100.__main__ import PAGE, select
from h100.cases import CASES
from h100.targets import TARGETS
from pages import with_tables

EQUAL_TIMES = dict.fromkeys(CASES, 100.0)


def test_a_whole_run_decides_every_target_and_fills_the_page(tmp_path):
    assert report.decided_targets(EQUAL_TIMES) == TARGETS
    page = with_tables(PAGE.read_text(), report.tables("no machine", EQUAL_TIMES))
    assert page.count("(missed)") == sum(not target.is_met(EQUAL_TIMES) for target in TARGETS) > 0
    report.draw("no machine", EQUAL_TIMES, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_a_subset_brings_what_its_targets_compare_it_with():
    cases = select(re.compile("^prefill: TurboQuant soa|speculative B: UltraQuant aos"))
    assert len(cases) == 4
    times = dict.fromkeys(cases, 100.0) | {"speculative B: UltraQuant aos": 151}
    summary = report.summary(times)
    assert "shape B | UltraQuant aos | ≤ 1.5 | 1.51 (missed) |" in summary
    assert "BF16 flash | TurboQuant soa | ≥ 0.7 | 1.00 |" in summary
