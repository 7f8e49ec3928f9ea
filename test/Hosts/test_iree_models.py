"""Unmodified Transformers models as IREE modules."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch

import kvq.iree
from Hosts.tiny_models import VOCABULARY, tiny_model
from kvq.iree import CompiledModel
from kvq.transformers import PagedCache

SAMPLE = ["gpt_oss", "deepseek_v3"]
PROMPTS = [list(range(3, 43)), [44, 45], [9, 8, 7]]
HEADS_OF_64 = {"num_hidden_layers": 2, "head_dim": 64}


@functools.cache
def qwen():
    """It has RoPE, and a norm of its queries and keys."""
    return tiny_model("qwen3", **HEADS_OF_64, layer_types=["full_attention"] * 2)


@functools.cache
def compiled(preset, chip):
    return kvq.iree.compile_model(qwen(), preset, chip, boundary_layers=0)


def logits_in_pytorch(model, preset):
    """Of each prompt but for its last token, and then with it."""
    model.set_attn_implementation("kvq")
    logits = []
    for prompt in PROMPTS:
        cache = PagedCache(model.config, preset, boundary_layers=0)
        for part in (prompt, [5]):
            with torch.no_grad():
                logits.append(model(torch.tensor([part]), cache=cache).logits[0, -1])
    model.set_attn_implementation("eager")
    return torch.stack(logits).unflatten(0, (-1, 2)).transpose(0, 1).float().numpy()


def logits_in_iree(model, edit=lambda inputs: None):
    lengths = np.array(list(map(len, PROMPTS)), np.int32)
    inputs = {
        "tokens": np.concatenate(PROMPTS),
        "seq_lens": lengths,
        "block_table": np.array([[4, 0, 2], [1, -1, -1], [3, -1, -1]], np.int32),
        "query_start_loc": np.append(0, lengths.cumsum()).astype(np.int32),
    }
    edit(inputs)
    # The results are dropped: the arguments themselves must change.
    caches = model.new_caches(len(PROMPTS), 5)
    first = model.functions.prefill(*inputs.values(), *caches)[-1]
    rest = inputs["seq_lens"] + 1, inputs["block_table"], *caches
    second = model.functions.decode(np.full(len(PROMPTS), 5), *rest)[-1]
    return np.stack([first.to_host(), second.to_host()])


def assert_alike(actual, expected):
    """The kernels of two chips differ by their rounding, which may flip a code."""
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < 2e-2, errors


@pytest.mark.parametrize(
    ("preset", "chip"),
    [("kvq_4bit", "cpu"), ("turboquant_4bit_nc", "gfx942"), ("kvq_4bit", "gfx950")],
)
def test_logits_are_those_of_a_paged_cache(preset, chip):
    assert_alike(logits_in_iree(compiled(preset, chip)), logits_in_pytorch(qwen(), preset))
    assert qwen().config._attn_implementation == "eager"


def test_a_type_works_or_is_refused(model_type):
    try:
        model = tiny_model(model_type)
        in_iree = kvq.iree.compile_model(model, "bf16", "cpu")
    except ValueError as error:
        if model_type in SAMPLE or "expected" not in str(error):
            raise
        pytest.skip(str(error))
    assert_alike(logits_in_iree(in_iree), logits_in_pytorch(model, "bf16"))


def test_on_a_gpu_a_step_has_no_copy_and_rope_no_launch():
    program, _ = kvq.iree.import_model(qwen(), "turboquant_4bit_nc", "gfx942", boundary_layers=0)
    assert "modeling_qwen3.py" in program
    fused = kvq.run_pipeline(program, "kvq-fuse-rows", allow_unregistered_dialects=True)
    decode = fused[fused.index("@decode") :]
    assert decode.count(" fused ") == decode.count("kvq.row_sum") == 4
    assert "tensor.concat dim(3)" not in decode
    stream = kvq.iree.compile(program, "gfx942", ["--compile-to=stream"]).decode()
    step = stream[stream.index("public @decode") :]
    assert "stream.cmd.dispatch @kvq_kernels" in step
    assert "stream.cmd.copy" not in step


def test_a_bad_token_spoils_only_its_sequence():
    def edit(inputs):
        inputs["tokens"][1] = 2**40

    model = compiled("turboquant_4bit_nc", "gfx942")
    logits = logits_in_iree(model, edit)[0]
    assert np.isnan(logits[0]).all()
    assert logits[1:].tobytes() == logits_in_iree(model)[0, 1:].tobytes()


def test_extents_that_disagree_fail_the_call():
    def edit(inputs):
        inputs["block_table"] = inputs["block_table"][:2]

    with pytest.raises(RuntimeError, match="expected dimension 0 of 'block_table' to be"):
        logits_in_iree(compiled("kvq_4bit", "cpu"), edit)


@pytest.mark.parametrize(
    ("prompts", "count", "message"),
    [
        ([[1, VOCABULARY]], 1, "expected tokens below 128 in prompt 0, got 128"),
        ([[1], []], 1, r"expected prompt 1 to be a list of tokens, got \[\]"),
        ([1, 2], 1, "expected prompt 0 to be a list of tokens, got 1"),
        ([[1] * 500], 14, "expected at most max_cache_len=512 positions for prompt 0, got 513"),
        ([[1]], 0, "expected max_new_tokens of at least 1, got 0"),
    ],
)
def test_bad_prompts_are_refused(prompts, count, message):
    with pytest.raises(ValueError, match=message):
        compiled("kvq_4bit", "cpu").generate(prompts, count)


def test_a_saved_model_runs_without_pytorch(tmp_path):
    model = compiled("kvq_4bit", "cpu")
    model.save(tmp_path / "model")
    with pytest.raises(FileExistsError, match="expected a new or empty folder"):
        model.save(tmp_path / "model")
    script = (
        f"import sys, kvq.iree; model = kvq.iree.CompiledModel.load({str(tmp_path / 'model')!r})\n"
        f"print(model.generate({PROMPTS}, 4), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == f"{model.generate(PROMPTS, 4)} False"


def test_another_module_is_refused():
    module = kvq.iree.compile("func.func @decode() { return }", "cpu")
    with pytest.raises(ValueError, match=r"expected a module of kvq\.iree\.compile_model"):
        CompiledModel(module, None)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("jamba", {}, "got a layer with a state"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "expected a model that torch.export can trace",
        ),
    ],
)
def test_refusals(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        kvq.iree.compile_model(tiny_model(kind, **changes), "bf16", "cpu")


def test_tokens_that_meet_outside_attention_are_noticed():
    model = tiny_model("llama", **HEADS_OF_64)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 9 * output.cumsum(1))
    with pytest.raises(ValueError, match="whose tokens meet only in attention"):
        kvq.iree.compile_model(model, "bf16", "cpu")
