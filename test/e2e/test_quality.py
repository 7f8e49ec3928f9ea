"""What compiled quantizers lose, against the TurboQuant paper's figures."""

import numpy as np
import pytest

from kvq.formats import QJL, Codebook
from kvq_testing import aligned_copy

HEAD_DIM = 128
VECTORS = 2000
# The mean squared error of a Lloyd-Max codebook on unit vectors, by bits.
DISTORTION = {1: 0.363, 2: 0.117, 3: 0.034, 4: 0.0095}

ROUND_TRIP = """
    !rows = tensor<?x1x{size}xf32>
    !codes = !kvq.quantized<?x1x{size}, #kvq.{encoding}>
    func.func @main(%rows: !rows) -> !rows {{
      %codes = kvq.quantize %rows : !rows -> !codes
      %decoded = kvq.dequantize %codes : !codes -> !rows
      return %decoded : !rows
    }}"""


def unit_vectors(seed):
    rows = np.random.default_rng(seed).standard_normal((VECTORS, HEAD_DIM))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def round_trip(target, encoding, rows):
    bundle = target.load(target.program(ROUND_TRIP.format(size=HEAD_DIM, encoding=encoding)))
    decoded = bundle["main"].run({"input": aligned_copy(rows[:, None].astype(np.float32))})
    return decoded["output"][:, 0].astype(np.float64)


def dots(left, right):
    return np.einsum("nd,nd->n", left, right)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_codebook_has_the_papers_distortion_and_shrinks_products(target_for, bits):
    rows = unit_vectors(0)
    decoded = round_trip(target_for("cpu"), Codebook(bits, "plain"), rows)
    # The figures are for normals. A unit vector's elements have slightly lighter tails.
    assert dots(decoded - rows, decoded - rows).mean() == pytest.approx(DISTORTION[bits], rel=0.03)
    assert 1 - dots(decoded, rows).mean() > DISTORTION[bits] / 2


@pytest.mark.parametrize(
    "encoding",
    [
        QJL(2, "gaussian", 1),
        QJL(2, "orthogonal", 2),
        QJL(2, "hadamard", 3),
        QJL(3, "orthogonal", 4),
        QJL(4, "gaussian", 5),
    ],
    ids=str,
)
def test_qjls_inner_products_are_unbiased(target_for, encoding):
    keys, others = unit_vectors(0), unit_vectors(1)
    errors = round_trip(target_for("cpu"), encoding, keys) - keys
    # The codebook alone would shrink a product by its distortion.
    distortion = DISTORTION[encoding.bits - 1]
    for likeness in (1, 0.5, -0.5, 0):
        queries = likeness * keys + np.sqrt(1 - likeness**2) * others
        assert abs(dots(errors, queries).mean()) < distortion / 25
    # The price is variance, of which orthogonal rows save most.
    growth = np.pi / 2 if encoding.projection == "gaussian" else np.pi / 2 - 1
    assert dots(errors, errors).mean() == pytest.approx(growth * distortion, rel=0.06)
