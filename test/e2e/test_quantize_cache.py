"""What --kvq-quantize-cache makes of a BF16 program stores and attends as its preset does."""

from dataclasses import replace

import pytest

import kvq
from e2e.harness import assert_stored, assert_within, expected_attention
from kvq import reference
from kvq.config import Config
from kvq.workload import random_batch
from kvq_testing import aligned_copy

PLAIN = Config("bf16", "aos", 64, 4, 2, 16)


@pytest.mark.parametrize(
    ("chip_name", "preset", "layout"),
    [
        ("cpu", "turboquant_k3v4_nc", "soa"),
        ("gfx950", "ultraquant_4bit", "aos"),
        ("gfx942", "kvq_4bit", "soa"),
    ],
)
def test_the_rewritten_program_runs(request, chip_name, preset, layout, tmp_path):
    if request.config.option.hardware or request.config.option.compile_only:
        pytest.skip("it needs the compiler and the emulator")
    pipeline = f"kvq-quantize-cache{{preset={preset} layout={layout} hybrid=true}}"
    program = kvq.run_pipeline(kvq.emit(PLAIN, chip_name, "graph"), pipeline)
    folder = kvq.compile(program, chip_name, cache=tmp_path)
    bundle = kvq.Bundle(folder, emulate=chip_name != "cpu")

    config = replace(PLAIN, preset=preset, layout=layout)
    batch = random_batch(config, [70, 1, 17])
    before = aligned_copy(batch["cache"])
    expected = {name: aligned_copy(batch[name]) for name in batch if name.endswith("cache")}
    reference.store_of(config, batch | expected)
    stored = bundle["store"].run(batch)
    assert_stored(config, batch, before, stored["cache"])
    if config.format.raw_tokens:
        assert stored["raw_cache"].tobytes() == expected["raw_cache"].tobytes()
    output = bundle["attention"].run(batch)["output"]
    assert_within(output, expected_attention(config, batch), reference.attention_bound())
