"""Replaces the tables of a Markdown page, and leaves its prose alone."""

import re
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def with_tables(text: str, tables: Mapping[str, str]) -> str:
    for name, table in tables.items():
        opening, closing = f"<!-- table: {name} -->", "<!-- end -->"
        found = re.search(f"{re.escape(opening)}(?:(?!<!--).)*{closing}", text, re.DOTALL)
        if not found:
            raise ValueError(f"expected '{opening}' and then '{closing}' in the page")
        text = f"{text[: found.start()]}{opening}\n\n{table}\n\n{closing}{text[found.end() :]}"
    return text
