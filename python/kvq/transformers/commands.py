"""What `python -m kvq.calibrate` and `python -m kvq.accuracy` share."""

import argparse
from collections.abc import Callable, Sequence

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"expected at least {least}, got {text}")
        return int(text)

    return integer


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--device", type=str.lower, choices=("cpu", "cuda"), default="cpu")


def check_device(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("expected a GPU for --device cuda, but PyTorch finds none")


def load_model(name: str, device: str) -> PreTrainedModel:
    # The GPU kernels take 16-bit rows, and most CPUs multiply those slowly.
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)


def first_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Models that are trained with a first token, such as Gemma, predict badly without it."""
    return [token for token in tokenizer("").input_ids if token == tokenizer.bos_token_id][:1]


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def spread_windows(
    tokens: Sequence[int], count: int, length: int, first: Sequence[int] = ()
) -> torch.Tensor:
    """The middle of each of `count` equal parts, after `first`. Each has `length` + 1 tokens."""
    part, length = len(tokens) // count, length - len(first)
    if part <= length:
        raise ValueError(
            f"expected a text of at least {count * (length + 1)} tokens for {count} windows "
            f"of {length}, got {len(tokens)}"
        )
    starts = (index * part + (part - length - 1) // 2 for index in range(count))
    return torch.tensor([[*first, *tokens[start : start + length + 1]] for start in starts])
