"""Checks and counts the CDNA kernels beside their peers, and rewrites their tables and plot."""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from cdna import baseline, count_kvq, plot, results, tables
from cdna.cases import DECODES, VARIANTS
from cdna.targets import Verdict
from cdna.workloads import WrongResultError
from kvq.compiler import CompileError
from pages import PERFORMANCE, with_tables
from peers.isolation import PeerError

_CASES = {str(case): case for case in DECODES + VARIANTS}

# The others are only printed.
_PAGE_TABLES = ("targets", "prefill", "precision")


def _print_profile(name: str) -> None:
    token = count_kvq.decode(_CASES[name]).token
    print(f"For a token and KV head: {token.slots:.2f} issue slots (modelled), from these counts")
    for mnemonic, count in sorted(token.instructions.items(), key=lambda item: -item[1]):
        if count:
            print(f"{count:8.3f}  {mnemonic}")


def _print_tables(rendered: dict[str, str]) -> None:
    for name, table in rendered.items():
        print(f"## {name}\n\n{table}\n")


def _write_page(counts: results.Results) -> None:
    rendered = tables.render(counts)
    kept = {name: rendered[name] for name in _PAGE_TABLES}
    PERFORMANCE.write_text(with_tables(PERFORMANCE.read_text("utf-8"), kept), "utf-8")
    plot.draw(counts, PERFORMANCE.with_suffix(".png"))
    _print_tables(rendered)
    print(f"Wrote {PERFORMANCE} and its plot.")
    _report_missed(counts.verdicts())


def _print_variants(pool: ProcessPoolExecutor) -> None:
    counts = results.count_variants(pool)
    _print_tables(tables.render_variants(counts, results.count_peer_prefills(pool)))
    _report_missed(results.variant_verdicts(counts))


def _report_missed(verdicts: list[Verdict]) -> None:
    for verdict in verdicts:
        if not verdict.met:
            print(f"Missed: {verdict.target}: {verdict.value:.3f} for {verdict.case}")


def _find_regressions(pool: ProcessPoolExecutor) -> list[str]:
    return [
        f"{case}: {regression}"
        for case, figures in results.count_baseline(pool).items()
        for regression in baseline.regressions(baseline.read(case), figures)
    ]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark-cdna", description=__doc__)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument(
        "--update-baseline", action="store_true", help="only rewrite the tests' baseline"
    )
    instead.add_argument(
        "--profile", choices=_CASES, metavar="CASE", help="only print one decode's instructions"
    )
    instead.add_argument(
        "--variants",
        action="store_true",
        help="only print the tables of several query tokens, other formats and prefill",
    )
    options = parser.parse_args()
    # The page is of the default schedules.
    os.environ["KVQ_SCHEDULES"] = "none"
    pool = ProcessPoolExecutor()
    try:
        if options.profile:
            _print_profile(options.profile)
        elif options.variants:
            _print_variants(pool)
        elif options.update_baseline:
            baseline.write(results.count_baseline(pool))
            print(f"Wrote {baseline.PATH}.")
        else:
            _write_page(results.count_all(pool))
            if regressions := _find_regressions(pool):
                sys.exit("kvq: slower than the baseline:\n" + "\n".join(regressions))
    except (CompileError, PeerError, WrongResultError) as error:
        sys.exit(f"kvq: {error}")
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
