"""The tutorial keeps up with the compiler's passes. test_examples.py runs it."""

import re
import subprocess

from Docs.manual import PAGES
from kvq.paths import KVQ_OPT


def test_no_pass_is_left_out():
    usage = subprocess.check_output([KVQ_OPT, "--help"], text=True)
    passes = set(re.findall(r"^ +(--[\w-]*kvq[\w-]*)", usage, re.M))
    assert "--kvq-prefetch" in passes
    assert passes - set(re.findall(r"--[\w-]+", PAGES["tutorial"].text)) == set()
