"""Measures a model's keys and values on a text, for the formats that take parameters."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

from tqdm import tqdm
from transformers import AutoTokenizer

from kvq import models
from kvq.calibrate import calibrate
from kvq.calibration import Calibration
from kvq.transformers import commands

# Shorter passages show too little of which tokens draw attention from afar.
_PASSAGE_TOKENS = 2048


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m kvq.calibrate", description=__doc__)
    commands.add_model_options(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, help="the file to write")
    add("--text", type=Path, help="a UTF-8 text file (default: Python's own help texts)")
    add("--tokens", type=commands.at_least(64), default=4096, help="to read (default: 4096)")
    return parser.parse_args(arguments)


def _check_output(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"cannot write '{path}': expected the folder '{path.parent}', got none")
    try:
        if path.exists():
            Calibration.load(path)
    except (OSError, ValueError):
        raise ValueError(
            f"cannot replace '{path}': expected an earlier calibration, got another file"
        ) from None


def _run(options: argparse.Namespace) -> None:
    commands.check_device(options.device)
    _check_output(options.output)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = commands.encode(tokenizer, text)
    if len(tokens) < options.tokens:
        raise ValueError(
            f"expected a text of at least {options.tokens} tokens, got {len(tokens)}; "
            "--tokens asks for fewer"
        )
    model = commands.load_model(options.model, options.device)
    longest = min(_PASSAGE_TOKENS, models.context_of(model.config.get_text_config()))
    count = -(-options.tokens // longest)
    first = commands.first_tokens(tokenizer)
    passages = commands.spread_windows(tokens, count, options.tokens // count - 1, first)
    calibration = calibrate(model, tqdm(passages, unit="passage"))
    calibration.save(options.output)
    if unknown := [i for i, layer in calibration.layers.items() if layer.key.mean is None]:
        print(
            f"kvq.calibrate: the keys of layers {unknown} turn in a way that kvq cannot follow, "
            "so they keep their mean",
            file=sys.stderr,
        )
    print(f"kvq.calibrate: wrote {options.output}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    try:
        _run(options)
    except (OSError, ValueError) as error:
        sys.exit(f"kvq.calibrate: {error}")


if __name__ == "__main__":
    main()
