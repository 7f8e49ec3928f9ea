"""Gives a graph-level program to iree-compile."""

from collections.abc import Sequence

import kvq


def lower(program: str, chip: str) -> str:
    """The program as iree-compile takes it, with dispatches in place of its kvq ops."""
    # In a pipeline's text, anything else could add options or passes.
    if not chip.replace("_", "").isalnum():
        raise ValueError(f"expected the name of a chip, got {chip!r}")
    pipeline = f"convert-kvq-to-iree-dispatch{{chip={chip}}}"
    return kvq.run_pipeline(program, pipeline, allow_unregistered_dialects=True)


def driver(chip: str) -> str:
    """IREE's name for the runtime driver that runs a chip's modules."""
    if chip == "cpu":
        return "local-task"
    return "cuda" if chip.startswith("sm_") else "hip"


def target_flags(chip: str) -> list[str]:
    """iree-compile's flags for a chip."""
    return {
        "local-task": [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=host",
        ],
        "hip": ["--iree-hal-target-device=hip", f"--iree-rocm-target={chip}"],
        # IREE's own kernels for sm_80 are PTX, which later chips run too.
        "cuda": ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"],
    }[driver(chip)]


def compile(program: str, chip: str, flags: Sequence[str] = ()) -> bytes:
    """A .vmfb, or the level that `--compile-to` names in `flags`."""
    # Only here, so that a machine with just the runtime can use this module.
    import iree.compiler

    arguments = [*target_flags(chip), *flags]
    return bytes(iree.compiler.compile_str(lower(program, chip), extra_args=arguments))
