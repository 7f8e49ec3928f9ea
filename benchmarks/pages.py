"""Replaces the tables of a Markdown page, and leaves its prose alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kvq.paths import ROOT

PERFORMANCE = ROOT / "docs" / "performance.md"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def judged(ratio: float, least: float) -> str:
    """A ratio of speeds, marked as `rewrite` knows a miss."""
    return f"{ratio:.2f}" if ratio >= least else f"**{ratio:.2f}** (missed)"


def with_tables(text: str, tables: Mapping[str, str]) -> str:
    for name, table in tables.items():
        opening, closing = f"<!-- table: {name} -->", "<!-- end -->"
        found = re.search(f"{re.escape(opening)}(?:(?!<!--).)*{closing}", text, re.DOTALL)
        if not found:
            raise ValueError(f"expected '{opening}' and then '{closing}' in the page")
        text = f"{text[: found.start()]}{opening}\n\n{table}\n\n{closing}{text[found.end() :]}"
    return text


def rewrite(page: Path, tables: Mapping[str, str]) -> list[str]:
    """Puts the tables in the page, and gives the rows that now miss more targets than before."""

    def rows(text: str) -> list[list[str]]:
        return [line.split("|")[1:] for line in text.splitlines() if line.startswith("|")]

    def misses(text: str) -> Counter[str]:
        return Counter(row[0].strip() for row in rows(text) for cell in row if "(missed)" in cell)

    before = page.read_text("utf-8")
    page.write_text(after := with_tables(before, tables), "utf-8")
    known = {row[0].strip() for row in rows(before)}
    return [name for name in misses(after) - misses(before) if name in known]
