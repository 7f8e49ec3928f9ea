"""E4M3 numbers in groups that share an f32 scale."""

import numpy as np

from kvq.formats import Float, ScaledFP8
from kvq.reference.bits import Fields
from kvq.reference.encodings import groups
from kvq.reference.encodings.floats import FloatCodec
from kvq.reference.rotations import Rows
from kvq.tensors import Array

_E4M3 = FloatCodec(Float("f8E4M3FN"))


def _scales(absmax: Array) -> Array:
    wanted = np.maximum(absmax * np.float32(1 / 448), np.float32(1e-4))
    powers = np.exp2(np.ceil(np.log2(wanted.astype(np.float64))))
    return np.where(absmax < groups.UNSTORABLE, powers, np.nan).astype("<f4")


def _stored_scales(fields: Fields) -> Array:
    return np.ascontiguousarray(fields["scales"]).view("<f4")


class ScaledFP8Codec:
    def __init__(self, encoding: ScaledFP8) -> None:
        self._group = encoding.group

    def _factors(self, scales: Array) -> Array:
        finite = np.where(np.isfinite(scales), scales, np.nan).astype(np.float64)
        return np.repeat(finite, self._group, axis=-1)

    def encode(self, rows: Array) -> Fields:
        scales = _scales(groups.absmax(rows, self._group))
        return _E4M3.encode(rows / self._factors(scales)) | {
            "scales": np.ascontiguousarray(scales).view(np.uint8)
        }

    def decode(self, fields: Fields) -> Array:
        return np.asarray(_E4M3.decode(fields) * self._factors(_stored_scales(fields)))

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        scales = _stored_scales(stored)
        least, most = map(_scales, groups.absmax_range(rows, self._group))
        factors = self._factors(scales)
        codes = _E4M3.faults(Rows(rows.values / factors, rows.slack / factors), stored)["codes"]
        is_nan = np.isnan(scales) & np.isnan(most)
        return {
            "scales": ~((scales == least) | (scales == most) | is_nan),
            "codes": codes & ~np.isnan(factors),
        }
