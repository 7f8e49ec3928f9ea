"""Times attention and `model.generate` on the cpu, and rewrites the tables of docs/cpu.md."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, QuantizedCache

from cpu.attention import Shape, measure
from generation import Conversation
from kvq.paths import ROOT
from kvq.transformers import PagedCache
from pages import judged, rewrite, table

PAGE = ROOT / "docs" / "cpu.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESETS = ("turboquant_4bit_nc", "kvq_4bit")
DECODES = (
    Shape(32, 8, 128, 8192),
    Shape(32, 8, 128, 32768),
    Shape(32, 8, 128, 8192, batch=4),
    Shape(32, 32, 128, 8192),
    Shape(9, 3, 64, 8192),
)
PREFILLS = (Shape(32, 8, 128, 2048, is_prefill=True), Shape(9, 3, 64, 4096, is_prefill=True))
# The least speed over the peer's.
DECODE_TARGET, PREFILL_TARGET, GENERATION_TARGET = 1.5, 0.6, 1.0
# For each thread, of one thread's speed.
THREAD_TARGET = 0.85
# A shared machine can be busy for all the seconds that one shape takes.
PASSES = 3


def _attention_rows(pipeline_options: str) -> Iterator[list[str]]:
    threads = torch.get_num_threads()
    shapes = (*DECODES, *PREFILLS)
    passes = [{shape: measure(shape, pipeline_options) for shape in shapes} for _ in range(PASSES)]
    for shape in shapes:
        seconds = {name: min(each[shape][name] for each in passes) for name in passes[0][shape]}
        peer = min(seconds["bf16"], seconds["f32"]) / seconds["kvq"]
        scaling = seconds["one thread"] / seconds["kvq"]
        yield [
            f"{'Prefill' if shape.is_prefill else 'Decode'}, {shape}",
            *(f"{1e3 * seconds[name]:.2f}" for name in ("kvq", "bf16", "f32", "read")),
            judged(peer, PREFILL_TARGET if shape.is_prefill else DECODE_TARGET),
            judged(scaling, THREAD_TARGET * threads if threads == 2 else 0),
        ]


def _generation_rows(dtype: torch.dtype) -> Iterator[list[str]]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    config = model.config
    prompt = torch.randint(config.vocab_size, (1, 4096), generator=torch.manual_seed(0))

    def start(text: torch.Tensor) -> dict[str, Conversation]:
        caches = {
            "Default": ("sdpa", DynamicCache(config=config)),
            "`QuantizedCache`, 4 bits": ("sdpa", QuantizedCache("quanto", config, nbits=4)),
            **{f"`{preset}`": ("kvq", PagedCache(config, preset)) for preset in PRESETS},
        }
        return {name: Conversation(model, *each, text) for name, each in caches.items()}

    # This compiles the kernels.
    for conversation in start(prompt[:, :64]).values():
        conversation.generate(1)
    conversations = start(prompt)
    prompts = {name: each.generate(1)[0] for name, each in conversations.items()}
    turns = [{name: each.generate(4)[1] for name, each in conversations.items()} for _ in range(12)]
    for name, seconds in prompts.items():
        ratio = median(turn["Default"] / turn[name] for turn in turns)
        yield [
            f"{name}, {str(dtype).removeprefix('torch.')}",
            f"{seconds:.1f}",
            f"{1 / median(turn[name] for turn in turns):.1f}",
            judged(ratio, GENERATION_TARGET if name.strip("`") in PRESETS else 0),
        ]


def _shown(rows: Iterator[list[str]]) -> Iterator[list[str]]:
    for row in rows:
        print(*row, sep=" | ", flush=True)
        yield row


def _describe_machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return table(
        ["Processor", "PyTorch's vectors", "Threads", "PyTorch", "Transformers"],
        [
            [
                found[1] if found else "Unknown",
                torch.backends.cpu.get_cpu_capability(),
                str(torch.get_num_threads()),
                torch.__version__,
                transformers.__version__,
            ]
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark-cpu", description=__doc__)
    parser.add_argument("--vectors", help="time only attention, with these, and leave the page")
    vectors = parser.parse_args().vectors
    header = ["Shape", "kvq, ms", "PyTorch bf16", "PyTorch f32", "Plain read"]
    header += ["Speed over PyTorch's", "Over one thread's"]
    attention = table(header, _shown(_attention_rows(f"vectors={vectors}" if vectors else "")))
    if vectors:
        return
    rows = (row for dtype in (torch.float32, torch.bfloat16) for row in _generation_rows(dtype))
    header = ["Cache and model", "Prompt, s", "Tokens a second", "Over the default's"]
    tables = {"attention": attention, "generation": table(header, _shown(rows))}
    if missed := rewrite(PAGE, tables | {"machine": _describe_machine()}):
        sys.exit(f"no longer met: {', '.join(missed)}")


if __name__ == "__main__":
    main()
