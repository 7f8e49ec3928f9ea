"""How long the random tests run, and which cases they take.

    KVQ_FUZZ_SCALE=20 KVQ_FUZZ_SEED=7 build/venv/bin/pytest test/Robustness -s

runs twenty times as many cases as CI does, and other ones.
"""

import os
import random


def generators(name, usual_count):
    """A random generator for each case. A case does not depend on those before it."""
    seed = os.environ.get("KVQ_FUZZ_SEED", "0")
    count = round(usual_count * float(os.environ.get("KVQ_FUZZ_SCALE", "1")))
    return [random.Random(f"{seed} {name} {case}") for case in range(count)]
