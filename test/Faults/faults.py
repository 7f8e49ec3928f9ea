"""Mistakes to plant in the lowerings. Each still compiles, and gives wrong results somewhere."""

from typing import NamedTuple

WORKGROUP = "lib/Dialect/Workgroup/Transforms"
TO_TILE = "lib/Conversion/WorkgroupToTile"
TO_LANE = "lib/Conversion/TileToLane"


class Fault(NamedTuple):
    name: str
    chip: str
    file: str
    right: str
    wrong: str


FAULTS = [
    Fault(
        "a rotation fuses into a store, but is never applied",
        *("gfx942", "lib/Dialect/KVQ/Transforms/FuseRotation.cpp"),
        "assign(value);\n    applyRotation(op, valueBasis);",
        "assign(value);\n    applyRotation(op, valueBasis);\n    op.setRotateValue(false);",
    ),
    Fault(
        "the reference's window is one token too long",
        *("cpu", "lib/Conversion/KVQToLinalg/Attention.cpp"),
        "(end, window.getInt())",
        "(end, window.getInt() + 1)",
    ),
    Fault(
        "a store takes the slot just past the cache",
        *("gfx950", f"{TO_TILE}/RowTiles.cpp"),
        "less(slot, ",
        "atMost(slot, ",
    ),
    Fault(
        "a step that ends just past a query token is not masked",
        *("gfx942", f"{WORKGROUP}/Visibility.cpp"),
        "b.less(endOf(horizonOf(b.i32(0))), b.add(stepStart",
        "b.less(endOf(horizonOf(b.i32(1))), b.add(stepStart",
    ),
    Fault(
        "offsets that were folded into the output are counted again",
        *("gfx950", f"{WORKGROUP}/ExpandSoftmax.cpp"),
        "sums.mass, changed[1]}",
        "sums.mass, sums.offsets}",
    ),
    Fault(
        "the merge counts its last split more than once",
        *("gfx942", f"{TO_TILE}/MergeKernel.cpp"),
        "b.select(exists, record.lse, negativeInfinity)",
        "record.lse",
    ),
    Fault(
        "a sink stays in base e",
        *("gfx950", f"{TO_TILE}/MergeResults.cpp"),
        "b.mul(b.matching(sink, merged.shift), std::numbers::log2e)",
        "b.matching(sink, merged.shift)",
    ),
    Fault(
        "a raw chunk's tokens are also read from the cache",
        *("gfx950", f"{TO_TILE}/Segments.cpp"),
        "end = b.sub(whole.tokens, whole.raw);",
        "end = whole.tokens;",
    ),
    Fault(
        "a query is rounded to one bf16",
        *("gfx942", f"{WORKGROUP}/Scores.cpp"),
        "if (type.isBF16() &&",
        "if (false &&",
    ),
    Fault(
        "the prefetch loads the same step again",
        *("gfx950", "lib/Dialect/Tile/Transforms/Prefetch.cpp"),
        "b.less(next, loop.getUpperBound())",
        "b.less(b.add(next, loop.getStep()), loop.getUpperBound())",
    ),
    Fault(
        "a 3-bit code loses its last bit across two words",
        *("gfx942", f"{TO_LANE}/Encode.cpp"),
        "bits.width > 32)\n      words",
        "bits.width > 33)\n      words",
    ),
    Fault(
        "all waves exchange through the same LDS",
        *("gfx942", f"{TO_LANE}/Lds.cpp"),
        "b.mul(b.waveId(), placement.waveStride)",
        "b.i32(0)",
    ),
    Fault(
        "the scaled MFMA doubles the query",
        *("gfx950", f"{WORKGROUP}/Scores.cpp"),
        "b.reciprocal(termScales)",
        "b.reciprocal(b.mul(termScales, 0.5))",
    ),
]
