"""The pages that need PyTorch, and what their examples print."""

import re

import pytest
import torch

from Docs.reader import Reader
from kvq import reference


@pytest.fixture
def reader(monkeypatch, tmp_path):
    return Reader(monkeypatch, tmp_path)


def test_from_pytorch_to_iree(reader):
    reader.follow("pytorch").follow("torch-mlir")
    assert "kvq.paged_attention" in reader.names["program"]
    imported, fused = reader.output.split("Fused:")
    assert imported.count("kvq.rotate ") == 4
    assert "kvq.rotate" not in fused

    reader.follow("iree")
    assert b"kvq_paged_attention_1_decode" in reader.names["vmfb"]


def test_a_model_in_iree_gives_the_stock_tokens(reader):
    names = reader.follow("iree-models").names
    for prompt, tokens in zip(names["prompts"], names["answers"], strict=True):
        stock = names["model"].generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        assert tokens == stock[0, len(prompt) :].tolist()
    assert "Paris" in names["tokenizer"].decode(names["answers"][0])


def test_transformers(reader):
    names = reader.follow("transformers").names
    tokenizer = names["AutoTokenizer"].from_pretrained(names["name"])
    assert "Paris" in tokenizer.decode(names["output"][0])
    assert "Paris" in reader.output
    # In each of 30 layers and 3 heads: 36 raw tokens for two sequences, and blocks of 16 slots.
    cache_bytes = int(re.search(r"([\d,]+) bytes", reader.output)[1].replace(",", ""))
    assert (cache_bytes - 30 * 3 * 2 * 36 * 256) % (30 * 3 * 16 * 70) == 0


def test_calibration(reader):
    names = reader.follow("calibration").names
    assert names["tuned"].format.rope == "halves"
    assert names["table"].shape == (256, 64)


def test_models_and_two_ranks(reader, tmp_path):
    reader.follow("models")
    assert len(list(tmp_path.glob("gpt-oss/*-decode/manifest.json"))) == 4
    lines = re.findall(r"rank (\d), (\w+): relative difference (\S+)", reader.output)
    errors = {(int(rank), way): float(error) for rank, way, error in lines}
    for rank in (0, 1):
        assert errors[rank, "heads"] == errors[rank, "blocks"] == 0
        assert errors[rank, "sequences"] <= reference.attention_bound()
