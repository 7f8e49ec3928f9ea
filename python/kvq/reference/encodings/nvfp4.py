"""E2M1 numbers in groups that share an E4M3 scale."""

import ml_dtypes
import numpy as np

from kvq.formats import NVFP4
from kvq.reference.bits import Fields, pack, unpack
from kvq.reference.encodings import e2m1, groups
from kvq.reference.rotations import Rows
from kvq.tensors import Array

GROUP = 16
_NAN = 0x7F


def _scale_bytes(absmax: Array) -> Array:
    wanted = np.clip(absmax * np.float32(1 / 6), 2**-9, 448)
    return np.asarray(wanted.astype(ml_dtypes.float8_e4m3fn).view(np.uint8) & _NAN)


def _factors(scales: Array) -> Array:
    unsigned = (scales & _NAN).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return np.repeat(unsigned, GROUP, axis=-1)


def _codes(rows: Array, scales: Array) -> Array:
    with np.errstate(over="ignore", divide="ignore"):
        return e2m1.nearest_even(rows.astype(np.float32) * (1 / _factors(scales)))


class NVFP4Codec:
    def __init__(self, encoding: NVFP4, head_dim: int) -> None:
        count = head_dim // GROUP
        group = np.arange(count)
        self._byte_of_group = (
            count // 4 * (group % 4) + group // 4 if encoding.transposed else group
        )

    def encode(self, rows: Array) -> Fields:
        scales = _scale_bytes(groups.absmax(rows, GROUP))
        stored = scales[..., np.argsort(self._byte_of_group)]
        return {"codes": pack(_codes(rows, scales), 4), "scales": stored}

    def decode(self, fields: Fields) -> Array:
        factors = _factors(fields["scales"][..., self._byte_of_group])
        return np.asarray(e2m1.LEVELS[unpack(fields["codes"], 4)] * factors)

    def faults(self, rows: Rows, stored: Fields) -> dict[str, Array]:
        """Rows with no slack allow one result only."""
        rank, scales = e2m1.rank(unpack(stored["codes"], 4)), stored["scales"]
        scales = scales[..., self._byte_of_group]
        low, high = (e2m1.rank(_codes(end, scales)) for end in groups.value_range(rows))
        least, most = map(_scale_bytes, groups.absmax_range(rows, GROUP))
        return {
            "scales": (scales < least) | (scales > most),
            "codes": ((rank < low) | (rank > high)) & ~np.isnan(_factors(scales)),
        }
