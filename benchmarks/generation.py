"""Times `model.generate` on a GPU with a compiled PagedCache, beside a compiled StaticCache."""

import argparse
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, StaticCache

from kvq.paths import ROOT
from kvq.transformers import PagedCache
from pages import judged, rewrite, table

PAGE = ROOT / "docs" / "transformers.md"
TARGET = 1.2
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
# These compile, and record their graphs.
_WARM_STEPS = 8


@dataclass(frozen=True)
class Contender:
    attention: str
    new_cache: Callable[[], Any]


@dataclass(frozen=True)
class Timing:
    prompt_seconds: float
    tokens_per_second: float


def time_generation(
    model: PreTrainedModel, contender: Contender, prompt: torch.Tensor, steps: int
) -> Timing:
    moments = []

    def note_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if tokens.shape[1] - prompt.shape[1] in (0, _WARM_STEPS, _WARM_STEPS + steps):
            if not scores.isfinite().any(1).all() or scores.isnan().any():
                raise ValueError("expected logits that are numbers, got a NaN")
            moments.append(time.perf_counter())
        return scores

    model.set_attn_implementation(contender.attention)
    count = _WARM_STEPS + steps + 1
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        cache=contender.new_cache(),
        min_new_tokens=count,
        max_new_tokens=count,
        do_sample=False,
        logits_processor=[note_time],
    )
    first, warm, last = moments
    return Timing(first - start, len(prompt) * steps / (last - warm))


def _contenders(config: LlamaConfig, positions: int) -> Mapping[str, Contender]:
    def paged(preset: str) -> Contender:
        return Contender("kvq", lambda: PagedCache(config, preset, max_cache_len=positions))

    return {
        "`StaticCache`": Contender("sdpa", lambda: StaticCache(config, positions)),
        **{f"`{preset}`": paged(preset) for preset in ("turboquant_4bit_nc", "kvq_4bit")},
    }


def main() -> None:
    argparse.ArgumentParser(prog="scripts/benchmark-generation", description=__doc__).parse_args()
    batch, tokens, steps = 8, 16384, 64
    config = LlamaConfig(**LLAMA_8B)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (batch, tokens))
    rows: list[list[str]] = []
    speeds = []
    for name, contender in _contenders(model.config, tokens + 2 * steps).items():
        torch.compiler.reset()
        speeds.append(time_generation(model, contender, prompt, steps).tokens_per_second)
        ratio = judged(speeds[-1] / speeds[0], TARGET) if rows else ""
        rows.append([name, f"{1e3 * batch / speeds[-1]:.1f}", f"{speeds[-1]:.0f}", ratio])
        print(*rows[-1], sep=" | ", flush=True)
    device = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    header = [device, "Step, ms", "Tokens a second", f"Over `StaticCache`, for {TARGET}"]
    if missed := rewrite(PAGE, {"generation": table(header, rows)}):
        sys.exit(f"no longer met: {', '.join(missed)}")


if __name__ == "__main__":
    main()
