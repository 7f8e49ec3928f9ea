"""These tests need the Python of scripts/install-hosts. Any other collects those that it can."""

import contextlib
import os
from importlib.util import find_spec

import pytest

from kvq.paths import BUILD

# IREE reads this once, when it first opens its HIP driver.
os.environ["IREE_HIP_DYLIB_PATH"] = f"file:{BUILD / 'lib' / 'libkvq-hip-for-iree.so'}"

_NEEDS = {
    "test_pages.py": ["iree", "torch", "torch_mlir", "transformers"],
    "test_calibration.py": ["transformers"],
    "test_dense_attention.py": ["iree", "torch_mlir", "transformers"],
    "test_iree.py": ["iree"],
    "test_iree_models.py": ["iree", "torch_mlir", "transformers"],
    "test_iree_safety.py": ["iree"],
    "test_model_sources.py": ["transformers"],
    "test_model_sweep.py": ["transformers"],
    "test_torch_mlir.py": ["iree", "torch", "torch_mlir"],
    "test_torch_ops.py": ["torch"],
    "test_torch_ranks.py": ["torch"],
    "test_transformers.py": ["transformers"],
    "test_transformers_edits.py": ["transformers"],
    "test_transformers_latent.py": ["transformers"],
    "test_transformers_masks.py": ["transformers"],
    "test_transformers_pretrained.py": ["transformers"],
    "test_transformers_static.py": ["transformers"],
    "test_transformers_sweep.py": ["transformers"],
    "test_transformers_uses.py": ["transformers"],
}
collect_ignore = [file for file, modules in _NEEDS.items() if not all(map(find_spec, modules))]


def pytest_addoption(parser):
    parser.getgroup("kvq").addoption(
        "--model-type",
        action="append",
        help="sweep this type of Transformers, or 'all', in place of a sample; may be repeated",
    )


def pytest_generate_tests(metafunc):
    """A module with a SAMPLE of model types is a sweep. It may list more TYPES than the causal."""
    if "model_type" not in metafunc.fixturenames or not hasattr(metafunc.module, "SAMPLE"):
        return
    from Hosts.tiny_models import CAUSAL_TYPES

    chosen = metafunc.config.getoption("model_type") or metafunc.module.SAMPLE
    every = getattr(metafunc.module, "TYPES", CAUSAL_TYPES)
    metafunc.parametrize("model_type", every if "all" in chosen else chosen)


@pytest.fixture(autouse=True)
def private_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("KVQ_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "bundles"))


@pytest.fixture
def gpu(request):
    """The device whose tensors run on the chosen GPU: emulated, or with --hardware real."""
    # The build's Python reads this file too, and has no PyTorch.
    import kvq.torch

    chips = [chip for chip in request.config.option.chip or ["gfx950"] if chip != "cpu"]
    if not chips:
        pytest.skip("--chip names no GPU")
    hardware = request.config.option.hardware
    with contextlib.nullcontext() if hardware else kvq.torch.emulate(chips[0]):
        yield "cuda" if hardware else "cpu"
