"""Scores a model's predictions through a kvq cache against its stock predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from kvq.accuracy.cases import Case
from kvq.accuracy.prompt import Prompt
from kvq.accuracy.scores import STOCK, Score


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


@torch.inference_mode()  # type: ignore[untyped-decorator]
def measure(
    model: PreTrainedModel, window: torch.Tensor, cases: Sequence[Case], prompt_tokens: int = 0
) -> Iterator[tuple[str, Score]]:
    """Scores the window's tokens after the prompt."""
    prompt = Prompt(model, window[:prompt_tokens])
    tokens, targets = window[prompt_tokens:-1], window[prompt_tokens + 1 :].to(model.device)
    stock = Predictions(prompt.stock_logits(tokens).float().log_softmax(-1), targets)
    yield STOCK, stock.score(stock)
    for case in cases:
        logits = prompt.logits(tokens, prompt.cached_as(case))
        yield case.name, Predictions(logits.float().log_softmax(-1), targets).score(stock)
