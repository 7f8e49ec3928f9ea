"""Takes a small decoder through torch-mlir and kvq, and checks it against eager PyTorch.

The model rotates keys and queries with ops of their own, and kvq fuses those into the store and
the attention. The whole model then runs as one entry of a cpu bundle.
"""

# mypy: allow-subclassing-any, allow-untyped-decorators

import re
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import kvq
import kvq.torch
import kvq.torch_mlir
from kvq import reference
from kvq.formats import Format

FORMAT = Format.preset("turboquant_4bit_nc", "soa")
WIDTH, Q_HEADS, KV_HEADS, HEAD_DIM = 96, 4, 2, 64
BATCH, BLOCK_SIZE, BLOCKS_PER_SEQUENCE, STEPS = 3, 16, 2, 20


def rope(rows: Tensor, angles: Tensor) -> Tensor:
    low, high = rows.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, low * sin + high * cos], dim=-1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.format = str(FORMAT)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.qkv = nn.Linear(WIDTH, (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.out = nn.Linear(Q_HEADS * HEAD_DIM, WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 128), nn.SiLU(), nn.Linear(128, WIDTH))

    def forward(
        self, x: Tensor, angles: Tensor, cache: Tensor, slots: Tensor, table: Tensor, lens: Tensor
    ) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_DIM))
        query, key, value = heads.split([Q_HEADS, KV_HEADS, KV_HEADS], dim=1)
        query = torch.ops.kvq.rotate(rope(query, angles))
        key = torch.ops.kvq.rotate(rope(key, angles))
        torch.ops.kvq.store_(cache, key, value, slots, self.format, rotate_key=False)
        attended = torch.ops.kvq.paged_attention(
            query, cache, table, lens, self.format, rotate_query=False
        )
        x = x + self.out(attended.flatten(1))
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.register_buffer("frequencies", 10000 ** -torch.arange(0, 1, 2 / HEAD_DIM))

    def forward(
        self, x: Tensor, cache0: Tensor, cache1: Tensor, slots: Tensor, table: Tensor, lens: Tensor
    ) -> Tensor:
        angles = (lens - 1).float()[:, None, None] * self.frequencies
        for layer, cache in zip(self.layers, (cache0, cache1), strict=True):
            x = layer(x, angles, cache, slots, table, lens)
        return x


def empty_caches() -> dict[str, Tensor]:
    shape = BATCH * BLOCKS_PER_SEQUENCE, BLOCK_SIZE, KV_HEADS, FORMAT.slot_bytes(HEAD_DIM)
    return {name: torch.zeros(shape, dtype=torch.uint8) for name in ("cache0", "cache1")}


def decode_steps() -> Iterator[dict[str, Tensor]]:
    table = torch.randperm(BATCH * BLOCKS_PER_SEQUENCE).view(BATCH, -1)
    for position in range(STEPS):
        yield {
            "x": torch.randn(BATCH, WIDTH),
            "slots": table[:, position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE,
            "table": table.int(),
            "lens": torch.full([BATCH], position + 1, dtype=torch.int32),
        }


def show_kvq_ops(title: str, program: str) -> list[str]:
    lines = re.findall(r"= (kvq\.(?!view).*?) :", program)
    print(title, *lines, sep="\n  ")
    return lines


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    model = Decoder()
    steps = list(decode_steps())
    program = kvq.torch_mlir.import_program(
        torch.export.export(model, (), steps[0] | empty_caches())
    )
    show_kvq_ops(f"Imported, among {program.count('= linalg.')} linalg ops:", program)
    fused = show_kvq_ops("Fused:", kvq.run_pipeline(program, "kvq-fuse-rotation"))
    if not all(re.search("rotate_key|rotate_query", line) for line in fused):
        print("A rotation was not fused.")
        return 1

    entry = kvq.Bundle(kvq.compile(program, "cpu"))["main"]
    eager_caches, compiled_caches = empty_caches(), empty_caches()
    errors = []
    for step in steps:
        expected = model(**step, **eager_caches)
        output = torch.full_like(expected, torch.nan)
        entry.launch(step | compiled_caches | {"output": output})
        errors.append(reference.relative_error(output.numpy(), expected.numpy()))
    print(f"Largest error against eager PyTorch in {STEPS} steps: {max(errors):.1e}")
    return 0 if max(errors) <= reference.attention_bound() else 1


if __name__ == "__main__":
    sys.exit(main())
