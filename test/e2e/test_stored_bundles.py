"""The bundles that earlier releases compiled, on today's runtime."""

import platform

import pytest

from Compatibility.samples import BUNDLED_CACHE, check_cache, find
from kvq import Bundle


def test_stored_bundles_run(chip, request):
    if chip == "cpu" and platform.machine() != "x86_64":
        pytest.skip("the cpu samples are for x86-64")
    for folder in find(f"bundles/{chip}*"):
        bundle = Bundle(folder, emulate=not request.config.option.hardware)
        check_cache(bundle, folder.parents[1] / "caches" / BUNDLED_CACHE)
