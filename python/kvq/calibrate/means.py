"""Chooses the means to remove. A row's error is in proportion to its distance from them."""

import numpy as np
import torch

from kvq.tensors import Array

_RECENT_TOKENS = 32
_ROUNDS = 8
# A share of the mean squared distance. Without it, one row would draw the centre onto itself.
_FLOOR = 0.02


def importances(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, skipped: int
) -> tuple[Array, Array]:
    """How much an error in each token's key, and in its value, moves the later rows' outputs.

    Both are [tokens, Hk, 1]. Tokens that draw attention from afar, such as line ends, lie far from
    the plain mean. Removing that would lengthen just those rows, and their error with them.
    """
    kv_heads, count, _ = key.shape
    tokens = torch.arange(skipped, count, device=key.device)
    rows = torch.arange(count // 4, count, 2, device=key.device)
    logits = query[:, rows].unflatten(0, (kv_heads, -1)) @ key[:, None, tokens].float().mT
    values = value[:, None, tokens].float()

    def shares_from(distance: int) -> torch.Tensor:
        weights = logits.masked_fill(tokens > rows[:, None] - distance, -torch.inf).softmax(-1)
        # A logit moves the output towards its token's value. The floor is for equal values.
        pulls = torch.cdist(weights @ values, values) + 1e-10
        squares = torch.stack([each.square().sum((1, 2)) for each in (weights * pulls, weights)])
        return squares / squares.sum(-1, keepdim=True)

    # Near tokens count less, as they may be raw, and a long context has more far ones.
    shares = 2 * shares_from(min(_RECENT_TOKENS, count // 8)) + shares_from(0)
    of_keys, of_values = np.array(shares.mT[..., None].cpu().numpy())
    return of_keys, of_values


def densest_centre(rows: Array, shares: Array) -> Array:
    """Minimizes the mean logarithm of the rows' distances, so the nearest rows count most.

    A head with nothing to say attends to values near zero. Their plain mean with all the others
    would lengthen them, and that small output would be mostly error.
    """
    centre = (shares * rows).sum(0)
    for _ in range(_ROUNDS):
        squares = np.square(rows - centre).sum(-1, keepdims=True)
        pulls = shares / (squares + _FLOOR * (shares * squares).sum(0) + 1e-30)
        centre = (pulls * rows).sum(0) / pulls.sum(0)
    return np.asarray(centre)
