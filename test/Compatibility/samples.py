"""The files that each release wrote, and that every later one must open."""

from pathlib import Path

import numpy as np

from kvq import reference
from kvq.calibration import Calibration, tune
from kvq.formats import Format
from kvq_testing import load_file

SAMPLES = Path(__file__).with_name("Inputs")
# The format of each release's bundles.
BUNDLED_CACHE = "turboquant_4bit_nc-soa.safetensors"


def find(pattern):
    """Every release's files of this kind."""
    found = sorted(SAMPLES.glob(f"*/{pattern}"))
    assert found, pattern
    return found


def sample_name(path):
    return str(path.relative_to(SAMPLES))


def parameters_from(calibration):
    layer = Calibration.load(calibration).layers[0]
    return tune(Format.preset("kvq_4bit", "soa"), layer, 4096).parameters


def check_cache(bundle, path):
    """The bundle reads the sample cache as its writer did, and writes its bytes again."""
    batch, sample = load_file(path.parent.with_name("batch.safetensors"))[0], load_file(path)[0]
    output = bundle["attention"].run(batch | {"cache": sample["cache"]})["output"]
    errors = map(reference.relative_error, output, sample["expected"])
    assert max(errors) <= reference.attention_bound()

    stored = sample["cache"].copy()
    sample["cache"][...] = 0
    np.testing.assert_array_equal(bundle["store"].run(batch | sample)["cache"], stored)
