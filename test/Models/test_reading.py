"""Configs as people save them, and the errors for those that kvq cannot serve."""

import json
import math
import subprocess
import sys

import pytest

from kvq import CompileError
from kvq.models import plan
from kvq.paths import KVQ_COMPILE
from Models.geometries import LLAMA_3_1_8B, MINIMAX_M2_5, QWEN3_8, TURBOQUANT

EXTRAS = {"time_step_limit": [-math.inf, math.inf, math.nan], "note": 'é "NaN [\\', "id": 2**70}
MINISTRAL = LLAMA_3_1_8B | {"model_type": "ministral"}
STYLES = {
    "plain": lambda config: json.dumps(config, indent=2).encode(),
    "one line": lambda config: json.dumps(config, separators=(",", ":")).encode(),
    "tabs": lambda config: json.dumps(config, indent="\t", ensure_ascii=False).encode(),
    "utf-8-sig": lambda config: with_crlf(config).encode("utf-8-sig"),
    "utf-16": lambda config: with_crlf(config).encode("utf-16"),
}


def with_crlf(config):
    return json.dumps(config, indent=4).replace("\n", "\r\n") + "\r\n"


def refusal(model, preset=TURBOQUANT, **options):
    with pytest.raises(CompileError) as caught:
        plan(model, preset, **options)
    (diagnostic,) = caught.value.diagnostics
    return diagnostic


@pytest.mark.parametrize("style", STYLES)
def test_ways_of_saving(style, tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(STYLES[style](EXTRAS | LLAMA_3_1_8B))
    assert plan(path, TURBOQUANT) == plan(LLAMA_3_1_8B, TURBOQUANT)
    assert plan(str(tmp_path), TURBOQUANT) == plan(LLAMA_3_1_8B, TURBOQUANT)


@pytest.mark.parametrize("style", STYLES)
def test_an_error_points_at_the_nested_value(style, tmp_path):
    text_config = LLAMA_3_1_8B | {"num_key_value_heads": -77}
    config = {
        "model_type": "llava",
        "vision_config": LLAMA_3_1_8B,
        **EXTRAS,
        "text_config": text_config,
    }
    path = tmp_path / "config.json"
    path.write_bytes(STYLES[style](config))
    error = refusal(path)
    assert error.message == (
        "expected text_config.num_key_value_heads to be an integer from 1 to 65536, but got -77"
    )
    lines = path.read_text(style if style.startswith("utf") else "utf-8").splitlines()
    assert error.file == str(path)
    assert lines[error.line - 1].encode()[error.column - 1 :].startswith(b"-77")


def test_an_error_points_at_the_element():
    types = ["full_attention"] * 32
    types[5] = "chunked_attention"
    error = refusal({"layer_types": types} | MINISTRAL)
    assert error.message.startswith("expected layer_types[5] to be full_attention, sliding_")
    assert (error.file, error.line, error.column) == ("<config>", 8, 5)


@pytest.mark.parametrize(
    ("contents", "line", "message"),
    [
        (b"", 1, "expected JSON: Unexpected EOF"),
        (b'{\r\n"a": 1,\r\n}', 3, "Expected object key; JSON has no comma before a closing"),
        (b'{\n// note\n"a": 1}', 2, "JSON has no comments"),
        (b"```json\n{}\n```", 1, "remove the Markdown fence"),
        (b'{"a": "\xff"}', 1, "expected JSON: Invalid UTF-8"),
        (b"[1, 2]", 1, "expected a JSON object, but got [1,2]"),
        (b"\n" + b"[" * 500, 0, "nested at most 256 deep, but got more on line 2"),
        (b"{}", 1, "expected model_type to be a type that kvq knows, but got nothing"),
        (b"\x08\0\0\0", 0, "but got a null byte at offset 1"),
    ],
    ids=["empty", "comma", "comment", "fence", "encoding", "list", "deep", "no fields", "binary"],
)
def test_files_that_are_no_config(contents, line, message, tmp_path):
    (tmp_path / "config.json").write_bytes(contents)
    error = refusal(tmp_path)
    assert message in error.message
    assert error.line == line


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_lora_rank": 512}, "got 512: this type has no latent attention, as deepseek_v3 has"),
        ({"is_encoder_decoder": True}, "plans only causal self-attention"),
        ({"architectures": ["BertForMaskedLM"]}, "architectures[0] to be a decoder"),
        ({"alibi": True}, "no ALiBi or position bias"),
        ({"is_causal": False}, "plans only causal self-attention"),
        ({"position_embedding_type": "relative_key"}, "no ALiBi or position bias"),
        ({"num_kv_shared_layers": 15}, "got 15: the code of llama ignores it"),
        ({"v_head_dim": 64}, "v_head_dim to be unset or 128, but got 64"),
        ({"num_attention_heads": "32"}, 'an integer from 1 to 65536, but got "32"'),
        ({"num_attention_heads": None}, "an integer from 1 to 65536, but got null"),
        ({"num_hidden_layers": 2.5}, "an integer from 1 to 4096, but got 2.5"),
        ({"num_key_value_heads": 5}, "a divisor of the 32 query heads, but got 5"),
        ({"hidden_size": 4100}, "a multiple of the 32 query heads, but got 4100"),
        ({"head_dim": 80}, "a head size that is a multiple of 32"),
        (MINISTRAL | {"layer_types": ["mlp"]}, 'of 32 layers, but got ["mlp"]: it has 1'),
        ({"layer_types": "full_attention"}, "layer_types to be a list"),
        (MINISTRAL | {"layer_types": ["mamba"] * 32}, "no layer has a cache"),
        ({"model_type": "gemma2", "sliding_window": None}, "got null: some layers are sliding"),
        ({"layer_types": ["sliding_attention"] * 32}, "the code of llama ignores it"),
        ({"sliding_window": 64}, "sliding_window to be unset, but got 64: the code of llama"),
        ({"model_type": "gpt2", "num_key_value_heads": 32, "n_layer": 3}, "equal to num_hidden"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*x"}, "M, E, - and *"),
        ({"model_type": "gpt_neo", "attention_types": [["local", 32]]}, "a pair such as"),
        ({"model_type": "llama4_text"}, "got its default, 8192: kvq has sliding windows, but no"),
        ({"model_type": "llava"}, "text_config to be the language model's config"),
        ({"model_type": "gemma4_text", "per_layer_config": {"32": {}}}, "the layers are 0 to 31"),
        ({"text_config": []}, "text_config to be an object, but got []"),
        ({"model_type": "gemma2", "attn_logit_softcapping": -1}, "a positive number, but got -1"),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 1e300}, "it is beyond f32"),
        ({"num_hidden_layers": 2.0**63}, "num_hidden_layers to be an integer from 1 to 4096"),
        ({"num_hidden_layers": math.nan}, "from 1 to 4096, but got NaN"),
        ({"attention_bias": "false"}, 'attention_bias to be true or false, but got "false"'),
        ({"torch_dtype": "float32"}, 'but got "float32": choose one with --dtype'),
    ],
)
def test_refused_fields(fields, message):
    error = refusal(LLAMA_3_1_8B | fields, "ultraquant_4bit")
    assert message in error.message
    assert error.line > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 0}, "--tp to be a divisor of the model's 48 query heads, but got '0'"),
        ({"tp": 32}, "--tp to be a divisor of the model's 48 query heads, but got '32'"),
        ({"tp": 12}, "--tp to be a divisor or a multiple of the model's 8 KV heads, but got '12'"),
        ({"skip_layers": [3, 62]}, "layers from 0 to 61 with commas between, but got '3,62'"),
        ({"memory": "40,5GB"}, "MiB, GiB or TiB, but got '40,5GB'"),
        ({"memory": -1}, "--memory to be from 1 byte"),
        ({"like": "lama"}, "--like to be a model type that kvq serves, such as llama or qwen3"),
        ({"like": "bloom"}, "but got 'bloom': it adds ALiBi"),
        ({"context": 0}, "--context to be at least 1, but got '0'"),
        ({"context": 2**63 - 1}, "--context to be short enough"),
        ({"block_size": 0}, "block_size"),
        ({"max_query_len": 1, "raw_chunk": True}, "above 1 with --raw-chunk"),
        ({"preset": None}, "expected --preset, or --key and --value"),
    ],
)
def test_refused_options(options, message):
    assert message in refusal(MINIMAX_M2_5, **options).message


# Clears the screen, sets the title, starts a line, and turns the text around.
CONTROLS = "\x1b[2J\x1b]0;title\x07\r\n\x7f\x9b\u202e"


def assert_is_text(text):
    assert all(character.isprintable() for character in text.replace("\n", ""))


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_control_codes_in_a_models_name_stay_text(ensure_ascii, tmp_path):
    config = LLAMA_3_1_8B | {"model_type": f"é{CONTROLS}x"}
    (tmp_path / "config.json").write_text(json.dumps(config, ensure_ascii=ensure_ascii), "utf-8")
    command = [KVQ_COMPILE, f"--model={tmp_path}", "--preset=fp8"]
    refused, report, index = (
        subprocess.run([*command, *flags], capture_output=True, check=False)
        for flags in (
            ["--emit=report"],
            ["--emit=report", "--like=llama"],
            ["--emit=plan", "--like=llama"],
        )
    )
    assert b"expected model_type to be a type that kvq knows" in refused.stderr
    assert report.stdout.decode().startswith("é\\u001b[2j")
    assert "x: 32 layers" in report.stdout.decode().splitlines()[0]
    assert json.loads(index.stdout)["model_type"] == config["model_type"].lower()
    for output in (refused.stderr, report.stdout, index.stdout):
        assert_is_text(output.decode())


@pytest.mark.parametrize(
    "text",
    [
        f'{{"model_type": "{CONTROLS}"}}',
        json.dumps({"model_type": "gemma4_text", "per_layer_config": {CONTROLS: {}}}),
        json.dumps(LLAMA_3_1_8B | {"dtype": CONTROLS}, ensure_ascii=False),
        json.dumps(LLAMA_3_1_8B | {"dtype": "é" * 99}),
        json.dumps([CONTROLS]),
    ],
    ids=["syntax", "key", "value", "long", "root"],
)
def test_an_error_quotes_a_config_as_text(text, tmp_path):
    (tmp_path / "config.json").write_text(text, "utf-8")
    with pytest.raises(CompileError) as caught:
        plan(tmp_path, "fp8")
    assert_is_text(str(caught.value))
    assert "\ufffd" not in str(caught.value)


def test_what_is_no_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "config.json': No such file or directory" in refusal("models/config.json").message
    with pytest.raises(ImportError, match=r"'owner/name' is no file or folder.* huggingface_hub"):
        plan("owner/name", TURBOQUANT)
    with pytest.raises(ValueError, match="expected a hub name with revision='main'"):
        plan(QWEN3_8, TURBOQUANT, revision="main")
    with pytest.raises(TypeError, match="or a config, got int"):
        plan(7, TURBOQUANT)
