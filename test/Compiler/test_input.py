"""Programs and flags as people save and type them."""

import os
import subprocess
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import kvq
from kvq import driver
from kvq.formats import Codebook, Float, Format
from kvq.paths import KVQ_COMPILE, KVQ_OPT, ROOT
from kvq.spelling import LIBRARIES, TYPES
from kvq_testing import assert_refused, assert_succeeded

PROGRAM = (ROOT / "examples" / "qwen3_8.mlir").read_text()
CONFIG = kvq.Config("turboquant_4bit_nc", "soa", 64, 8, 2, 16)
FLAGS = dict(flag[2:].split("=") for flag in CONFIG.flags()) | {"chip": "cpu", "emit": "graph"}
TOOLS = {"kvq-compile": [KVQ_COMPILE, "--chip=cpu", "--emit=graph"], "kvq-opt": [KVQ_OPT]}


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def graph(**flags):
    return driver.run_options(FLAGS | {name.replace("_", "-"): v for name, v in flags.items()})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_program_from_windows(encoding, tmp_path):
    path = tmp_path / "program.mlir"
    path.write_text(PROGRAM, encoding, newline="\r\n")
    expected = kvq.emit(PROGRAM, "cpu", "graph")
    assert kvq.emit(path, "cpu", "graph") == expected
    assert kvq.run_pipeline(path.read_bytes(), "") == expected
    for command in TOOLS.values():
        result = run(*command, path)
        assert_succeeded(result)
        assert result.stdout.strip() == expected.strip()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (PROGRAM.encode("utf-16-le"), "a null byte at offset 1, as in UTF-16"),
        (b"\n#a = " + b"#kvq.format<key = " * 50_000, "at most 256 deep, but got more on line 2"),
        (b"!a = " + b"(() -> " * 50_000, "at most 256 deep"),
    ],
    ids=["unmarked UTF-16", "attributes", "arrows"],
)
def test_what_no_parser_is_given(contents, message, tmp_path):
    path = tmp_path / "program.mlir"
    path.write_bytes(contents)
    for command in TOOLS.values():
        assert_refused(run(*command, path), str(path), message)
    with pytest.raises(kvq.CompileError, match=message):
        kvq.run_pipeline(contents, "")


def test_brackets_in_strings_and_comments_do_not_nest():
    brackets = "(" * 300
    program = f'// " {brackets}\nmodule attributes {{a.b = "\\"{brackets}"}} {{}}'
    assert brackets in kvq.run_pipeline(program, "")


def test_huge_files_are_refused(tmp_path):
    path = tmp_path / "weights"
    path.touch()
    os.truncate(path, 1 << 33)
    for command in TOOLS.values():
        assert_refused(run(*command, path), f"at most {1 << 31} bytes, but got {1 << 33}")
    for model, size in ((path, 1 << 33), ("/dev/zero", "more")):
        with pytest.raises(kvq.CompileError, match=f"at most {1 << 26} bytes, but got {size}"):
            kvq.models.plan(model, "fp8")


def test_a_failed_kvq_opt_keeps_its_output(tmp_path):
    path = tmp_path / "program.mlir"
    path.write_text(PROGRAM)
    assert_refused(run(KVQ_OPT, path, "--kvq-select-lowering=chip=gfx95", "-o", path), "gfx950")
    assert path.read_text() == PROGRAM
    assert list(tmp_path.iterdir()) == [path]


def test_python_and_the_compiler_know_the_same_types():
    spellings = [*TYPES.items(), *((f"{name}.float16", "f16") for name in LIBRARIES)]
    expected = {name: graph(preset=name) for name in set(TYPES.values())}
    for typed, name in spellings:
        assert replace(CONFIG, preset=typed.upper()).preset == name
        assert graph(preset=typed.upper()) == graph(key=typed, value=typed, preset=name)
        assert graph(preset=typed.upper()) == expected[name]


@pytest.mark.parametrize(
    ("typed", "own"),
    [
        ({"dtype": "BF16"}, {}),
        ({"dtype": "torch.float16"}, {"dtype": "f16"}),
        ({"dtype": "half\r", "head_dim": " 64\r"}, {"dtype": "f16"}),
        ({"preset": "TurboQuant_4bit_NC", "layout": "SoA", "chip": "CPU", "emit": "Graph"}, {}),
        ({"key": "MXFP4", "value": "Uniform3"}, {"key": "mxfp4", "value": "uniform3"}),
        ({"key_rotation": "None", "sinks": "True"}, {"key_rotation": "none", "sinks": "true"}),
        ({"key_rotation": "Hadamard<seed=1>"}, {"key_rotation": "hadamard<seed=1>"}),
    ],
)
def test_flags_in_other_spellings(typed, own):
    assert graph(**typed) == graph(**own)


@pytest.mark.parametrize(
    "pipeline",
    [
        "kvq-quantize-cache{preset=FP8 layout=SoA hybrid=true}",
        "kvq-fuse-rotation,kvq-select-lowering{chip=GFX942 key=Passthrough}",
    ],
)
def test_pass_options_in_any_case(pipeline):
    plain = graph(preset="bf16")
    assert kvq.run_pipeline(plain, pipeline) == kvq.run_pipeline(plain, pipeline.lower()) != plain


def test_python_takes_other_spellings():
    assert kvq.Config("TurboQuant_4bit_NC", "SoA", 64, 8, 2, 16, ml_dtypes.bfloat16) == CONFIG
    for dtype in (np.float16, np.dtype("float16"), "FP16"):
        assert replace(CONFIG, dtype=dtype).dtype == "f16"
    assert Format.preset("TURBOQUANT_4BIT_NC", "SOA") == CONFIG.format
    assert (Float("float8_e4m3fn").type, Codebook(3, "Plain").norm) == ("f8E4M3FN", "plain")

    model = {"num_hidden_layers": 8, "num_attention_heads": 2, "head_dim": 64}
    expected = kvq.models.plan(model, "fp8", dtype="f16", memory="1GiB")
    assert kvq.models.plan(model | {"dtype": "FP16"}, "FP8", memory="1 gib") == expected
    assert kvq.models.plan(model, "fp8", dtype=np.float16, memory="1GiB") == expected


def test_a_mistyped_name_lists_the_valid_ones():
    def passes(pipeline, program=PROGRAM):
        return lambda: kvq.run_pipeline(program, pipeline)

    def attribute(text):
        return passes("", f"#a = #kvq.{text}")

    presets, layouts, chips = "turboquant_k8v4.*ultraquant_4bit", "aos.*soa", "gfx942.*gfx950"
    for mistake, valid in [
        (lambda: kvq.emit(replace(CONFIG, preset="turbo"), "cpu", "graph"), presets),
        (lambda: kvq.emit(replace(CONFIG, layout="sao"), "cpu", "graph"), layouts),
        (lambda: kvq.emit(CONFIG, "mi300x", "graph"), chips),
        (lambda: kvq.emit(CONFIG, "gfx950", "ptx"), "graph.*tile.*asm"),
        (lambda: replace(CONFIG, preset="turbo").format, presets),
        (lambda: replace(CONFIG, layout="sao").format, layouts),
        (passes("kvq-quantize-cache{preset=turbo layout=aos}"), presets),
        (passes("kvq-quantize-cache{preset=fp8 layout=sao}"), layouts),
        (passes("kvq-tile-store{chip=gfx95}"), chips),
        (passes("kvq-to-rocdl{chip=gfx95}"), chips),
        (passes("convert-kvq-to-iree-dispatch{chip=gfx95}"), chips),
        (attribute('format<preset = "turbo", layout = aos>'), presets),
        (attribute('format<preset = "fp8", layout = sao>'), layouts),
        (attribute("codebook<bits = 2, norm = fold>"), "corrected.*folded.*plain"),
    ]:
        with pytest.raises((kvq.CompileError, ValueError), match=valid):
            mistake()
