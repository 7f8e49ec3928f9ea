"""vLLM finds the plugin by its entry point, and learns what the backends serve."""

import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import vllm
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from kvq.vllm import plugin
from kvq.vllm.backend import KvqTurboQuantBackend, KvqUltraQuantBackend
from kvq.vllm.layout import layout_for
from VLLM.vllm_testing import (
    MEMBERS,
    engine_options,
    load_plugins_as_on_an_mi355x,
    machine,
    spec_of,
)

BACKENDS = [KvqTurboQuantBackend, KvqUltraQuantBackend]


def assert_untouched():
    assert [member.get_path() for member in MEMBERS] == [member.value for member in MEMBERS]


@pytest.mark.parametrize("gpus", [("CUDA", (9, 0)), ("ROCM", (9, 4), (9, 4)), ("ROCM", (9, 5))])
def test_it_replaces_both_backends_and_says_so(gpus, log):
    with machine(*gpus):
        load_general_plugins()
    assert [member.get_class() for member in MEMBERS] == BACKENDS
    assert [backend.get_name() for backend in BACKENDS] == [member.name for member in MEMBERS]
    assert [line[:10] for line in log] == ["kvq serves"]


@pytest.mark.parametrize(
    ("gpus", "reason"),
    [
        (("CUDA", (8, 0)), "major=8, minor=0"),
        (("CUDA", (10, 0)), "major=10, minor=0"),
        (("CUDA", (9, 0), (8, 9)), "major=8, minor=9"),
        # An MI250 has an H100's numbers.
        (("ROCM", (9, 0)), "major=9, minor=0"),
        (("CUDA", None), "[None]"),
        (("CUDA",), "[]"),
        (("CUDA", OSError("no driver")), "no driver"),
        (("XPU", (9, 0)), "the platform Machine"),
        (("CPU",), "the platform Machine"),
    ],
)
def test_it_leaves_other_machines_alone(gpus, reason, log):
    with machine(*gpus):
        load_general_plugins()
    assert_untouched()
    assert reason in log[0]


def test_the_version_number_does_not_matter(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    load_plugins_as_on_an_mi355x()
    assert [member.get_class() for member in MEMBERS] == BACKENDS


@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        (
            "backend.AttentionImpl.forward",
            lambda self, layer, positions: None,
            "got (self, layer, positions)",
        ),
        ("backends.utils.split_decodes_and_prefills", lambda batch: None, "take decode_threshold"),
        ("ops.dcp.cp_lse_ag_out_rs", None, "TypeError"),
        (
            "backends.turboquant_attn.TurboQuantAttentionBackend.customize_spec",
            classmethod(lambda cls, spec: replace(spec, state_content_bytes=200)),
            "for turboquant_k8v4, got 3200",
        ),
    ],
)
def test_a_vllm_whose_interfaces_changed_keeps_its_backends(
    monkeypatch, log, name, replacement, reason
):
    monkeypatch.setattr(f"vllm.v1.attention.{name}", replacement)
    load_plugins_as_on_an_mi355x()
    assert [member.get_class().__name__ for member in MEMBERS] == [
        member.value.rpartition(".")[2] for member in MEMBERS
    ]
    assert reason in log[0]


@pytest.mark.parametrize("wanted", [None, 2, 3])
def test_flash_attention_keeps_its_version(tmp_path, wanted):
    load_plugins_as_on_an_mi355x()
    choices = {
        "kv_cache_dtype": "ultraquant_4bit",
        "attention_config": {"flash_attn_version": wanted},
    }
    config = EngineArgs(**engine_options(tmp_path, layers=1, **choices)).create_engine_config()
    assert config.attention_config.flash_attn_version == wanted


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "")
    load_plugins_as_on_an_mi355x()
    assert_untouched()


def test_it_yields_to_another_plugin(log):
    register_backend(MEMBERS[0], "other.Backend")
    load_plugins_as_on_an_mi355x()
    assert MEMBERS[0].get_path() == "other.Backend"
    assert MEMBERS[1].get_class() is KvqUltraQuantBackend
    assert "other.Backend" in log[0]


@pytest.mark.parametrize(
    "preset", ["turboquant_3bit_nc", "ultraquant_4bit", "octave_k3v4", "kvq_4bit"]
)
def test_the_cuda_platform_selects_it_on_an_h100(preset, monkeypatch):
    # The selection needs none of the CUDA kernels that its module loads.
    monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", mock.Mock())
    from vllm.platforms.cuda import CudaPlatformBase

    monkeypatch.setattr(CudaPlatformBase, "get_device_capability", lambda: DeviceCapability(9, 0))
    wishes = AttentionSelectorConfig(128, torch.bfloat16, preset, block_size=None, has_sink=True)
    with machine("CUDA", (9, 0)):
        load_general_plugins()
        assert CudaPlatformBase.get_attn_backend_cls(None, wishes) == plugin.BACKENDS["TURBOQUANT"]


def objections(backend, **changes):
    wishes = {
        "head_size": 128,
        "dtype": torch.bfloat16,
        "kv_cache_dtype": backend.supported_kv_cache_dtypes[0],
        "block_size": 32,
        "device_capability": DeviceCapability(9, 5),
        "attn_type": "decoder",
        **dict.fromkeys(("use_mla", "has_sink", "use_sparse", "use_mm_prefix"), False),
        "use_per_head_quant_scales": False,
    }
    with machine("ROCM", (9, 5)):
        return backend.validate_configuration(**wishes | changes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_accepts_what_it_serves(backend):
    assert objections(backend) == []
    assert objections(backend, has_sink=True, has_sliding_window=True, dtype=torch.float16) == []
    assert objections(backend, head_size=512, use_batch_invariant=True, use_dcp=True) == []
    assert objections(backend, use_mm_prefix=True, use_non_causal=True) == []


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "change",
    [
        *({"kv_cache_dtype": name} for name in (None, "auto", "fp8")),
        {"dtype": torch.float32},
        {"block_size": 8},
        {"device_capability": DeviceCapability(9, 0)},
        {"attn_type": "encoder_only"},
        *({f"use_{name}": True} for name in ("mla", "sparse", "rswa")),
        {"use_pcp": True},
        {"use_per_head_quant_scales": True},
    ],
    ids=str,
)
def test_it_declines_the_rest(backend, change):
    assert objections(backend, **change) != []


def test_values_of_another_size_take_only_their_own_bytes():
    spec = replace(spec_of("turboquant_4bit_nc", 192), head_size_v=128)
    assert KvqTurboQuantBackend.customize_spec(spec).state_content_bytes == 96 + 2 + 64 + 4


@pytest.mark.parametrize(("member", "ours"), list(zip(MEMBERS, BACKENDS, strict=True)))
def test_its_pages_are_those_of_the_backend_that_it_replaces(member, ours):
    theirs = member.get_class()
    assert theirs is not ours
    assert {*ours.supported_kv_cache_dtypes} >= {*theirs.supported_kv_cache_dtypes}
    assert {*ours.supported_kv_cache_layouts()} > {*theirs.supported_kv_cache_layouts()}
    assert ours.get_supported_kernel_block_sizes() == theirs.get_supported_kernel_block_sizes()
    assert ours.get_preferred_block_size(16) == theirs.get_preferred_block_size(16)
    for name in ("auto", *theirs.supported_kv_cache_dtypes):
        for size in (32, 64, 128, 256, 512):
            spec = spec_of(name, size)
            assert ours.customize_spec(spec) == theirs.customize_spec(spec)


def choose_layout(connector=None, has_flydsl=False, preset="turboquant_4bit_nc", heads=2, **extra):
    transfer = connector and KVTransferConfig(
        kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=extra
    )
    probe = "vllm.v1.attention.ops.flydsl_turboquant_decode.is_flydsl_available"
    with mock.patch(probe, return_value=has_flydsl), machine("ROCM", (9, 5)):
        return layout_for(preset, heads, mock.Mock(kv_transfer_config=transfer))


@pytest.mark.parametrize("has_flydsl", [False, True])
@pytest.mark.parametrize("connector", [None, "OffloadingConnector", "SimpleCPUOffloadConnector"])
def test_an_engine_that_keeps_its_blocks_takes_the_fastest_layout(connector, has_flydsl):
    assert choose_layout(connector, has_flydsl) == "soa"
    assert choose_layout(connector, has_flydsl, "ultraquant_4bit") == "aos"


@pytest.mark.parametrize(
    ("connector", "extra"),
    [
        ("ExampleConnector", {}),
        ("OffloadingConnector", {"spec_name": "TieringOffloadingSpec"}),
        ("MultiConnector", {"connectors": [{"kv_connector": "NixlConnector"}]}),
    ],
)
def test_engines_that_exchange_blocks_agree_or_refuse(connector, extra, monkeypatch):
    assert choose_layout(connector, **extra) == "aos"
    with pytest.raises(ValueError, match="expected KVQ_VLLM_LAYOUT beside a KV connector"):
        choose_layout(connector, has_flydsl=True, **extra)
    monkeypatch.setenv("KVQ_VLLM_LAYOUT", "aos")
    assert choose_layout(connector, has_flydsl=True, **extra) == "aos"


@pytest.mark.parametrize(
    ("connector", "extra"),
    [("NixlConnector", {}), ("OffloadingConnector", {"canonical_layout": True})],
)
def test_soa_is_refused_where_a_block_may_be_cut_by_head(connector, extra, monkeypatch):
    monkeypatch.setenv("KVQ_VLLM_LAYOUT", "soa")
    with pytest.raises(ValueError, match=f"=aos beside {connector}, got soa"):
        choose_layout(connector, **extra)
    assert choose_layout(connector, heads=1, **extra) == choose_layout("ExampleConnector") == "soa"


def test_an_unknown_layout_is_refused(monkeypatch):
    monkeypatch.setenv("KVQ_VLLM_LAYOUT", "rows")
    with pytest.raises(ValueError, match=r"one of \('aos', 'soa'\), got 'rows'"):
        choose_layout()
