"""The hosts' pages run as they stand, each going on from the one before."""

import re

from kvq.paths import ROOT


def test_the_python_in_the_pages_runs():
    names = {}
    for page in ("pytorch", "torch-mlir", "iree"):
        path = ROOT / "docs" / f"{page}.md"
        for block in re.findall(r"^```python\n(.*?)^```", path.read_text(), re.M | re.S):
            exec(compile(block, path, "exec"), names)
    assert "kvq.paged_attention" in names["program"]
    assert b"kvq_paged_attention_1_parts" in names["vmfb"]
