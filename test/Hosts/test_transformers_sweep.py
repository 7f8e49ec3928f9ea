"""Each causal language model type gives its stock logits through a PagedCache, or says why not.

CI runs SAMPLE, and scripts/sweep-models every type.
"""

import pytest
import torch

from Hosts.paged_testing import forced_logits, on_kvq, prompts, worst_error
from Hosts.tiny_models import tiny_fields, tiny_model
from kvq.calibrate import calibrate
from kvq.transformers import PagedCache
from kvq.transformers.layer import PagedLayer

SAMPLE = [
    "bloom",
    "deepseek_v3",
    "dory",
    "falcon_h1",
    "gemma3n_text",
    "gemma4_text",
    "inkling_text",
    "jetmoe",
    "nemotron_h",
    "qwen3_moe",
    "xlstm",
]
_QWEN4 = "qwen4 qwen4_text qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text"


def _by_type(reasons):
    return {name: reason for reason, names in reasons.items() for name in names.split()}


REFUSED = _by_type(
    {
        "attention Transformers can replace": "big_bird bloom cpmant gpt_neo gpt_neox_japanese "
        "megatron-bert mpt mvp openai-gpt prophetnet rembert roformer trocr xglm xlm",
        "which has its own kind": "minimax reformer rwkv xlnet xlstm",
        "own code reads them after caching": "diffllama doge git jetmoe",
        "expected a layer with keys and values": "falcon_mamba mamba mamba2",
        "got 'chunked_attention'": "llama4 llama4_text",
        "got 'heavily_compressed_attention'": "deepseek_v4",
        "got 'indexed_attention'": f"kolibri1_1 {_QWEN4} axk2 deepseek_v32 dots3_note "
        "dots3_note_text glm_moe_dsa hy_v4",
        "got cross-attention": "mllama",
        # Theirs differ from token to token.
        "got the argument sinks": "inkling2_text inkling2_loop_text",
        # Its own cache forgets what lies behind a window that its mask does not have.
        "got a mask with None": "moshi",
    }
)
# Without a PagedCache, these hand their attention what only its own kernels or eager code take.
REFUSED_RAW = _by_type(
    {
        "got the argument indices": "axk2 deepseek_v32 dots3_note dots3_note_text glm_moe_dsa "
        f"hy_v4 {_QWEN4}",
        "got the argument sinks": "inkling2_text inkling2_loop_text",
    }
)
# Its stock code loses count of a cache's tokens between two calls of generate.
ONE_TURN = {"recurrent_gemma"}
NOT_UNDONE = {"recurrent_gemma": "keeps them in its modules"}
NOT_STATIC = {"inkling_text": "position bias"}
# F16 rounds a key by 2^-11, and six layers with sharp attention amplify that.
BOUND = 2**-6
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def stock(model_type):
    """Every token goes to every expert, as rounding could change the choice among them."""
    fields = tiny_fields(model_type)
    fields = fields.get("text_config", fields)
    chosen = {"num_experts_per_tok": 4} if fields.get("num_experts_per_tok") == 2 else {}
    model = tiny_model(model_type, **chosen)
    if model_type == "recurrent_gemma":
        # It convolves what attention gives at padding: zeros with sdpa and kvq, but not with eager.
        model.set_attn_implementation("sdpa")
    return model


def converse(model, cache):
    """A padded batch that outgrows the window, and then a second turn with padding of its own."""
    logits, text, cache = forced_logits(model, prompts([21, 9]), cache)
    if model.config.model_type in ONE_TURN:
        return logits
    inputs = {name: torch.cat([text[name], prompts([2, 5])[name]], 1) for name in text}
    return torch.cat([logits, forced_logits(model, inputs, cache)[0]], 1)


def test_a_paged_cache_is_right_or_refused(model_type, stock):
    model = on_kvq(stock)
    if reason := REFUSED.get(model_type):
        with pytest.raises(ValueError, match=reason):
            converse(model, PagedCache(model.config, "f16"))
        return
    cache = PagedCache(model.config, "f16")
    assert worst_error(converse(model, cache), converse(stock, None)) <= BOUND
    assert all(len(layer.blocks) for layer in cache.layers if isinstance(layer, PagedLayer))


@pytest.mark.parametrize("lengths", [[21], [21, 9]], ids=["plain", "padded"])
def test_the_attention_without_a_paged_cache_is_right_or_refused(model_type, stock, lengths):
    inputs = prompts(lengths) | {"use_cache": False}
    if reason := REFUSED_RAW.get(model_type):
        with pytest.raises(ValueError, match=reason):
            on_kvq(stock)(**inputs)
        return
    actual, expected = (model(**inputs).logits[:, -9:] for model in (on_kvq(stock), stock))
    assert worst_error(actual, expected) <= 1e-3


@pytest.mark.parametrize("max_cache_len", [None, 64], ids=["planned", "static"])
def test_an_interrupted_pass_leaves_no_trace(model_type, stock, max_cache_len):
    if model_type in REFUSED:
        pytest.skip("a PagedCache refuses it")
    model, text = on_kvq(stock), prompts([24])["input_ids"]
    stack = max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), key=_size)

    def interrupt(*_):
        raise KeyboardInterrupt

    def step(cache, is_interrupted):
        model(text[:, :20], cache=cache)
        if is_interrupted:
            with stack[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
                model(text[:, 22:], cache=cache)
        return torch.cat([model(text[:, [at]], cache=cache).logits for at in (20, 21, 22)], 1)

    expected = step(PagedCache(model.config, "f16"), is_interrupted=False)
    cache = PagedCache(model.config, "f16", max_cache_len=max_cache_len)
    if reason := NOT_UNDONE.get(model_type) or (max_cache_len and NOT_STATIC.get(model_type)):
        with pytest.raises(ValueError, match=reason):
            step(cache, is_interrupted=True)
    else:
        assert worst_error(step(cache, is_interrupted=True), expected) <= BOUND


def test_a_calibration_serves_every_layer(model_type, stock):
    if model_type in REFUSED or getattr(stock.config.get_text_config(), "kv_lora_rank", None):
        pytest.skip("a PagedCache takes no calibration for it")
    calibration, model = calibrate(stock, prompts([40])["input_ids"]), on_kvq(stock)
    cache = PagedCache(model.config, "f16", calibration=calibration)
    model(prompts([4])["input_ids"], cache=cache)
    started = [index for index, layer in enumerate(cache.layers) if isinstance(layer, PagedLayer)]
    assert sorted(calibration.layers) == started


def _size(module):
    return sum(parameter.numel() for parameter in module.parameters())
