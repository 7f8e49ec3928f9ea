"""The manual's pages, and their code blocks, links and anchors."""

import re
from collections import Counter
from typing import NamedTuple

from kvq.paths import ROOT

_FENCE = re.compile(r"^```(\w*)(?: from=(\S+))?\n(.*?)^```$", re.M | re.S)


class Block(NamedTuple):
    place: str
    language: str
    # What the block is an excerpt of, if its fence says so with `from=`.
    source: str | None
    text: str


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text()
        self.prose = _FENCE.sub("(block)", self.text)

    def blocks(self, language=None):
        found = [Block(self._place(match), *match.groups()) for match in _FENCE.finditer(self.text)]
        return [block for block in found if language in (None, block.language)]

    def stray_code(self):
        """Indented blocks, and fences that `blocks` does not know."""
        return re.findall(r"(?<=\n\n)(?: {4}|\t).*|^ *(?:```|~~~).*", self.prose, re.M)

    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", self.prose))

    def anchors(self):
        """As GitHub derives them from the headings."""
        headings = re.findall(r"^#+ (.*)", self.prose, re.M)
        plain = (re.sub(r"[^\w -]", "", heading.lower()) for heading in headings)
        counts = Counter(heading.replace(" ", "-") for heading in plain)
        return {f"{name}-{n}" if n else name for name in counts for n in range(counts[name])}

    def _place(self, match):
        line = self.text.count("\n", 0, match.start()) + 1
        return f"{self.path.name}:{line}"


PAGES = {path.stem: Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
