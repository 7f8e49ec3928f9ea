"""kvq.formats and kvq-compile agree on what a format is called, and on what is no format."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from kvq.config import Config
from kvq.formats import (
    LAYOUTS,
    MXFP4,
    PRESETS,
    QJL,
    Codebook,
    Float,
    Format,
    Hadamard,
    NoRotation,
    Orthogonal,
    Uniform,
)
from kvq.paths import KVQ_COMPILE
from kvq_testing import assert_refused, assert_succeeded

pytestmark = pytest.mark.usefixtures("compiler")

LAYER = Config(None, "aos", 64, 4, 2, 16)


def emit_graph(*arguments, program=None):
    command = [KVQ_COMPILE, *arguments, "--chip=cpu", "--emit=graph"]
    return subprocess.run(command, input=program, capture_output=True, text=True)


def format_in(result):
    assert_succeeded(result)
    # A raw cache's format is printed first.
    return max(re.findall(r"#kvq\.format<.*?layout = \w+>", result.stdout), key=len)


def as_the_compiler_prints(cache_format):
    cache = f"!kvq.cache<{cache_format}, block_size = 16, kv_heads = 2, head_dim = 64>"
    program = f"func.func @main(%cache: {cache}) -> {cache} {{ return %cache : {cache} }}"
    return format_in(emit_graph("-", program=program))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("preset", PRESETS)
def test_presets(preset, layout):
    config = replace(LAYER, preset=preset, layout=layout)
    assert format_in(emit_graph(*config.flags())) == as_the_compiler_prints(config.format)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--key=codebook2 --value=codebook3", Format(Codebook(2, "corrected"), Codebook(3), "aos")),
        ("--key=codebook4 --value=uniform2", Format(Codebook(4, "folded"), Uniform(2), "soa")),
        ("--key=qjl3 --value=mxfp4", Format(QJL(3, "orthogonal"), MXFP4(), "aos")),
        ("--key=bf16 --value=fp8", Format(Float("bf16"), Float("f8E4M3FN"), "aos")),
        (
            "--preset=ultraquant_4bit --value=f16 --key-rotation=none --value-rotation=hadamard",
            Format(MXFP4(), Float("f16"), "soa", NoRotation(), Hadamard()),
        ),
    ],
    ids=lambda part: part if isinstance(part, str) else part.layout,
)
def test_short_names(flags, expected):
    result = emit_graph(*replace(LAYER, layout=expected.layout).flags(), *flags.split())
    assert format_in(result) == as_the_compiler_prints(expected)


@pytest.mark.parametrize(
    ("flag", "phrases"),
    [
        ("--value=qjl3", ["qjl", "key"]),
        ("--key=codebook5", ["codebook5"]),
        ("--key=uniform<bits = 6>", ["6"]),
        ("--key=hadamard", ["hadamard"]),
        ("--key-rotation=uniform4", ["uniform"]),
        ("--key=codebook<bits = 2, norm = plain, centroids = [0.1, 0.2, 0.3]>", ["4", "3"]),
        ("--key=codebook<bits = 2, norm = plain, centroids = [0.1, 0.3, 0.2, 0.4]>", ["ascend"]),
        ("--value=float<f8E4M3FN, scale = 0.0>", ["scale"]),
        (f"--key-rotation={Orthogonal(matrix=np.eye(2))}", ["64", "2"]),
        ("--raw-chunk", ["max-query-len"]),
        (f"--max-query-len={2**20 + 1}", [str(2**20), str(2**20 + 1)]),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_the_compiler_refuses(flag, phrases):
    assert_refused(emit_graph(*replace(LAYER, preset="bf16").flags(), flag), *phrases)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Codebook(5), r"bits to be one of \(2, 3, 4\), got 5"),
        (lambda: Codebook(2, centroids=(0, 0.2, 0.1, 1)), "4 strictly ascending centroids"),
        (lambda: Codebook(2, centroids=(0, 0.1, 0.2, 2)), r"within \[-1, 1\]"),
        (lambda: Float("f16", 2), "no scale for f16, got 2"),
        (lambda: Float("f8E4M3FN", 0), "positive and finite, got 0"),
        (lambda: Hadamard(-1), "seed from 0 .* got -1"),
        (Orthogonal, "seed or a matrix, got neither"),
        (lambda: Orthogonal(matrix=np.eye(2, 3)), "square matrix, got 2 rows"),
        (lambda: Format(MXFP4(), QJL(3), "aos"), "QJL for keys only"),
        (lambda: Format.preset("ultraquant_4bit", "aos").slot_bytes(80), "multiple of 32, got 80"),
        (lambda: Format.preset("fp4", "aos"), "preset to be one of .* got 'fp4'"),
        (lambda: replace(LAYER, key=MXFP4()).format, "a preset or both encodings"),
    ],
)
def test_python_refuses(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_configurations_that_differ_get_different_folders():
    tables = (Orthogonal(matrix=sign * np.eye(64)) for sign in (1, -1))
    rotations = [None, NoRotation(), Hadamard(), Hadamard(0), Orthogonal(0), *tables]
    names = {
        str(replace(LAYER, preset="ultraquant_4bit", key_rotation=key, value_rotation=value))
        for key in rotations
        for value in rotations
    }
    assert len(names) == len(rotations) ** 2
    assert all(re.fullmatch(r"[\w.-]{1,200}", name) for name in names)
