"""A PagedCache is cropped, shared, reordered and interrupted."""

import pytest
import torch
from safetensors.torch import load_file

from Hosts.paged_testing import (
    WINDOW,
    forced_logits,
    generate,
    on_kvq,
    prompts,
    small_deepseek,
    small_model,
    worst_error,
)
from Hosts.tiny_models import tiny_model
from kvq.paths import ROOT
from kvq.transformers import PagedCache

# F16 rounds a key or a value by 2^-11 of itself.
BOUND = 2**-9
TEXT = prompts([90, 90])["input_ids"]


def build(kind):
    stock = small_deepseek() if kind == "deepseek_v3" else small_model(kind)
    return stock, on_kvq(stock)


def assert_goes_on(stock, model, cache, text):
    """With the tokens of `text` that the cache lacks: three at once, and then one by one."""
    past = cache.get_seq_length()
    passes = text[:, past : past + 3], *text[:, past + 3 :].split(1, dim=1)
    actual = torch.cat([model(each, cache=cache).logits for each in passes], 1)
    assert worst_error(actual, stock(text, use_cache=False).logits[:, past:]) <= BOUND


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2", "deepseek_v3"])
def test_beam_search_finds_the_stock_beams(kind):
    stock, model = build(kind)
    options = {"num_beams": 3, "num_return_sequences": 3}
    cache = PagedCache(model.config, "f16", block_size=4)
    actual, logits = generate(model, cache, prompts([21, 9]), 10, **options)
    expected, stock_logits = generate(stock, None, prompts([21, 9]), 10, **options)
    assert torch.equal(actual, expected)
    assert worst_error(logits, stock_logits) <= BOUND


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2", "deepseek_v3"])
@pytest.mark.parametrize("drafter", ["model", "prompt"])
def test_assisted_decoding_gives_the_stock_text(kind, drafter):
    stock, model = build(kind)
    options = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1}
    if drafter == "model":
        options = {"assistant_model": small_model(num_hidden_layers=1)}
    inputs = {"input_ids": torch.randperm(128)[None], "attention_mask": torch.ones(1, 128).long()}
    actual, logits = generate(model, PagedCache(model.config, "f16"), inputs, 12, **options)
    expected, stock_logits = generate(stock, None, inputs, 12)
    assert torch.equal(actual, expected)
    assert worst_error(logits, stock_logits) <= BOUND


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("dropped", [0, 1, 17, 40, 41])
def test_a_cropped_cache_goes_on_with_other_tokens(kind, dropped):
    stock, model = build(kind)
    cache = PagedCache(model.config, "f16", block_size=4)
    cache.activate_past_recording()
    for each in TEXT[:, :40].split(20, dim=1):
        model(each, cache=cache)
    cache.crop(-dropped)
    kept = max(40 - dropped, 0)
    assert cache.get_seq_length() == kept
    assert_goes_on(stock, model, cache, torch.cat([TEXT[:, :kept], TEXT[:, -6:]], 1))


def test_a_crop_beyond_what_a_window_has_kept_is_refused_and_loses_nothing():
    stock, model = build("gemma2")
    cache = PagedCache(model.config, "f16")
    model(TEXT[:, :40], cache=cache)
    with pytest.raises(ValueError, match=f"needs position {40 - 5 - WINDOW + 1} of sequence 0"):
        cache.crop(-5)
    with pytest.raises(ValueError, match="minus the number of tokens to remove, got 5"):
        cache.crop(5)
    assert_goes_on(stock, model, cache, TEXT[:, :45])


def test_repeats_share_their_prompts_blocks_and_then_differ():
    stock, model = build("llama")
    cache = PagedCache(model.config, "f16")
    model(TEXT[:1, :70], cache=cache)
    alone = cache.nbytes
    cache.batch_repeat_interleave(4)
    assert cache.nbytes == alone
    text = torch.cat([TEXT[:1, :70].expand(4, -1), TEXT[1, :20].view(4, 5)], 1)
    assert_goes_on(stock, model, cache, text)
    # Each has copied the last of the prompt's five blocks.
    assert cache.nbytes == alone * 9 // 5
    cache.batch_select_indices(torch.tensor([False, True, False, True]))
    assert_goes_on(stock, model, cache, torch.cat([text[1::2], TEXT[:, :4]], 1))


def test_raw_tokens_follow_their_sequences():
    model = on_kvq(small_model())
    caches = [PagedCache(model.config, "kvq_4bit") for _ in range(2)]
    order = torch.tensor([1, 0, 1])
    model(TEXT[:, :50], cache=caches[0])
    caches[0].reorder_cache(order)
    model(TEXT[order, :50], cache=caches[1])
    actual, expected = (model(TEXT[order, 50:51], cache=cache).logits for cache in caches)
    assert worst_error(actual, expected) <= BOUND


def test_tokens_that_a_crop_makes_recent_again_come_back_to_the_raw_cache():
    model = on_kvq(small_model())
    logits = []
    for dropped in (TEXT[:, 70:], TEXT[:, 70:].flip(1)):
        cache = PagedCache(model.config, "kvq_4bit")
        model(TEXT[:, :50], cache=cache)
        model(dropped, cache=cache)
        cache.crop(-20)
        logits.append(model(TEXT[:, 50:51], cache=cache).logits)
    assert torch.equal(*logits)


def interrupt_before(layer, model, tokens, cache, **options):
    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[layer].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(tokens, cache=cache, **options)


def build_hybrid(*layer_types):
    stock = small_model(
        "qwen3_next", num_hidden_layers=len(layer_types), layer_types=[*layer_types]
    )
    return stock, on_kvq(stock)


SANDWICH = "linear_attention", "full_attention", "linear_attention"


@pytest.mark.parametrize("layer", [1, 2])
@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("records", [False, True])
def test_an_interrupted_pass_leaves_no_trace_in_a_state(layer, count, records):
    stock, model = build_hybrid(*SANDWICH)
    cache = PagedCache(model.config, "f16")
    if records:
        cache.activate_past_recording()
    model(TEXT[:, :21], cache=cache)
    for _ in range(2):
        interrupt_before(layer, model, TEXT[:, 50:][:, :count], cache)
        assert cache.get_seq_length() == 21
    assert_goes_on(stock, model, cache, TEXT[:, :26])


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"max_cache_len": 128}], ids=["growing", "static"])
def test_an_interrupted_first_pass_is_undone(kind, options):
    stock, model = build(kind)
    cache = PagedCache(model.config, "f16", **options)
    interrupt_before(1, model, TEXT[:1, 30:60], cache)
    assert cache.get_seq_length() == 0
    assert_goes_on(stock, model, cache, TEXT[:, :5])


def test_a_model_whose_last_layer_was_cut_off_is_not_taken_for_interrupted():
    stock, model = build("llama")
    for each in (stock, model):
        each.model.layers = each.model.layers[:-1]
    cache = PagedCache(model.config, "f16")
    model(TEXT[:, :9], cache=cache)
    assert cache.get_seq_length() == 9
    assert_goes_on(stock, model, cache, torch.cat([TEXT[:, :9], TEXT[:, :5]], 1))


def test_a_first_pass_that_reached_only_a_state_is_undone():
    stock, model = build_hybrid(*SANDWICH)
    cache = PagedCache(model.config, "f16")
    interrupt_before(1, model, TEXT[:, 50:], cache)
    assert cache.get_seq_length() == 0
    assert_goes_on(stock, model, cache, TEXT[:, :5])


@pytest.mark.parametrize(
    ("call", "argument"), [("crop", -1), ("batch_repeat_interleave", 2), ("save", "never.st")]
)
def test_states_outside_the_cache_are_not_left_behind(call, argument):
    model = on_kvq(tiny_model("recurrent_gemma"))
    cache = PagedCache(model.config, "f16")
    model(TEXT[:, :9], cache=cache)
    with pytest.raises(ValueError, match="recurrent_gemma, which keeps them in its modules"):
        getattr(cache, call)(argument)


def test_a_first_pass_that_left_out_a_state_is_refused():
    _, model = build_hybrid(*SANDWICH)
    cache = PagedCache(model.config, "f16")
    interrupt_before(2, model, TEXT[:, :9], cache)
    with pytest.raises(ValueError, match="an interrupted pass has changed or left out"):
        model(TEXT[:, 9:10], cache=cache)


@pytest.mark.parametrize("layer", [1, 2])
def test_a_static_step_does_not_go_on_from_a_broken_state(layer):
    _, model = build_hybrid(*SANDWICH)
    cache = PagedCache(model.config, "f16", max_cache_len=32)
    for tokens in (TEXT[:, :9], TEXT[:, 9:10]):
        model(tokens, cache=cache)
    interrupt_before(layer, model, TEXT[:, 10:11], cache)
    with pytest.raises(RuntimeError, match="an interrupted pass has changed or left out"):
        model(TEXT[:, 10:11], cache=cache)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "deepseek_v3", "lfm2"])
def test_an_interrupted_pass_is_undone(kind):
    stock, model = build(kind)
    cache = PagedCache(model.config, "f16")
    model(TEXT[:1, :21], cache=cache)
    # The pass then has blocks to copy, which its later layers never do.
    cache.batch_repeat_interleave(2)
    interrupt_before(1, model, TEXT[:, 30:60], cache)
    assert cache.get_seq_length() == 21
    assert_goes_on(stock, model, cache, torch.cat([TEXT[:1, :21].expand(2, -1), TEXT[:, :5]], 1))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "deepseek_v3", "lfm2", "qwen3_next"])
@pytest.mark.parametrize("preset", ["kvq_4bit", "ultraquant_4bit"])
def test_a_saved_cache_goes_on_bit_for_bit(kind, preset, tmp_path):
    model, inputs = build(kind)[1], prompts([50, 7])
    cache = PagedCache(model.config, preset, boundary_layers=0)
    _, text, _ = forced_logits(model, inputs, cache)
    cache.save(tmp_path / "cache.safetensors")
    loaded = PagedCache(model.config, "bf16").load(tmp_path / "cache.safetensors")
    assert torch.equal(*(forced_logits(model, text, each, 20)[0] for each in (cache, loaded)))


def test_a_file_holds_nothing_that_was_dropped(tmp_path):
    model, saved = on_kvq(small_model()), []
    for secret in (TEXT, TEXT.flip(1)):
        cache = PagedCache(model.config, "kvq_4bit")
        model(torch.stack([TEXT[0, :40], secret[1, :40]]), cache=cache)
        model(secret[:, 40:65], cache=cache)
        cache.crop(-25)
        cache.batch_select_indices(torch.tensor([0]))
        cache.save(tmp_path / "cache.safetensors")
        saved.append(load_file(tmp_path / "cache.safetensors"))
    assert len(saved[0]["0.blocks"]) == 3
    assert all(torch.equal(tensor, saved[1][name]) for name, tensor in saved[0].items())


def test_a_file_of_version_1_goes_on():
    """It holds the first 20 positions of this text."""
    stock = small_model("gemma2", num_key_value_heads=1)
    cache = PagedCache(stock.config, "f16").load(
        ROOT / "test/Hosts/Inputs/paged-cache-1.safetensors"
    )
    assert cache.get_seq_length() == 20
    assert_goes_on(stock, on_kvq(stock), cache, TEXT[:1, :25])


def test_a_file_that_does_not_fit_is_refused_and_the_cache_is_kept(tmp_path):
    stock, model = build("llama")
    cache, path = PagedCache(model.config, "f16"), tmp_path / "cache.safetensors"
    model(TEXT[:, :9], cache=cache)
    cache.save(path)
    with pytest.raises(ValueError, match="a block_size in layer 0 of 32, got 16"):
        PagedCache(model.config, "f16", block_size=32).load(path)
    with pytest.raises(ValueError, match="model_type of 'mistral', got 'llama'"):
        PagedCache(small_model("mistral").config, "f16").load(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"a file of PagedCache\.save, got another"):
        cache.load(path)
    assert_goes_on(stock, model, cache, TEXT[:, :14])


def test_raw_tokens_are_not_read_as_another_dtype():
    model = on_kvq(small_model())
    cache = PagedCache(model.config, "kvq_4bit")
    model(TEXT[:, :9], cache=cache)
    with pytest.raises(ValueError, match=r"raw tokens of .*bf16.*, got some for .*<f16>"):
        model.half()(TEXT[:, 9:10], cache=cache)


def test_offloaded_and_loaded_caches_give_the_same_beams_on_a_gpu(gpu, tmp_path):
    model, inputs = on_kvq(small_model(), gpu, torch.float16), prompts([21], gpu)
    caches = [PagedCache(model.config, "kvq_4bit", offloading=each) for each in (False, True)]
    for cache in caches:
        model(inputs["input_ids"][:, :20], cache=cache)
    caches[1].save(tmp_path / "cache.safetensors")
    caches.append(PagedCache(model.config, "kvq_4bit").load(tmp_path / "cache.safetensors", gpu))
    for cache in caches:
        cache.batch_repeat_interleave(2)
    plain, *others = (generate(model, cache, inputs, 3, num_beams=2)[1] for cache in caches)
    assert all(torch.equal(plain, each) for each in others)
    assert {layer.blocks.device.type for layer in caches[1].layers} == {"cpu"}
