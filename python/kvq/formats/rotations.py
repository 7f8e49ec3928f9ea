"""The orthogonal maps that a row may go through before it is encoded."""

from dataclasses import dataclass

from kvq.formats._fields import as_f32, check_seed


@dataclass(frozen=True)
class NoRotation:
    def __str__(self) -> str:
        return "none"


@dataclass(frozen=True)
class Hadamard:
    """The channels first get random signs from a seed, or `signs` such as "+--+".

    With `interleaved`, each eight results come in the order 0, 4, 1, 5, 2, 6, 3, 7.
    """

    seed: int | None = None
    signs: str | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if self.signs is not None and (self.seed is not None or self.signs.strip("+-")):
            raise ValueError(f"expected either a seed or signs of + and -, got {self.signs!r}")

    def __str__(self) -> str:
        fields = [
            *[f"seed = {self.seed}"] * (self.seed is not None),
            *[f'signs = "{self.signs}"'] * (self.signs is not None),
            *["interleaved = true"] * self.interleaved,
        ]
        return f"hadamard<{', '.join(fields)}>" if fields else "hadamard"


@dataclass(frozen=True)
class Orthogonal:
    """A dense matrix, drawn from a seed or given by its rows."""

    seed: int | None = None
    matrix: tuple[tuple[float, ...], ...] | None = None

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if (self.seed is None) == (self.matrix is None):
            given = "neither" if self.seed is None else "both"
            raise ValueError(f"expected either a seed or a matrix, got {given}")
        if self.matrix is not None:
            rows = tuple(map(as_f32, self.matrix))
            object.__setattr__(self, "matrix", rows)
            if (widths := set(map(len, rows))) != {len(rows)}:
                raise ValueError(f"expected a square matrix, got {len(rows)} rows of {widths}")

    def __str__(self) -> str:
        if self.matrix is None:
            return f"orthogonal<seed = {self.seed}>"
        # Nine digits name any f32, and are much quicker to find than the fewest that do.
        rows = ", ".join(f"[{', '.join(f'{x:.8e}' for x in row)}]" for row in self.matrix)
        size = len(self.matrix)
        return f"orthogonal<matrix = dense<[{rows}]> : tensor<{size}x{size}xf32>>"


Rotation = NoRotation | Hadamard | Orthogonal
