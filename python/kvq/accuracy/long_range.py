"""Plants facts in a long text, and asks for them at its end."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvq.accuracy.cases import Case
from kvq.accuracy.prompt import LayerRows, Prompt, Sides
from kvq.accuracy.scores import STOCK, Recall
from kvq.transformers import PagedCache, commands
from kvq.transformers.layer import PagedLayer

_OWNERS = (
    *("baker", "sailor", "judge", "farmer", "painter", "doctor", "miller", "tailor"),
    *("captain", "teacher", "hunter", "poet", "banker", "soldier", "merchant", "singer"),
)
# Facts, and the tokens that count as far back, lie in this first share of the prompt.
_FAR_SHARE = 0.75
# Attention sinks, which some formats keep raw.
_SKIPPED_TOKENS = 4


@dataclass(frozen=True)
class Haystack:
    prompt: torch.Tensor
    # Each question with its answer, and where each answer lies among those tokens.
    quiz: torch.Tensor
    answers: list[slice]


def plant_facts(
    tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int], count: int, length: int
) -> list[Haystack]:
    """Each takes `length` tokens with its quiz."""
    first = commands.first_tokens(tokenizer)
    windows = commands.spread_windows(tokens, count, length - 1, first).tolist()
    return [_plant(tokenizer, window, random.Random(seed)) for seed, window in enumerate(windows)]


def _plant(tokenizer: PreTrainedTokenizerBase, text: list[int], rng: random.Random) -> Haystack:
    facts = []
    for owner in _OWNERS:
        question = f"\nThe secret code of the {owner} is"
        whole = commands.encode(tokenizer, f"{question} {rng.randrange(10**4, 10**5)}")
        end = commands.encode(tokenizer, ".\n")
        facts.append((whole + end, len(commands.encode(tokenizer, question)), len(whole)))
    size = sum(len(fact) for fact, _, _ in facts)
    if len(text) < 4 * size:
        raise ValueError(f"expected --long-range of at least {4 * size} tokens, got {len(text)}")
    prompt = text[: len(text) - 2 * size]
    gap = (int(_FAR_SHARE * (len(prompt) + size)) - size) // len(facts)
    for index, (fact, _, _) in reversed(list(enumerate(facts, 1))):
        prompt[index * gap : index * gap] = fact
    quiz: list[int] = []
    answers = []
    for fact, start, stop in rng.sample(facts, len(facts)):
        answers.append(slice(len(quiz) + start, len(quiz) + stop))
        quiz += fact
    return Haystack(torch.tensor(prompt), torch.tensor(quiz), answers)


def _found(logits: torch.Tensor, haystack: Haystack) -> list[bool]:
    """Whether greedy decoding would give each answer."""
    guesses = logits.argmax(-1).cpu().roll(1)
    return [torch.equal(guesses[answer], haystack.quiz[answer]) for answer in haystack.answers]


def _full_layers(cache: PagedCache) -> dict[int, PagedLayer]:
    """Sliding layers hold no far tokens."""
    layers = enumerate(cache.layers)
    found = {i: each for i, each in layers if isinstance(each, PagedLayer) and not each.is_sliding}
    if not found:
        raise ValueError("expected a layer of full attention for --long-range, got sliding ones")
    return found


def _read_back(layer: PagedLayer, exact: LayerRows) -> Sides:
    count, first = exact.key.shape[2], layer.format.raw_first
    packed = torch.arange(min(first, count), count, device=exact.key.device)
    slots = layer.allocator.slots_of(0, packed)
    decoded = layer.load(slots, packed.int(), exact.key.shape[3], exact.value.shape[3])
    key, value = (
        torch.cat([raw[:, :, :first], rows.transpose(0, 1)[None].to(raw.dtype)], dim=2)
        for raw, rows in zip((exact.key, exact.value), decoded, strict=True)
    )
    return key, value


def _far_error(query: torch.Tensor, exact: LayerRows, cached: Sides) -> torch.Tensor:
    """For each row of the query, the mean over its heads."""
    far = slice(_SKIPPED_TOKENS, int(_FAR_SHARE * exact.key.shape[2]))
    actual, expected = (
        torch.nn.functional.scaled_dot_product_attention(
            query.float(),
            *(side[:, :, far].float() for side in sides),
            scale=getattr(exact.weights.module, "scaling", None),
            enable_gqa=True,
        )
        for sides in (cached, (exact.key, exact.value))
    )
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean((0, 1))


@torch.inference_mode()  # type: ignore[untyped-decorator]
def recall(
    model: PreTrainedModel, haystack: Haystack, cases: Sequence[Case]
) -> Iterator[tuple[str, list[Recall]]]:
    """The quiz reads the prompt as kvq stores and loads it, and itself unquantized."""
    prompt = Prompt(model, haystack.prompt)
    found = _found(prompt.stock_logits(haystack.quiz), haystack)
    yield STOCK, [Recall(each, 0, 16) for each in found]
    asking = [answer.start - 1 for answer in haystack.answers]
    queries = {index: query[:, :, asking] for index, query in prompt.queries.items()}
    for case in cases:
        layers = _full_layers(prompt.cached_as(case))
        cached = {index: _read_back(layer, prompt.rows[index]) for index, layer in layers.items()}
        errors = [_far_error(queries[i], prompt.rows[i], sides) for i, sides in cached.items()]
        elements = sum(side.numel() for sides in cached.values() for side in sides)
        bits = 8 * sum(layer.nbytes for layer in layers.values()) / elements
        found = _found(prompt.stock_logits(haystack.quiz, cached), haystack)
        facts = zip(found, torch.stack(errors).mean(0).tolist(), strict=True)
        yield case.name, [Recall(*fact, bits) for fact in facts]
