"""A trained model from the Hugging Face hub: its logits, its rows on the emulator, its accuracy."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

import kvq.accuracy.__main__ as command
import kvq.calibrate.__main__ as calibration_command
import kvq.torch
from batch_checks import assert_stored, assert_within, expected_attention
from Hosts.host_testing import load_example
from kvq import Config
from kvq.accuracy.cases import Case
from kvq.accuracy.measure import Predictions, measure
from kvq.accuracy.scores import STOCK, Score
from kvq.calibrate import calibrate
from kvq.formats import resolve
from kvq.paths import ROOT
from kvq.transformers import PagedCache
from kvq.transformers.commands import spread_windows
from kvq.transformers.layer import PagedLayer

example = load_example("generate")
TEXT = ROOT / "LICENSE"


@pytest.fixture(scope="module")
def model():
    loaded = AutoModelForCausalLM.from_pretrained(example.MODEL, dtype=torch.float32)
    return loaded.requires_grad_(False)


@pytest.fixture(scope="module")
def tokens():
    return AutoTokenizer.from_pretrained(example.MODEL)(TEXT.read_text()).input_ids


@pytest.fixture(scope="module")
def bf16_pass(model, tokens, tmp_path_factory):
    """The logits for 40 tokens through a BF16 cache, and each layer's queries, keys and values."""
    rows, attend = [], PagedLayer.attend

    def record(layer, *arguments, **options):
        rows.append([states[0].transpose(0, 1).bfloat16() for states in arguments[:3]])
        return attend(layer, *arguments, **options)

    model.set_attn_implementation("kvq")
    cache = PagedCache(model.config, "bf16", raw_prefill=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVQ_CACHE_DIR", str(tmp_path_factory.mktemp("bundles")))
        patch.setattr(PagedLayer, "attend", record)
        logits = model(torch.tensor([tokens[200:240]]), cache=cache).logits
    model.set_attn_implementation("eager")
    return logits, rows


def test_bf16_gives_the_stock_logits(model, tokens, bf16_pass):
    logits, _ = bf16_pass
    model.set_attn_implementation("eager")
    expected = model(torch.tensor([tokens[200:240]])).logits
    assert (logits - expected).norm() / expected.norm() <= 2**-8
    # Rounding may break a near tie the other way, so the best token is compared by its logit.
    chosen = expected.gather(-1, logits.argmax(-1, keepdim=True)).squeeze(-1)
    torch.testing.assert_close(chosen, expected.amax(-1), rtol=2**-8, atol=0)


@pytest.mark.parametrize("preset", ["turboquant_4bit_nc", "ultraquant_4bit"])
def test_gfx950_kernels_take_the_real_rows_of_every_layer(preset, bf16_pass):
    config = Config(preset, "soa", head_dim=64, q_heads=9, kv_heads=3, block_size=16)
    slots, table = torch.arange(40), torch.tensor([[0, 1, 2]] * 2, dtype=torch.int32)
    lengths = torch.tensor([40, 17], dtype=torch.int32)
    _, layers = bf16_pass
    assert len(layers) == 30
    for queries, key, value in layers:
        query = queries[lengths - 1]
        cache = torch.zeros(config.cache_shape(3), dtype=torch.uint8)
        with kvq.torch.emulate("gfx950"):
            torch.ops.kvq.store_(cache, key, value, slots, str(config.format))
            output = torch.ops.kvq.paged_attention(query, cache, table, lengths, str(config.format))
        rows = {"query": query, "key": key, "value": value}
        batch = {name: tensor.float().numpy() for name, tensor in rows.items()} | {
            "slot_mapping": slots.numpy(),
            "block_table": table.numpy(),
            "seq_lens": lengths.numpy(),
            "cache": cache.numpy(),
        }
        assert_stored(config, batch, np.zeros_like(batch["cache"]), batch["cache"])
        assert_within(output.double().numpy(), expected_attention(config, batch))


def test_accuracy_of_presets(model, tokens, tmp_path):
    sizes = ["--windows=2", "--window-tokens=20", f"--output={tmp_path}"]
    command.main([example.MODEL, str(TEXT), "--preset=bf16", "--preset=turboquant_4bit_nc", *sizes])
    scores = json.loads((tmp_path / "scores.json").read_text())
    model.set_attn_implementation("eager")
    losses = [model(w[None], labels=w[None]).loss.item() for w in spread_windows(tokens, 2, 20)]
    assert [score["loss"] for score in scores[STOCK]] == pytest.approx(losses, rel=1e-4)
    assert f"| {STOCK} | {math.exp(np.mean(losses)):.2f} |" in (tmp_path / "report.md").read_text()
    for plain, packed in zip(scores["bf16"], scores["turboquant_4bit_nc"], strict=True):
        assert 0 < plain["divergence"] < 1e-3 < packed["divergence"] < 1


def test_the_commands_calibrate_and_test_long_range(tmp_path):
    file = tmp_path / "calibration"
    calibration_command.main([example.MODEL, "--tokens=512", f"--output={file}"])
    presets = [f"--preset={name}" for name in ("fp8", "turboquant_4bit_nc", "kvq_4bit")]
    sizes = ["--windows=2", "--window-tokens=16", "--prompt-tokens=200", "--long-range=1200"]
    files = [f"--calibration={file}", f"--output={tmp_path}"]
    command.main([example.MODEL, str(TEXT), *presets, *sizes, "--haystacks=1", *files])

    def means(name, field):
        results = json.loads((tmp_path / name).read_text())
        return {case: np.mean([each[field] for each in results[case]]) for case in results}

    divergence, far = means("scores.json", "divergence"), means("facts.json", "far_error")
    assert divergence["kvq_4bit"] < divergence["fp8"]
    assert divergence["kvq_4bit, uncalibrated"] < divergence["turboquant_4bit_nc"]
    assert 0 < far["fp8"] < far["kvq_4bit"] < 0.7 * far["turboquant_4bit_nc"]
    assert means("facts.json", "found")[STOCK] > 0
    assert "16 facts in texts of 1200 tokens" in (tmp_path / "report.md").read_text()


def test_calibrating_replaces_only_a_calibration(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="cannot replace"):
        calibration_command.main([example.MODEL, f"--output={tmp_path / 'notes'}"])
    assert (tmp_path / "notes").read_text() == "mine"


def with_key_bias(model, norm):
    """On the slowest pair of channels, as in Qwen2.5."""
    planted = copy.deepcopy(model)
    for layer in planted.model.layers:
        attention = layer.self_attn
        bias = torch.zeros(3, 64)
        bias[:, [31, 63]] = norm / 2**0.5
        attention.k_proj.bias = torch.nn.Parameter(bias.flatten(), requires_grad=False)
    return planted


def test_a_planted_key_bias_costs_little(model, tokens, monkeypatch):
    text, turn = torch.tensor(tokens), modeling_llama.apply_rotary_pos_emb

    # As in a bfloat16 model. Otherwise even an unquantized cache would round such keys.
    def turn_and_round(*arguments):
        query, key = turn(*arguments)
        return query, key.bfloat16().float()

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", turn_and_round)

    def divergence(norm):
        planted = with_key_bias(model, norm)
        case = Case("own", "kvq_4bit", calibration=calibrate(planted, [text[1500:1800]]))
        scores = dict(measure(planted, text[:300], [case, Case("bf16", "bf16")], 235))
        # Beside such a bias, any change at all moves the model by rounding its keys another way.
        return scores["own"].divergence - scores["bf16"].divergence

    assert divergence(900) <= 1.5 * divergence(0)


def test_a_score_by_hand():
    stock, own = (
        Predictions(torch.tensor(probabilities).log(), torch.tensor([0, 1]))
        for probabilities in ([[0.75, 0.25], [0.2, 0.8]], [[0.25, 0.75], [0.2, 0.8]])
    )
    expected = {"loss": math.log(5) / 2, "divergence": math.log(3) / 4, "agreement": 0.5}
    assert vars(own.score(stock)) == pytest.approx(expected)


def test_the_findings_are_paired_by_window(monkeypatch, tmp_path, capsys):
    def measure(_, window, cases, prompt_tokens):
        yield STOCK, Score(window, 0, 1)
        for case in cases:
            slot_bytes = resolve(case.format, "soa").slot_bytes(64)
            yield case.name, Score(window, window * slot_bytes / 100, 0.5)

    monkeypatch.setattr(command, "_load", lambda _: (None, [1, 3], []))
    monkeypatch.setattr(command, "measure", measure)
    command.main(["model", "text", "--findings", f"--output={tmp_path}"])
    printed = capsys.readouterr()
    # Slots of 68 and 70 bytes.
    assert "| UltraQuant | ultraquant_4bit | K4 V4 | -0.0400 ± 0.0200 | +0.0 ± 0.0 |" in printed.out
    assert "| K4 V4 | 7.39 | +0.0 ± 0.0 | 1.4000 ± 0.7000 | 50.0 ± 0.0 |" in printed.out
    assert "100%" in printed.err
    assert imread(tmp_path / "heat-map.png").std() > 0


@pytest.fixture
def study(monkeypatch, tmp_path):
    """Runs the command on made-up scores, into `tmp_path`."""

    def measure(_, window, cases, prompt_tokens):
        for name in (STOCK, *(case.name for case in cases)):
            yield name, Score(window, 0.1, 1)

    monkeypatch.setattr(command, "_load", lambda _: (None, [1, 3], []))
    monkeypatch.setattr(command, "measure", measure)
    return lambda *arguments: command.main([*map(str, arguments), f"--output={tmp_path}"])


def test_names_stay_text_in_the_report_and_the_heat_map(study, tmp_path):
    study("lr_$a_$b", "`<b>\n# x.txt")
    report = (tmp_path / "report.md").read_text()
    assert report.startswith("`lr_$a_$b` on `` `<b>\\n# x.txt ``: 16 windows")
    assert imread(tmp_path / "heat-map.png").std() > 0


def test_a_study_replaces_only_an_earlier_study(study, tmp_path):
    report = tmp_path / "report.md"
    report.write_text("my notes")
    with pytest.raises(SystemExit, match=r"cannot replace .*report\.md"):
        study("model", "text", "--preset=fp8")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(report, "my notes")]
    report.unlink()
    for preset in ("fp8", "BF16"):
        study("model", "text", f"--preset={preset}")
    assert "| bf16 |" in report.read_text()
    with pytest.raises(SystemExit, match="cannot replace"):
        study("model", report, "--preset=fp8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "No such file.*missing.txt"),
        ([str(TEXT), "--windows=1000"], r"at least 129000 tokens for 1000 windows of 128, got \d+"),
    ],
)
def test_refusals_of_the_command(arguments, message):
    with pytest.raises(SystemExit, match=message):
        command.main([example.MODEL, *arguments])
