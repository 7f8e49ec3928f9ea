"""TurboQuant with fewer bits, as both the CDNA and the H100 benchmark cover it."""

from dataclasses import replace

from kvq.config import Config
from kvq.formats import Codebook, Uniform

KEY_AND_VALUE_BITS = ((3, 4), (3, 3), (4, 2), (2, 2))


def with_bits(turboquant: Config, key_bits: int, value_bits: int) -> Config:
    key = turboquant.format.key
    assert isinstance(key, Codebook)
    return replace(turboquant, key=replace(key, bits=key_bits), value=Uniform(value_bits))
