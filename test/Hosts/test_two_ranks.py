"""The command of docs/models.md that divides attention between two gloo ranks."""

import re
import subprocess
import sys

from kvq import reference
from kvq.paths import ROOT


def test_two_ranks_give_what_one_gives():
    page = (ROOT / "docs" / "models.md").read_text()
    arguments = re.search(r"^    build/hosts/bin/python (.*)$", page, re.M)[1].split()
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = re.findall(r"rank (\d), (\w+): relative difference (\S+)", result.stdout)
    errors = {(int(rank), way): float(error) for rank, way, error in lines}
    for rank in (0, 1):
        assert errors[rank, "heads"] == errors[rank, "blocks"] == 0
        assert errors[rank, "sequences"] <= reference.attention_bound()
