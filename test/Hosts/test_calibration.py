"""Calibration, and a PagedCache with the formats that take it, on small random models."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from Hosts.paged_testing import (
    LENGTHS,
    generate,
    on_kvq,
    prompts,
    small_model,
    stock_logits,
    worst_error,
)
from Hosts.tiny_models import tiny_model
from kvq.accuracy import cases
from kvq.accuracy.cases import Case
from kvq.accuracy.measure import measure
from kvq.accuracy.scores import wilson_interval
from kvq.calibrate import calibrate, means
from kvq.calibration import Calibration
from kvq.formats import Format
from kvq.transformers import PagedCache

pytestmark = pytest.mark.usefixtures("no_gradients")
FINE = "#kvq.uniform<bits = 8>"
EIGHT_BITS = (
    f"#kvq.format<preset = kvq_4bit, key = {FINE}, value = {FINE}, raw_last = 5, layout = soa>"
)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def tokens(*shape, seed=0):
    return torch.randint(1, 128, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("kind", "changes", "pairs", "channels"),
    [
        ("llama", {}, "halves", 64),
        ("cohere", {}, "neighbours", 64),
        ("phi", {}, "halves", 32),
        ("gpt2", {}, None, 0),
    ],
)
def test_it_finds_how_keys_turn(kind, changes, pairs, channels):
    for layer in calibrate(small_model(kind, **changes), tokens(1, 64)).layers.values():
        assert layer.key.mean is not None
        found = (layer.rope.pairs, 2 * len(layer.rope.frequencies)) if layer.rope else (None, 0)
        assert found == (pairs, channels)


def test_the_values_centre_stays_among_the_rows_that_cluster():
    rows = np.random.default_rng(0).standard_normal((1000, 1, 64))
    rows[:300] *= 0.01
    rows[300:] += 1
    shares = np.full((1000, 1, 1), 1e-3)
    for bias in (0, 900):
        assert np.abs(means.densest_centre(rows + bias, shares) - bias).max() < 0.1


def test_a_key_counts_only_if_its_value_differs_from_the_output():
    query, key, value = torch.zeros(3, 1, 64, 8)
    value[0, 10] = 1
    of_keys, of_values = (each.ravel() for each in means.importances(query, key, value, 0))
    assert of_keys[10] > 50 * of_keys[9]
    assert of_values[10] == pytest.approx(of_values[9], rel=0.2)
    assert np.isfinite(means.importances(query, key, 0 * value, 0)).all()


def test_a_model_that_passes_its_mask_by_name():
    assert calibrate(tiny_model("dory"), tokens(1, 64)).layers


def test_keys_whose_turn_depends_on_the_length_keep_their_mean():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = on_kvq(small_model(rope_parameters=rope))
    cache = PagedCache(model.config, "kvq_4bit", calibration=calibrate(model, tokens(1, 64)))
    model(tokens(1, 8), cache=cache)
    assert [(each.format.key_mean, each.format.value_mean) for each in cache.layers] == [
        (False, True)
    ] * 2


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2"])
@pytest.mark.parametrize("raw_prefill", [True, False])
def test_a_padded_batch_generates_as_the_stock_model(kind, raw_prefill):
    stock = small_model(kind)
    calibration, model = calibrate(stock, tokens(2, 64)), on_kvq(stock)
    cache = PagedCache(model.config, EIGHT_BITS, calibration=calibration, raw_prefill=raw_prefill)
    sequences, logits = generate(model, cache, prompts(), 12)
    assert worst_error(logits, stock_logits(stock, sequences, LENGTHS, 12)) < 2**-5


@pytest.mark.parametrize("kind", ["zamba2", "hrm_text"])
def test_one_attention_module_serves_several_layers(kind):
    stock, text = tiny_model(kind), tokens(1, 24)
    calibration, model = calibrate(stock, tokens(2, 64)), on_kvq(stock)
    cache = PagedCache(model.config, EIGHT_BITS, calibration=calibration, raw_prefill=False)
    assert worst_error(model(text, cache=cache).logits, stock(text).logits) < 2**-5


def test_a_short_conversation_is_all_raw():
    stock = small_model()
    model = on_kvq(stock)
    lengths = [20, 3]
    cache = PagedCache(model.config, "kvq_3bit", raw_prefill=False)
    sequences, logits = generate(model, cache, prompts(lengths), 16)
    assert worst_error(logits, stock_logits(stock, sequences, lengths, 16)) < 2**-6


def test_hiding_the_last_tokens_and_pickling_keep_the_raw_ones_right():
    stock = small_model()
    model, text = on_kvq(stock), tokens(1, 30)
    cache = PagedCache(model.config, EIGHT_BITS, calibration=calibrate(stock, tokens(2, 64)))
    model(torch.cat([text[:, :20], tokens(1, 7, seed=1)], dim=1), cache=cache)
    mask = torch.tensor([[1] * 20 + [0] * 7 + [1]])
    step = {"attention_mask": mask, "position_ids": torch.tensor([[20]])}
    logits = model(text[:, 20:21], cache=pickle.loads(pickle.dumps(cache)), **step).logits
    assert worst_error(logits, stock(text[:, :21]).logits[:, -1:]) < 2**-5


def test_positions_that_do_not_count_tokens_are_refused():
    model = on_kvq(small_model())
    cache = PagedCache(model.config, "kvq_4bit", calibration=calibrate(model, tokens(1, 64)))
    with pytest.raises(
        ValueError, match=r"expected position_ids that count .*: 0 at \[0, 0\], got 5"
    ):
        model(tokens(1, 4), cache=cache, position_ids=torch.arange(5, 9)[None])


def test_each_layer_takes_its_own_format():
    model = on_kvq(small_model(num_hidden_layers=3))
    cache = PagedCache(model.config, [None, "octave_k3v3", Format.preset("fp8", "aos")])
    model(tokens(1, 4), cache=cache)
    assert [layer.blocks.shape[3] for layer in cache.layers] == [256, 60, 128]
    with pytest.raises(ValueError, match="a format for each of 3 layers, got 1"):
        PagedCache(model.config, ["fp8"])


@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2", "qwen3_next"])
def test_a_study_continues_from_the_stock_models_prompt(kind):
    model, window = small_model(kind), tokens(41)
    scores = dict(measure(model, window, [Case("plain", "f16"), Case("small", "kvq_3bit")], 30))
    losses = torch.nn.functional.cross_entropy(model(window[None]).logits[0, 30:-1], window[31:])
    assert scores["plain"].loss == pytest.approx(losses.item(), rel=1e-3)
    assert abs(scores["plain"].divergence) < 1e-5


def test_a_file_holds_all_of_it(tmp_path):
    found = calibrate(small_model(), tokens(1, 64))
    found.save(tmp_path / "file")
    loaded = Calibration.load(tmp_path / "file")
    assert (loaded.model, loaded.layers[1].rope) == (found.model, found.layers[1].rope)
    own, saved = (each.layers[1].value for each in (found, loaded))
    for name in ("mean", "variance", "weight", "covariance"):
        np.testing.assert_allclose(getattr(saved, name), getattr(own, name), rtol=1e-6)
    np.testing.assert_allclose(saved.centroids[3], own.centroids[3], rtol=1e-6)


def test_the_file_of_another_model_is_refused():
    model = on_kvq(small_model())
    calibration = calibrate(model, tokens(1, 64))
    with pytest.raises(ValueError, match="another model: expected a num_hidden_layers of 2, got 3"):
        PagedCache(small_model(num_hidden_layers=3).config, "kvq_4bit", calibration=calibration)
    model.model.layers[1].self_attn.k_proj.weight.normal_(0, 0.1)
    with pytest.raises(ValueError, match="another model: expected layer 1's key weights"):
        model(tokens(1, 4), cache=PagedCache(model.config, "kvq_4bit", calibration=calibration))


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("means")
    save_file({"a": np.zeros(1)}, tmp_path / "weights")
    save_file({}, tmp_path / "newer", {"kvq.calibration": json.dumps({"version": 2})})
    for name in ("text", "weights"):
        with pytest.raises(ValueError, match=f"{name}' to be a file of python -m kvq.calibrate"):
            Calibration.load(tmp_path / name)
    with pytest.raises(ValueError, match="to have version 1, got 2"):
        Calibration.load(tmp_path / "newer")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_formats(tmp_path, encoding):
    (tmp_path / "file").write_text('{"größe": ["fp8", null],\r\n"b": "fp8"}', encoding)
    assert cases.read(tmp_path / "file") == [Case("größe", ("fp8", None)), Case("b", "fp8")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["fp8"]', "file: expected an object of names and formats"),
        ('{"a": ["fp8", 4]}', "file: 'a', layer 1: expected a preset or a #kvq.format, got 4"),
        ('{"a": "fp9"}', "file: 'a': .*fp9"),
        ('{"a": "fp8", "a": "f16"}', "got 'a' twice"),
        ('{"a": }', "file: .*line 1 column 7"),
    ],
)
def test_a_bad_file_of_formats(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=message):
        cases.settled(cases.read(tmp_path / "file"), None)


def test_wilsons_interval():
    assert wilson_interval(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert wilson_interval(5, 10) == pytest.approx((0.2366, 0.7634), abs=1e-4)
