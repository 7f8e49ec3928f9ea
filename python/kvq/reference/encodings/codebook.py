"""A norm, and centroids for the direction."""

import numpy as np

from kvq.formats import Codebook
from kvq.reference.bits import Fields, f16_bytes, f16_faults, f16_values, pack, unpack
from kvq.reference.encodings.centroids import (
    code_faults,
    default_centroids,
    directions,
    nearest,
    norms,
)
from kvq.reference.rotations import Rows
from kvq.tensors import Array


class CodebookCodec:
    def __init__(self, encoding: Codebook, head_dim: int) -> None:
        self._bits, self._norm = encoding.bits, encoding.norm
        self._centroids = (
            np.array(encoding.centroids, np.float32)
            if encoding.centroids
            else default_centroids(encoding.bits, head_dim)
        )

    def encode(self, rows: Array) -> Fields:
        codes = nearest(self._centroids, directions(Rows.exact(rows)).values)
        norm = norms(rows) * self._correction(codes, "folded")
        return {"codes": pack(codes, self._bits), "norm": f16_bytes(norm)}

    def decode(self, fields: Fields) -> Array:
        codes = unpack(fields["codes"], self._bits)
        norm = f16_values(fields["norm"]) * self._correction(codes, "corrected")
        return np.asarray(norm * self._centroids[codes])

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        codes = unpack(stored["codes"], self._bits)
        norm, slack = (norms(part) * self._correction(codes, "folded") for part in rows)
        return {
            "codes": code_faults(self._centroids, directions(rows), codes),
            "norm": f16_faults(stored["norm"], norm, slack),
        }

    def _correction(self, codes: Array, mode: str) -> Array | float:
        """1/‖c‖ if the encoding has this mode: folded applies it in the store, corrected later."""
        if self._norm != mode:
            return 1
        return np.asarray(1 / np.sqrt(norms(self._centroids[codes]) ** 2 + 1e-16))
