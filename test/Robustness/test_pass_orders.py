"""Whatever order of the GPU passes kvq accepts, the kernels compute what the reference does."""

import contextlib
import re
from dataclasses import replace

import pytest

import kvq
from e2e.harness import assert_stored, assert_within, expected_attention
from Emulator.toolchain import CHIPS
from kvq import reference
from kvq.config import Config
from kvq.workload import random_batch
from kvq_testing import aligned_copy
from Robustness.fuzz_settings import generators

PLAIN = Config("bf16", "aos", 64, 4, 2, 16)
STEPS = 40


def shuffle_passes(catalog, rng, config):
    """The program after random passes, those that were accepted, and its new configuration."""
    text = kvq.emit(config, CHIPS[0], "graph")
    quantized = replace(config, preset=rng.choice(catalog.words["preset"]), layout="soa")
    names = [name for name in catalog.names if not re.search("iree|cpu|vector", name)]
    names = [name for name in names if name not in catalog.pipelines]
    steps = rng.choices(names, k=STEPS)
    steps.insert(rng.randrange(4), "kvq-quantize-cache")
    accepted = []
    for name in steps:
        options = {"chip": rng.choice(CHIPS), "preset": quantized.preset, "layout": "soa"}
        invocation = catalog.invocation(name, options)
        with contextlib.suppress(kvq.CompileError):
            result = kvq.run_pipeline(text, invocation)
            # The others have left for the cpu.
            if "@attention(" in result and "kvq.paged_attention" in result:
                text = result
                accepted.append(invocation)
    return text, accepted, quantized if "layout = soa" in text else config


@pytest.mark.parametrize("rng", generators("orders", 2), ids=lambda _: "order")
def test_kernels_are_right_in_any_order(catalog, rng, tmp_path):
    variant = rng.choice([{}, {"max_query_len": 3, "sinks": True}, {"window": 20}])
    text, accepted, config = shuffle_passes(catalog, rng, replace(PLAIN, **variant))
    print(config, *accepted, sep="\n")
    tiled = re.search(r'kvq_tile\.chip = "(\w+)"', text)
    chip = tiled[1] if tiled else CHIPS[0]
    options = f"prefetch={rng.randrange(2)}"
    bundle = kvq.Bundle(
        kvq.compile(text, chip, pipeline_options=options, cache=tmp_path), emulate=True
    )

    batch = random_batch(config, [150, 1, 37])
    before = aligned_copy(batch["cache"])
    assert_stored(config, batch, before, bundle["store"].run(batch)["cache"])
    output = bundle["attention"].run(batch)["output"]
    assert_within(output, expected_attention(config, batch), reference.attention_bound())
