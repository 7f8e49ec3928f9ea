"""Multi-head latent attention (MLA) on its cached latents, which are never expanded."""

from dataclasses import dataclass
from typing import Self

import torch

# Far more than rounding gives.
_LARGEST_ERROR = 2**-4


@dataclass(frozen=True)
class Expansion:
    """The matrices `[heads, latent, channels]` that make keys and values of a latent."""

    to_key: torch.Tensor
    to_value: torch.Tensor

    @classmethod
    def of(cls, module: torch.nn.Module, latent: torch.Tensor, rope: torch.Tensor) -> Self:
        """It asks the module, whose weights may be quantized, adapted or changed since."""
        expand = getattr(module, "expand_kv", None)
        if expand is None:
            raise ValueError(
                f"expected latent attention with expand_kv, got a {type(module).__name__} without"
            )
        rank, turned = latent.shape[3], rope.shape[3]
        identity = torch.eye(rank, dtype=latent.dtype, device=latent.device)
        key, value = expand(identity[None, None], rope.new_zeros(1, 1, rank, turned))
        return cls(key[0, ..., : key.shape[3] - turned], value[0])

    def check(
        self, latent: torch.Tensor, rope: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> None:
        """Whether these matrices give the last token's key and value, as the model made them."""
        last = latent[:, :, -1:].float()
        turned = rope[:, :, -1:].float().expand(-1, len(self.to_key), -1, -1)
        ours = torch.cat([last @ self.to_key.float(), turned, last @ self.to_value.float()], 3)
        theirs = torch.cat([key[:, :, -1:], value[:, :, -1:]], 3).float()
        if (error := (ours - theirs).norm() / theirs.norm()) > _LARGEST_ERROR:
            raise ValueError(
                "expected keys and values that are linear in the cached latent, got some that "
                f"differ from that by {error:.2g} of their size"
            )

    def absorb(self, query: torch.Tensor) -> torch.Tensor:
        """The query whose product with `[latent, rope]` is this one's with a key."""
        split = self.to_key.shape[2]
        absorbed = torch.einsum("bhtc,hlc->bhtl", query[..., :split], self.to_key.to(query.dtype))
        return torch.cat([absorbed, query[..., split:]], 3)

    def expand(self, output: torch.Tensor) -> torch.Tensor:
        """From weighted latents, `[batch, positions, heads, latent]`, to weighted values."""
        return torch.einsum("bthl,hlc->bthc", output, self.to_value.to(output.dtype))
