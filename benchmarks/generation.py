"""Times `model.generate` on a GPU with a compiled PagedCache, beside a compiled StaticCache."""

import argparse
import sys
import time
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, Cache, LlamaConfig, PreTrainedModel, StaticCache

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


class Conversation:
    """A text that one attention and one cache continue, a turn at a time."""

    def __init__(
        self, model: PreTrainedModel, attention: str, cache: Cache, prompt: torch.Tensor
    ) -> None:
        self._model, self._attention, self._cache, self._text = model, attention, cache, prompt

    def generate(self, steps: int, untimed_steps: int = 0) -> tuple[float, float]:
        """The seconds to the first token, and those of each of the last `steps`."""
        moments = [time.perf_counter()]
        count = 1 + untimed_steps + steps

        def note_time(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if tokens.shape[1] - self._text.shape[1] in (0, untimed_steps, count - 1):
                # This also waits for a GPU.
                if scores.isnan().any():
                    raise ValueError("expected logits that are numbers, got a NaN")
                moments.append(time.perf_counter())
            return scores

        self._model.set_attn_implementation(self._attention)
        self._text = self._model.generate(
            self._text,
            attention_mask=torch.ones_like(self._text),
            cache=self._cache,
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            logits_processor=[note_time],
        )
        return moments[1] - moments[0], (moments[-1] - moments[-2]) / steps


def _contenders(config: LlamaConfig, positions: int) -> Iterator[tuple[str, str, Cache]]:
    yield "`StaticCache`", "sdpa", StaticCache(config, positions)
    for preset in ("turboquant_4bit_nc", "kvq_4bit"):
        yield f"`{preset}`", "kvq", PagedCache(config, preset, max_cache_len=positions)


def main() -> None:
    argparse.ArgumentParser(prog="scripts/benchmark-generation", description=__doc__).parse_args()
    batch, tokens, steps = 8, 16384, 64
    config = LlamaConfig(**LLAMA_8B)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (batch, tokens))
    rows: list[list[str]] = []
    speeds = []
    for name, attention, cache in _contenders(model.config, tokens + 2 * steps):
        torch.compiler.reset()
        _, seconds = Conversation(model, attention, cache, prompt).generate(steps, _WARM_STEPS)
        speeds.append(batch / seconds)
        ratio = judged(speeds[-1] / speeds[0], TARGET) if rows else ""
        rows.append([name, f"{1e3 * seconds:.1f}", f"{speeds[-1]:.0f}", ratio])
        print(*rows[-1], sep=" | ", flush=True)
    device = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    header = [device, "Step, ms", "Tokens a second", f"Over `StaticCache`, for {TARGET}"]
    if missed := rewrite(PAGE, {"generation": table(header, rows)}):
        sys.exit(f"no longer met: {', '.join(missed)}")


if __name__ == "__main__":
    main()
