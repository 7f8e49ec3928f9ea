"""scripts/benchmark-serving's workloads, shrunk so that they run here. No time is judged."""

import pytest

from serving import report, workloads
from serving.caches import CACHES
from VLLM import vllm_testing as testing


def test_the_workloads_give_every_figure_of_the_report(tmp_path, monkeypatch, triton_on_the_cpu):
    for name, value in {
        "_REPEATS": 1,
        "_TIMED_STEPS": 11,
        "_CONVERSATIONS": 2,
        "_ROUND_OUT": 2,
    }.items():
        monkeypatch.setattr(workloads, name, value)
    tokens, decode = workloads._Client.tokens, workloads._Client.decode_step_ms
    monkeypatch.setattr(workloads._Client, "tokens", lambda self, n: tokens(self, n // 700 + 1))
    monkeypatch.setattr(workloads._Client, "decode_step_ms", lambda self, *_: decode(self, 2, 700))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "a cpu")
    monkeypatch.setenv("VLLM_PLUGINS", "kvq")
    testing.load_plugins_as_on_an_mi355x()
    options = testing.engine_options(
        tmp_path, layers=1, max_model_len=128, compilation_config={}, model_class_overrides={}
    )
    figures = workloads.latency(CACHES["kvq"], options) | workloads.replay(CACHES["kvq"], options)

    # The prompts have 43, 49, 55 and 61 tokens, and whole blocks of 16 are kept.
    assert figures["hits"] == pytest.approx(100 * (32 + 48 + 48) / (43 + 49 + 55 + 61))
    tables = report.tables({"fp8": figures | {"replay": 2 * figures["replay"]}, "kvq": figures})
    assert tables["figures"].count("\n") == 10
    assert "| The replay's throughput over FP8's | ≥ 1.8 | 2.00 |" in tables["targets"]
    assert "over FP8's | ≤ 0.79 | 1.00 (missed) |" in tables["targets"]
