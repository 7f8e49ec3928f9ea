"""Modules that know nothing of kvq, or keep their cache to themselves, through torch-mlir."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GenerationConfig
from transformers.integrations.executorch import convert_and_export_with_cache

import kvq.iree
from batch_checks import assert_within
from Hosts.host_testing import load_in_iree
from Hosts.tiny_models import tiny_model
from kvq.torch_mlir import import_program, tensors_of
from kvq.transformers import PagedCache


class Attention(torch.nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.bias = bias
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(2, 2, 40, 64).half(), persistent=False)

    def forward(self, query, key, value, positions):
        self.keys.index_copy_(2, positions, key)
        self.values.index_copy_(2, positions, value)
        distance = torch.arange(40) - positions[:, None]
        mask = distance <= 0
        if self.bias:
            mask = torch.where(mask, distance / 4, -torch.inf).half()
        return torch.nn.functional.scaled_dot_product_attention(
            query, self.keys, self.values, mask[None, None], scale=0.2, enable_gqa=True
        )


def steps():
    torch.manual_seed(0)
    for first in range(0, 21, 3):
        rows = (torch.randn(2, heads, 3, 64).half() for heads in (4, 2, 2))
        yield *rows, torch.arange(first, first + 3)


def run_steps(program, chip, module, slot_bytes):
    main = load_in_iree(kvq.iree.compile(program, chip), chip, "main")
    cache = np.zeros((6, 16, 2, slot_bytes), np.int8)
    for step in steps():
        cache, output = main(cache, *(each.numpy() for each in step))
        yield output.to_host(), module(*step).numpy()


@pytest.mark.parametrize(("chip", "bias"), [("cpu", False), ("gfx942", True)])
def test_attention_over_a_dense_cache_becomes_paged(chip, bias):
    exported = torch.export.export(Attention(bias), next(steps()))
    program = import_program(exported, recognize_attention=True)
    assert "kvq.paged_attention" in program
    for actual, expected in run_steps(program, chip, Attention(bias), 256):
        assert_within(actual, expected)


def test_irees_own_attention_is_recognized_too(monkeypatch):
    run_pipeline = kvq.run_pipeline
    monkeypatch.setattr(
        kvq, "run_pipeline", lambda text, _, **options: run_pipeline(text, "cse", **options)
    )
    dense = import_program(
        torch.export.export(Attention(), next(steps())), recognize_attention=True
    )
    monkeypatch.undo()
    to_iree = "--pass-pipeline=builtin.module(func.func(torch-iree-tm-tensor-to-linalg-ext))"
    command = [Path(sys.executable).with_name("iree-opt"), to_iree, "--mlir-print-op-generic"]
    in_iree = subprocess.check_output(command, input=dense, text=True)
    assert "iree_linalg_ext.attention" in in_iree
    program = run_pipeline(in_iree, "kvq-recognize-attention", allow_unregistered_dialects=True)
    for actual, expected in run_steps(program, "cpu", Attention(), 256):
        assert_within(actual, expected)


def test_the_paged_cache_then_takes_a_preset():
    exported = torch.export.export(Attention(), next(steps()))
    program = import_program(exported, recognize_attention=True)
    program = kvq.run_pipeline(program, "kvq-quantize-cache{preset=fp8 layout=aos hybrid=true}")
    for actual, expected in run_steps(program, "cpu", Attention(), 128):
        assert 1e-2 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.15


def test_other_attention_stays_with_a_warning_at_its_line():
    class Uncached(torch.nn.Module):
        def forward(self, rows):
            return torch.nn.functional.scaled_dot_product_attention(rows, -rows, rows)

    exported = torch.export.export(Uncached(), (torch.randn(1, 2, 5, 64).half(),))
    with pytest.warns(kvq.CompileWarning, match=r"test_dense_attention\.py:\d+.* expected"):
        assert "kvq.paged" not in import_program(exported, recognize_attention=True)


def small_llama(dtype=torch.float32):
    return tiny_model("llama", num_hidden_layers=2, head_dim=64).to(dtype)


@pytest.mark.parametrize("recognizes", [False, True])
def test_transformers_own_export(recognizes):
    model = small_llama(torch.float16)
    model.set_attn_implementation("sdpa")
    model.generation_config = GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 32},
    )
    exported = convert_and_export_with_cache(model)
    program = import_program(exported, recognize_attention=recognizes)
    assert program.count("kvq.paged_attention") == 2 * recognizes
    main = load_in_iree(kvq.iree.compile(program, "cpu"), "cpu", "main")
    state = [np.zeros(shape, dtype) for shape, dtype in argument_types(program)[:-2]]
    tokens = [3, 77, 5, 9]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    for position, token in enumerate(tokens):
        *state, logits = main(*state, np.array([[token]]), np.array([position]))
        assert_within(logits.to_host()[0], expected[position][None], 2e-2)


def arguments_of(program):
    header = re.search(r"func\.func @main\((.*?)\) ->", program)[1]
    return re.findall(r'tensor<((?:\d+x)*)(\w+)> {kvq\.name = "([^"]+)"', header)


def argument_types(program):
    dtypes = {"f16": np.float16, "i8": np.int8, "i64": np.int64}
    return [
        (tuple(map(int, shape.split("x")[:-1])), dtypes[element])
        for shape, element, _ in arguments_of(program)
    ]


class StepOnItsCache(torch.nn.Module):
    def __init__(self, model, cache):
        super().__init__()
        self.model, self.cache = model, cache

    def forward(self, tokens):
        return self.model(tokens, cache=self.cache).logits


@torch.no_grad()
def test_a_step_on_a_paged_cache():
    model = small_llama()
    model.set_attn_implementation("kvq")
    step = StepOnItsCache(model, PagedCache(model.config, "fp8", max_cache_len=32))
    step(torch.tensor([[3, 4, 5]]))
    step(torch.tensor([[6]]))
    exported = torch.export.export(step, (torch.tensor([[7]]),))
    program = import_program(exported)
    main = load_in_iree(kvq.iree.compile(program, "cpu"), "cpu", "main")
    tensors = tensors_of(exported)
    state = [tensors[name].numpy().copy() for *_, name in arguments_of(program)[:-1]]
    for token in (7, 99, 8):
        *state, logits = main(*state, np.array([[token]]))
        assert_within(logits.to_host()[0], step(torch.tensor([[token]]))[0].numpy())


@torch.no_grad()
def test_a_step_that_the_host_plans_is_refused():
    model = small_llama()
    model.set_attn_implementation("kvq")
    step = StepOnItsCache(model, PagedCache(model.config, "fp8"))
    with pytest.raises(ValueError, match="on a PagedCache with a max_cache_len"):
        torch.export.export(step, (torch.tensor([[7]]),))
