"""An engine serves a tiny DeepSeek-V3 from 4-bit latents, as Transformers does with them."""

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.v1.attention.backends.mla.triton_mla import TritonMLAImpl

import kvq.torch
from Hosts.paged_testing import on_kvq, small_deepseek
from kvq.transformers import PagedCache
from kvq.vllm.latent import FORMAT, KvqLatentImpl
from VLLM import vllm_testing as testing

CHUNK, NEW_TOKENS = 48, 5
# It spans two blocks, and three steps. Whichever token follows has been seen, and so has a draft.
PROMPT = [*range(1, 9), *range(8, 0, -1)] * 7


def start(folder, cache_type, **options):
    testing.load_plugins_as_on_an_mi355x()
    options = testing.engine_options(
        folder,
        layers=2,
        load_format="auto",
        kv_cache_dtype=cache_type,
        dtype="float16",
        block_size=None,
        max_num_batched_tokens=CHUNK,
        max_model_len=128,
        **options,
    )
    stock = small_deepseek(256, 64).half().float()
    stock.save_pretrained(folder)
    return LLM(**options), stock


def impls_of(engine):
    layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {type(layer.impl) for layer in layers}


def log_probabilities(stock, generated):
    """Of each generated token, with the chunks that the engine has."""
    model = on_kvq(stock)
    cache = PagedCache(model.config, FORMAT)
    steps = [*torch.tensor(PROMPT).split(CHUNK), *torch.tensor(generated[:-1]).split(1)]
    logits = torch.stack([model(step[None], cache=cache).logits[0, -1] for step in steps])
    return logits[-len(generated) :].log_softmax(-1)


@pytest.mark.parametrize("drafts", [0, 2])
def test_an_engine_prefills_in_chunks_decodes_and_verifies(tmp_path, triton_on_the_cpu, drafts):
    speculation = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 1}
    sampling = SamplingParams(
        temperature=0,
        max_tokens=NEW_TOKENS,
        allowed_token_ids=[*range(1, 9)],
        logprobs=20,
        detokenize=False,
    )
    with kvq.torch.emulate("gfx950"):
        options = {"speculative_config": speculation} if drafts else {}
        engine, stock = start(tmp_path, "kvq_4bit_mla", **options)
        result = engine.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    assert impls_of(engine) == {KvqLatentImpl}
    output = result[0].outputs[0]
    expected = log_probabilities(stock, list(output.token_ids))
    errors = [
        entry.logprob - float(row[token])
        for row, listed in zip(expected, output.logprobs, strict=True)
        for token, entry in listed.items()
    ]
    # In f16, a few latents round to other codes than they do in f32.
    assert torch.tensor(errors).square().mean().sqrt() <= 0.02 * expected.std()


def test_any_other_cache_type_is_vllms_own(tmp_path, triton_on_the_cpu):
    assert impls_of(start(tmp_path, "auto")[0]) == {TritonMLAImpl}


def test_batch_invariance_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("kvq.vllm.latent.envs", type("Envs", (), {"VLLM_BATCH_INVARIANT": True}))
    with pytest.raises(ValueError, match="plain MLA with kvq_4bit_mla, got batch invariance"):
        start(tmp_path, "kvq_4bit_mla")
