"""Generated programs against the f64 reference. --seeds chooses which."""

import random

import pytest

from e2e.generator.attend import Attend
from e2e.generator.layer import Layer
from e2e.generator.options import REFUSAL, draw_options
from e2e.generator.program import ROW_STEPS, Program
from e2e.generator.sparse import AttendSparsely
from e2e.generator.store import Store
from e2e.harness import run_unchecked
from kvq import CompileError

RUNS = 3


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", metafunc.config.option.seeds)


def test_generated_program(target, seed):
    rng = random.Random(f"{target.chip} {seed}")
    on_gpu = target.chip != "cpu"
    program = Program(rng, on_gpu)
    options = draw_options(rng, [step.layer.format for step in program.steps]) if on_gpu else ""
    check(target, rng, program, options)


@pytest.mark.filterwarnings("ignore:.*spills:kvq.CompileWarning")
def test_generated_latents_and_lists_of_slots(target, seed):
    rng = random.Random(f"latent {target.chip} {seed}")
    draw_layer = rng.choice((Layer.draw, Layer.draw_grouped, *[Layer.draw_latent] * 3))
    attend = AttendSparsely if draw_layer == Layer.draw or rng.random() < 0.35 else Attend
    check(target, rng, Program(rng, target.chip != "cpu", [Store, attend], draw_layer))


def test_generated_ops_on_rows(target, seed):
    rng = random.Random(f"rows {target.chip} {seed}")
    check(target, rng, Program(rng, target.chip != "cpu", rng.sample(ROW_STEPS, 3)))


def check(target, rng, program, options=""):
    for _ in range(1 if program.static else RUNS):
        caches, tensors = program.draw_inputs(rng)
        source = target.program(program.text(tensors), options)
        print(f"// --pipeline-options={options!r}", source.source, sep="\n")
        try:
            bundle = target.load(source)
        except CompileError as error:
            if options and (refusal := REFUSAL.search(str(error))):
                pytest.skip(f"the options were refused: {refusal[1]}")
            raise
        for name in program.entries:
            # The inputs have slots past the cache, and sequences shorter than their queries.
            report = run_unchecked(bundle[name], tensors)
            assert report is None or "its slot is past the cache" in report
        program.check(caches, tensors)
