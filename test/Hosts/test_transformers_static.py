"""With a max_cache_len, decode steps plan themselves, and must equal those that the host plans."""

import copy

import pytest
import torch
from transformers import CompileConfig

from Hosts.paged_testing import generate, on_kvq, prompts, small_deepseek, small_model
from kvq.transformers import PagedCache

LIMIT = 128


def caches(model, preset="kvq_4bit", limit=LIMIT):
    return [
        PagedCache(model.config, preset, boundary_layers=0, max_cache_len=each)
        for each in (None, limit)
    ]


def assert_same(actual, expected):
    assert torch.equal(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-4)


def next_turn(sequences, inputs, more):
    tokens = torch.cat([sequences, torch.full((len(sequences), more), 9)], 1)
    mask = inputs["attention_mask"]
    mask = torch.nn.functional.pad(mask, (0, tokens.shape[1] - mask.shape[1]), value=1)
    return {"input_ids": tokens, "attention_mask": mask}


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "qwen3_next", "deepseek_v3"])
def test_two_turns_equal_the_hosts(kind):
    model = on_kvq(small_deepseek() if kind == "deepseek_v3" else small_model(kind))
    preset = "turboquant_4bit_nc" if kind == "deepseek_v3" else "kvq_4bit"
    results = []
    for cache in caches(model, preset, limit=160):
        # Far enough for a sliding window's ring to go round.
        first = generate(model, cache, prompts(), 90)
        results.append((first, generate(model, cache, next_turn(first[0], prompts(), 3), 4)))
    for actual, expected in zip(*results, strict=True):
        assert_same(actual, expected)


def test_a_sliding_layer_reserves_only_a_ring():
    model = on_kvq(small_model("gemma2"))
    cache = caches(model, limit=1024)[1]
    generate(model, cache, prompts([5]), 3)
    assert [len(layer.blocks) for layer in cache.layers] == [5, 64]


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_beam_search(kind):
    model = on_kvq(small_model(kind))
    assert_same(*(generate(model, each, prompts(), 20, num_beams=3) for each in caches(model)))


@torch.no_grad()
def test_crops_copies_and_files_between_steps(tmp_path):
    model = on_kvq(small_model())
    tokens = prompts([60])["input_ids"]
    logits = []
    for cache in caches(model):
        model(tokens[:, :40], cache=cache)
        for position in range(40, 50):
            model(tokens[:, position, None], cache=cache)
        assert cache.get_seq_length() == 50
        copied = copy.deepcopy(cache)
        copied.crop(-4)
        model(tokens[:, 46, None], cache=copied)
        copied.save(tmp_path / "cache")
        cache.load(tmp_path / "cache").batch_repeat_interleave(2)
        steps = [model(tokens[0, at:][:2, None], cache=cache).logits for at in (47, 49)]
        logits.append(torch.stack(steps))
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_an_interrupted_step_does_not_count():
    model = on_kvq(small_model())
    tokens = prompts([42])["input_ids"]
    plain, cache = caches(model)
    for each in (plain, cache):
        model(tokens[:, :40], cache=each)

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        model(tokens[:, 41:], cache=cache)
    actual, expected = (model(tokens[:, 40:41], cache=each).logits for each in (cache, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "deepseek_v3"])
def test_generate_compiles_one_whole_graph(kind):
    model = on_kvq(small_deepseek() if kind == "deepseek_v3" else small_model(kind))
    graphs = []

    def record(graph, _):
        graphs.append(graph)
        return graph.forward

    config = CompileConfig(fullgraph=True, backend=record, mode=None)
    config._compile_all_devices = True
    plain, cache = caches(model, "turboquant_4bit_nc" if kind == "deepseek_v3" else "kvq_4bit")
    torch.compiler.reset()
    actual = generate(model, cache, prompts(), 20, compile_config=config)
    assert_same(actual, generate(model, plain, prompts(), 20))
    (graph,) = graphs
    # Nothing in it reads a number back to the host.
    assert not {"item", "tolist", "nonzero"} & {str(node.target) for node in graph.graph.nodes}


def test_the_limit_is_an_error_that_loses_nothing():
    model = on_kvq(small_model())
    cache = caches(model, limit=40)[1]
    with pytest.raises(ValueError, match="at most max_cache_len=40 positions, got 41"):
        generate(model, cache, prompts(), 8)
    assert cache.get_seq_length() == 40
    with pytest.raises(ValueError, match="at most max_cache_len=8 positions, got 37"):
        generate(model, caches(model, limit=8)[1], prompts(), 1)


@torch.no_grad()
def test_a_mask_that_hides_a_cached_token_is_refused():
    model = on_kvq(small_model())
    tokens, cache = prompts([9])["input_ids"], caches(model)[1]
    model(tokens[:, :8], cache=cache)
    with pytest.raises(RuntimeError, match="a mask that shows just the cached tokens"):
        model(tokens[:, 8:], attention_mask=torch.arange(9)[None] != 3, cache=cache)
    assert cache.get_seq_length() == 8


def test_offloading_is_refused():
    with pytest.raises(ValueError, match="offloading or a max_cache_len"):
        PagedCache(small_model().config, "kvq_4bit", offloading=True, max_cache_len=8)
