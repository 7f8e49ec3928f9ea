"""Times a decode step in IREE with kvq's caches, beside the same model with a plain one."""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import iree.runtime
import ml_dtypes
import numpy as np

import kvq.iree
from kvq.paths import ROOT
from pages import rewrite, table

PAGE = ROOT / "docs" / "iree-models.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, TOKENS, STEPS = 8, 8192, 32
PLAIN, PRESETS = "StaticCache", ("bf16", "turboquant_4bit_nc")
_DTYPES = {"bf16": ml_dtypes.bfloat16, "f32": np.float32, "i64": np.int64}
_ARGUMENT = r'tensor<((?:\d+x)*)(\w+)> {kvq\.name = "([^"]+)"(, kvq\.weight)?}'


def _plain_program(model: Any) -> str:
    """Transformers' own export. IREE may update its caches in place."""
    import torch
    from transformers import GenerationConfig
    from transformers.integrations.executorch import convert_and_export_with_cache

    from kvq.torch_mlir import import_program

    sizes = {"batch_size": BATCH, "max_cache_len": TOKENS}
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=sizes
    )
    exported = convert_and_export_with_cache(model, torch.ones(BATCH, 1, dtype=torch.long))
    return import_program(exported, "decode", external_weights=True)


def compile_all(folder: Path, chip: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder.mkdir(parents=True, exist_ok=True)
    config = AutoConfig.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    described = {}
    for name in (*PRESETS, PLAIN):
        if name == PLAIN:
            program = _plain_program(model)
        else:
            program, _ = kvq.iree.import_model(model, name, chip, boundary_layers=0)
        header = re.search(r"func\.func @decode\((.*?)\) ->", program)
        assert header is not None
        arguments = re.findall(_ARGUMENT, header[1])
        program = re.sub(r'(kvq\.name = "(key|value)_cache_\d+")', r"iree.abi.consume, \1", program)
        start = time.perf_counter()
        (folder / f"{name}.vmfb").write_bytes(kvq.iree.compile(program, chip))
        seconds = time.perf_counter() - start
        described[name] = {"arguments": arguments, "bytes": len(program), "seconds": seconds}
        print(f"{name}: {len(program):,} bytes of IR, compiled in {seconds:.0f} s", flush=True)
    (folder / "modules.json").write_text(json.dumps({"chip": chip, "modules": described}))


def _random(shape: str, element: str) -> Any:
    extents = [int(each) for each in shape.split("x")[:-1]]
    # Rows repeat, which is as slow to read and far quicker to draw.
    values = np.resize(0.02 * np.random.default_rng(0).standard_normal(65537), extents)
    return values.astype(_DTYPES[element])


def _seconds_a_step(module: bytes, chip: str, name: str, arguments: list[list[str]]) -> float:
    weights, state = iree.runtime.ParameterIndex(), []
    for shape, element, tensor, is_weight in arguments:
        if is_weight:
            weights.add_buffer(tensor, _random(shape, element).reshape(-1).view(np.uint8))
        else:
            state.append(_random(shape, element))
    config = iree.runtime.Config(kvq.iree.driver(chip))
    tokens = np.arange(BATCH)
    if name == PLAIN:
        decode = kvq.iree.load_functions(module, weights, config).decode
        before, after = [], [tokens[:, None], np.array([TOKENS - 1])]
        state = state[: -len(after)]
    else:
        model = kvq.iree.CompiledModel(module, weights)
        decode, config, width = model.functions.decode, model.config, TOKENS // model.block_size
        blocks = np.arange(BATCH * width, dtype=np.int32).reshape(BATCH, width)
        before, after = [tokens, np.full(BATCH, TOKENS, np.int32), blocks], []
        state = model.new_caches(BATCH, blocks.size)
    before, state, after = (
        [iree.runtime.asdevicearray(config.device, each) for each in arrays]
        for arrays in (before, state, after)
    )
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        # A call returns once the device has finished.
        *state, logits = decode(*before, *state, *after)
        seconds.append(time.perf_counter() - start)
    if np.isnan(logits.to_host().astype(np.float32)).any():
        sys.exit(f"{name}: expected logits that are numbers, got a NaN")
    return float(np.median(seconds))


def run_all(folder: Path) -> None:
    described = json.loads((folder / "modules.json").read_text())
    chip, rows = described["chip"], []
    for name in (PLAIN, *PRESETS):
        each, module = described["modules"][name], (folder / f"{name}.vmfb").read_bytes()
        step = _seconds_a_step(module, chip, name, each["arguments"])
        sizes = f"{each['bytes'] / 1e6:.1f}", f"{each['seconds']:.0f}"
        rows.append([f"`{name}`", *sizes, f"{1e3 * step:.1f}"])
        print(*rows[-1], sep=" | ", flush=True)
    device = iree.runtime.get_driver(kvq.iree.driver(chip)).query_available_devices()[0]["name"]
    header = ["Cache", "IR, MB", "Compiling, s", f"Step on {device}, ms"]
    rewrite(PAGE, {"step": table(header, rows)})


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark-iree", description=__doc__)
    parser.add_argument("action", choices=("compile", "run"))
    parser.add_argument("folder", type=Path, help="where the modules go, or are")
    parser.add_argument("--chip", default="sm_90", help="to compile for")
    options = parser.parse_args()
    if options.action == "compile":
        compile_all(options.folder, options.chip)
    else:
        run_all(options.folder)


if __name__ == "__main__":
    main()
