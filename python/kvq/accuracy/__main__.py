"""Measures perplexity, KL divergence and top-1 agreement of a model on kvq's caches."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from kvq import CompileError, KvqError, models
from kvq.accuracy import cases, report
from kvq.accuracy.long_range import Haystack, plant_facts, recall
from kvq.accuracy.measure import measure
from kvq.accuracy.scores import STOCK
from kvq.calibration import Calibration
from kvq.formats import PRESETS
from kvq.saving import replacing
from kvq.transformers import commands
from kvq.transformers.commands import at_least

_SCORES, _REPORT, _HEAT_MAP, _FACTS = "scores.json", "report.md", "heat-map.png", "facts.json"
_OUTPUTS = (_SCORES, _REPORT, _HEAT_MAP, _FACTS)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m kvq.accuracy", description=__doc__)
    commands.add_model_options(parser)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--windows", type=at_least(2), default=16, help="passages to score (default: 16)")
    add("--window-tokens", type=at_least(1), default=128, help="tokens in each (default: 128)")
    add("--prompt-tokens", type=at_least(0), default=0, help="cached before each (default: 0)")
    add("--calibration", type=Path, help="a file of python -m kvq.calibrate")
    add("--formats", type=Path, help="a JSON file of your own formats, in place of the grid")
    add(
        "--long-range",
        type=at_least(1),
        nargs="?",
        const=0,
        metavar="TOKENS",
        help="also ask for facts planted in a text of this length (default: the model's longest)",
    )
    add("--haystacks", type=at_least(1), default=4, help="such texts (default: 4)")
    add("-o", "--output", type=Path, default=Path("accuracy"), help="folder (default: accuracy)")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose(
        "--preset",
        action="append",
        default=[],
        type=str.lower,
        choices=PRESETS,
        help="in place of the grid; repeatable",
    )
    choose("--findings", action="store_true", help="also test AMD's findings")
    return parser.parse_args(arguments)


def _load(options: argparse.Namespace) -> tuple[PreTrainedModel, torch.Tensor, list[Haystack]]:
    commands.check_device(options.device)
    text = options.text.read_text(encoding="utf-8-sig")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens, first = commands.encode(tokenizer, text), commands.first_tokens(tokenizer)
    length = options.prompt_tokens + options.window_tokens
    windows = commands.spread_windows(tokens, options.windows, length, first)
    longest = models.context_of(AutoConfig.from_pretrained(options.model).get_text_config())
    lengths = {"--window-tokens, with --prompt-tokens,": length, "--long-range": options.long_range}
    for name, asked in lengths.items():
        if (asked or 0) > longest:
            raise ValueError(f"expected {name} of at most the model's {longest}, got {asked}")
    haystacks = []
    if options.long_range is not None:
        haystacks = plant_facts(tokenizer, tokens, options.haystacks, options.long_range or longest)
    return commands.load_model(options.model, options.device), windows, haystacks


def _holds_a_study(folder: Path) -> bool:
    try:
        scores = json.loads((folder / _SCORES).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return isinstance(scores, dict) and STOCK in scores


def _check_output(folder: Path, inputs: Iterable[Path | None]) -> None:
    """The user chose only the folder, so a study replaces nothing but an earlier study's files."""
    read = {path.resolve() for path in inputs if path}
    for path in (folder / name for name in _OUTPUTS):
        if path.exists() and (path.resolve() in read or not _holds_a_study(folder)):
            raise ValueError(
                f"cannot replace '{path}': expected an earlier study's output, got another file; "
                "move it, or choose another folder with -o"
            )


def _collect(
    passages: Sequence[Any],
    run: Callable[[Any], Iterator[tuple[str, list[Any]]]],
    passes: int,
    path: Path,
) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {}
    with tqdm(total=len(passages) * passes, unit="pass") as progress:
        for passage in passages:
            for name, found in run(passage):
                results.setdefault(name, []).extend(found)
                progress.update()
            # A study can take hours, and an interrupted one keeps its whole passages.
            with replacing(path) as draft:
                draft.write_text(json.dumps(results, default=asdict))
    return results


def _study(options: argparse.Namespace) -> None:
    _check_output(options.output, (options.text, options.formats, options.calibration))
    comparisons = cases.findings() if options.findings else []
    chosen = list(map(cases.preset, options.preset))
    chosen += cases.read(options.formats) if options.formats else []
    has_grid = options.findings or not chosen
    chosen += [*(cases.grid() if has_grid else []), *(each.case for each in comparisons)]
    chosen = cases.settled(chosen, options.calibration and Calibration.load(options.calibration))
    model, windows, haystacks = _load(options)
    options.output.mkdir(parents=True, exist_ok=True)

    def score(window: torch.Tensor) -> Iterator[tuple[str, list[Any]]]:
        return ((n, [each]) for n, each in measure(model, window, chosen, options.prompt_tokens))

    passes = len(chosen) + 1
    scores = _collect(windows, score, passes, options.output / _SCORES)
    size = f"{options.windows} windows of {options.window_tokens} tokens"
    size += f", each after a prompt of {options.prompt_tokens}" * bool(options.prompt_tokens)
    subject = f"{report.code_span(options.model)} on {report.code_span(options.text.name)}"
    sections = [
        f"{subject}: {size}. ± is a standard error over windows.",
        report.case_table(scores),
        *([report.comparison_table(scores, comparisons)] if comparisons else []),
    ]
    if haystacks:
        path = options.output / _FACTS
        facts = _collect(haystacks, lambda each: recall(model, each, chosen), passes, path)
        length = len(haystacks[0].prompt) + len(haystacks[0].quiz)
        sections += [
            f"{len(facts[STOCK])} facts in texts of {length} tokens, with 95% intervals.",
            report.recall_table(facts),
        ]
    text = "\n\n".join(sections)
    print(text)
    with replacing(options.output / _REPORT) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
    if has_grid:
        title = f"{Path(options.model).name}, {size}"
        with replacing(options.output / _HEAT_MAP) as draft:
            report.heat_map(scores, title, draft)
    print(f"kvq.accuracy: wrote {options.output}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    try:
        _study(options)
    except (OSError, ValueError, CompileError, KvqError) as error:
        sys.exit(f"kvq.accuracy: {error}")


if __name__ == "__main__":
    main()
