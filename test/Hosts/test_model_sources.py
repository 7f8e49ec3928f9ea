"""kvq.models beside Transformers' own config classes, and the hub's client."""

import shutil

import huggingface_hub.constants
import pytest
from transformers import AutoConfig

from kvq import CompileError
from kvq.models import plan
from kvq.paths import ROOT

KINDS = {"full_attention": "full", "sliding_attention": "sliding", "linear_attention": "none"}


@pytest.mark.parametrize(
    "model_type",
    ["cohere2", "exaone4", "gemma2", "gemma3", "gpt_oss", "olmo3", "qwen3", "qwen3_5_moe"],
)
def test_what_a_config_leaves_out_is_what_transformers_fills_in(model_type, tmp_path):
    config = AutoConfig.for_model(model_type)
    text = config.get_text_config()
    layers = plan(config, "fp8").layers
    assert [layer.attention for layer in layers] == [KINDS[kind] for kind in text.layer_types]

    config.save_pretrained(tmp_path)
    assert plan(tmp_path, "fp8").layers == layers
    assert plan(text.to_dict() | {"layer_types": None, "head_dim": None}, "fp8").layers == layers


def test_deepseek_is_refused():
    with pytest.raises(CompileError, match=r"multi-head latent attention \(MLA\)"):
        plan(AutoConfig.for_model("deepseek_v3"), "fp8")


def test_a_hub_name_is_read_through_the_hubs_cache(monkeypatch, tmp_path):
    example, commit = ROOT / "examples" / "gpt_oss_120b.json", "a" * 40
    repository = tmp_path / "models--owner--name"
    (repository / "snapshots" / commit).mkdir(parents=True)
    shutil.copy(example, repository / "snapshots" / commit / "config.json")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert plan("owner/name", "fp8", revision="v2") == plan(example, "fp8")
    with pytest.raises(FileNotFoundError):
        plan("owner/name", "fp8")
