"""Scores a model's predictions through a kvq cache against its stock predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from kvq.accuracy.cases import Case
from kvq.accuracy.scores import STOCK, Score
from kvq.transformers import PagedCache
from kvq.transformers.attention import IMPLEMENTATION


@dataclass(frozen=True)
class Predictions:
    log_probabilities: torch.Tensor
    targets: torch.Tensor

    def score(self, stock: "Predictions") -> Score:
        own, expected = self.log_probabilities, stock.log_probabilities
        divergence = torch.nn.functional.kl_div(own, expected, reduction="none", log_target=True)
        return Score(
            loss=torch.nn.functional.nll_loss(own, self.targets).item(),
            divergence=divergence.sum(-1).mean().item(),
            agreement=(own.argmax(-1) == expected.argmax(-1)).float().mean().item(),
        )


def spread_windows(tokens: Sequence[int], count: int, length: int) -> torch.Tensor:
    """The middle of each of `count` equal parts. One more token is the last one's target."""
    part = len(tokens) // count
    if part <= length:
        raise ValueError(
            f"expected a text of at least {count * (length + 1)} tokens for {count} windows "
            f"of {length}, got {len(tokens)}"
        )
    starts = (index * part + (part - length - 1) // 2 for index in range(count))
    return torch.tensor([tokens[start : start + length + 1] for start in starts])


@torch.inference_mode()  # type: ignore[untyped-decorator]
def _predict(model: PreTrainedModel, window: torch.Tensor, cache: PagedCache | None) -> Predictions:
    # Only eager attention applies every model's soft cap and sinks.
    model.set_attn_implementation("eager" if cache is None else IMPLEMENTATION)
    window = window.to(model.device)
    logits = model(window[None, :-1], cache=cache, use_cache=cache is not None).logits[0]
    return Predictions(logits.float().log_softmax(-1), window[1:])


def measure(
    model: PreTrainedModel, window: torch.Tensor, cases: Sequence[Case]
) -> Iterator[tuple[str, Score]]:
    """Every token reads every key and value from the cache, as if decoded one at a time."""
    stock = _predict(model, window, None)
    yield STOCK, stock.score(stock)
    for case in cases:
        cache = PagedCache(
            model.config, case.format, boundary_layers=case.boundary_layers, raw_prefill=False
        )
        yield case.name, _predict(model, window, cache).score(stock)
