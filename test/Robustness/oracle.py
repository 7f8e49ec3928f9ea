"""Runs the compiler in another process, and judges how it ends."""

import multiprocessing
import re
import signal
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

import kvq

# Of processor time, so that a busy machine fails nothing.
HANG_SECONDS = 30


class Passes(NamedTuple):
    pipeline: str

    def __call__(self, text):
        return kvq.run_pipeline(text, self.pipeline)

    def __str__(self):
        return f"kvq-opt --pass-pipeline='builtin.module({self.pipeline})'"


class Compile(NamedTuple):
    chip: str
    options: str

    def __call__(self, text):
        with tempfile.TemporaryDirectory() as cache:
            kvq.compile(text, self.chip, pipeline_options=self.options, cache=cache)

    def __str__(self):
        return f"kvq-compile --chip {self.chip} --pipeline-options '{self.options}' -o bundle"


class Outcome(NamedTuple):
    output: str | None = None
    refusal: str | None = None
    fault: str | None = None


def _concerns_options(error):
    """Options are read before the program is, so their errors have no place in it."""
    return re.search(r"cannot parse|--pipeline-options|--chip to be", error.message)


def _judge_refusal(refusal):
    errors = [d for d in refusal.diagnostics if d.severity == kvq.Severity.ERROR]
    if not errors:
        return Outcome(fault=f"failed with no error: {refusal}")
    # Line 0 is the whole of a file that has no `module` op.
    if not any(error.file or _concerns_options(error) for error in errors):
        return Outcome(fault=f"failed with no location: {refusal}")
    return Outcome(refusal=errors[0].message)


def _refusal_to_read(text):
    try:
        # IREE's ops are not registered here.
        kvq.run_pipeline(text, "", allow_unregistered_dialects=True)
    except kvq.CompileError as refusal:
        return str(refusal)
    return None


def _judge(action, text, twice):
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
    warnings.simplefilter("ignore", kvq.CompileWarning)
    try:
        output = action(text)
    except kvq.CompileError as refusal:
        return _judge_refusal(refusal)
    if twice and action(text) != output:
        return Outcome(fault="gave two results for one input")
    if output and action != Passes("") and (refusal := _refusal_to_read(output)):
        # Some of MLIR's own ops verify with types that their printed form cannot hold.
        if "kvq" not in refusal and _refusal_to_read(Passes("")(text)):
            return Outcome(refusal=refusal)
        return Outcome(fault=f"printed IR that does not verify: {refusal}")
    return Outcome(output=output)


class Oracle:
    """One process serves every case, until a case ends it."""

    def __init__(self):
        self._pool = None

    def judge(self, action, text, twice=False):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_judge, action, text, twice).result()
        except BrokenProcessPool:
            self.close()
            return Outcome(fault="crashed or hung")

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None
