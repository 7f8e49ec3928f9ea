"""A key that is stored in pieces."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from kvq.formats._fields import check_type
from kvq.formats.encodings import Encoding
from kvq.formats.rotations import NoRotation, Rotation


@dataclass(frozen=True)
class Part:
    """Neighbouring channels of a key, which are rotated and encoded as if they were a row."""

    channels: int
    encoding: Encoding
    rotation: Rotation = NoRotation()

    def __post_init__(self) -> None:
        check_type(self, "encoding", Encoding, "an encoding")
        check_type(self, "rotation", Rotation, "a rotation")

    def __str__(self) -> str:
        rotation = "" if self.rotation == NoRotation() else f", rotation = #kvq.{self.rotation}"
        return f"#kvq.part<channels = {self.channels}, encoding = #kvq.{self.encoding}{rotation}>"


class Parts(tuple[Part, ...]):
    """A key's parts, in the order of its channels."""

    def __new__(cls, parts: Iterable[Part]) -> Self:
        made = super().__new__(cls, parts)
        if len(made) < 2 or not all(isinstance(part, Part) for part in made):
            raise TypeError(f"expected at least two of kvq.formats.Part, got {made!r}")
        return made

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self))}]"
