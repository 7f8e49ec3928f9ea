"""A step that attends to a cache."""

from dataclasses import dataclass

import numpy as np

from e2e.batch_edits import padded
from e2e.generator.function import rotation_marks, signature
from e2e.generator.rows import ROW_DTYPES, cast, numpy_rng, strided
from kvq import reference
from kvq.tensors import NUMPY_DTYPES

# These keep the emulator's work small.
MOST_QUERY_HEADS = 72
MOST_QUERY_ELEMENTS = 150_000
MOST_PRODUCTS = 20_000_000


def _sometimes(rng, chance, choices):
    return rng.choice(choices) if rng.random() < chance else None


def _literal(number):
    """MLIR reads a float only if it has a point."""
    return number if isinstance(number, int) else f"{number:.9e}"


@dataclass(frozen=True)
class Attend:
    group: int
    key: str
    value: str
    query_dtype: str
    output_dtype: str
    max_query_len: int | None
    chunk_dtypes: tuple | None
    window: int | None
    soft_cap: float | None
    scale: float | None
    sinks: bool
    results: tuple[str, ...]

    @classmethod
    def draw(cls, rng, layer, on_gpu):
        group = rng.choice((1, 2, 4, 6, 8, 16, rng.randint(1, 12), rng.randint(1, 72)))
        group *= rng.choice((1, 2, 4)) if layer.latent else 1
        longest = _sometimes(
            rng, 0.55, (1, 2, 3, 4, 5, 8, 16, 17, rng.randint(2, 100), 8192, 2**20)
        )
        narrow = ("bf16", "f16") if on_gpu else ROW_DTYPES
        return cls(
            min(group, MOST_QUERY_HEADS // layer.kv_heads),
            *(layer.draw_spelling(rng, side) for side in ("key", "value")),
            *rng.choices(ROW_DTYPES, k=2),
            max_query_len=longest,
            chunk_dtypes=_sometimes(rng, 0.3 if longest else 0, [tuple(rng.choices(narrow, k=2))]),
            window=_sometimes(rng, 0.35, (1, 2, 16, 17, 128, rng.randint(1, 300), 2**30 - 1)),
            soft_cap=_sometimes(rng, 0.2, (0.5, 5.0, 30.0, 50.0, 300.0, 10000.0, 1.0e7, 3.0e38)),
            scale=_sometimes(rng, 0.3, (0.02, 0.125, 0.3, 1.0, 1.5, -0.25, 0.0)),
            sinks=rng.random() < 0.3,
            results=rng.choices([("output",), ("output", "lse"), ("lse",)], (12, 7, 1))[0],
        )

    def draw_inputs(self, rng, cache):
        layer, numbers = cache.layer, numpy_rng(rng)
        heads = self.group * layer.kv_heads
        counts = self._draw_query_counts(rng, cache.lengths, heads * layer.head_dim)
        shape = cache.rows(int(counts.sum()), heads)
        outputs = *shape[:2], layer.latent or layer.head_dim
        tensors = {
            "query": strided(rng, cast(self._draw_queries(rng, cache, shape), self.query_dtype)),
            "output": strided(rng, cast(np.full(outputs, np.nan), self.output_dtype)),
            "lse": cast(np.full(shape[:2], np.nan), "f32"),
            **self.draw_indices(rng, cache, counts),
        }
        if self.max_query_len:
            tensors["starts"] = cast(np.cumsum([0, *counts]), "i32")
        if self.sinks:
            sinks = np.where(numbers.random(heads) < 0.1, -np.inf, numbers.normal(2, 3, heads))
            tensors["sinks"] = cast(sinks, "f32")
        if self.chunk_dtypes:
            for side, dtype in zip(("key", "value"), self.chunk_dtypes, strict=True):
                tensors[f"chunk_{side}"] = strided(rng, cache.draw_rows(rng, side, shape[0], dtype))
        return tensors

    def draw_indices(self, rng, cache, counts):
        table = padded(self._table(rng, cache, counts), 1, rng.choice((0, 0, 3)))[0]
        return {"table": table, "lens": cast(cache.lengths, "i32")}

    def emit_indices(self, step):
        return [step.tensor("table", 2), step.tensor("lens")]

    def _draw_query_counts(self, rng, lengths, row_elements):
        if not self.max_query_len:
            return np.ones_like(lengths)
        counts, room = [], MOST_QUERY_ELEMENTS // row_elements
        for length in lengths.tolist():
            most = min(self.max_query_len, room, MOST_PRODUCTS // (row_elements * max(length, 1)))
            choices = (0, 1, 1, most, rng.randint(0, most), length, length + 1)
            counts.append(min(rng.choice(choices), most))
            room -= counts[-1]
        return np.array(counts, int)

    def _draw_queries(self, rng, cache, shape):
        """Of a size that spreads the logits as far as chosen, where the bound applies."""
        gains = cache.keys.channel_gains(shape[-1])
        keys = cache.keys.draw(rng, (64, 1, shape[-1]), "f32") / gains
        longest_key = np.linalg.norm(keys, axis=-1).max()
        size = rng.choice((0.01, 1, 1, 3, 8)) / abs(self.scale or shape[-1] ** -0.5) / longest_key
        return size * numpy_rng(rng).standard_normal(shape) / gains

    def _table(self, rng, cache, counts):
        """Entries that no row sees hold a wild index, or that of a block of NaN."""
        size, table = cache.layer.block_size, cache.table.copy()
        wild = rng.choice((-1, 2**31 - 1, np.setdiff1d(np.arange(cache.blocks), table)[0]))
        for row, length, count in zip(table, cache.lengths, counts, strict=True):
            first = max(length - count + 1 - (self.window or length + 1), 0)
            end = max(length - count, 0) if self.chunk_dtypes else length
            row[: first // size] = wild
            row[-(-end // size) if count and first < end else 0 :] = wild
        return cast(table, "i32")

    def emit(self, step, layer, cache):
        f = step.function

        def rotated(name, side):
            rows = step.tensor(name)
            separate = getattr(self, side) == "separate"
            return f.rotate(rows, layer.rotation(side)) if separate else rows

        query, indices = rotated("query", "key"), self.emit_indices(step)
        operands, words = [query, cache, *indices], []
        if self.max_query_len:
            operands.append(step.tensor("starts"))
            words.append(f"query_start_loc({operands[-1].name})")
        if self.sinks:
            operands.append(step.tensor("sinks", 0))
            words.append(f"sinks({operands[-1].name})")
        if self.chunk_dtypes:
            operands += [rotated("chunk_key", "key"), rotated("chunk_value", "value")]
            words.append(f"chunk({operands[-2].name}, {operands[-1].name})")
        words += ["rotate_query"] * (self.key == "fused")
        words += ["unrotate_output"] * (self.value == "fused")
        for name in ("max_query_len", "window", "soft_cap", "scale"):
            if (number := getattr(self, name)) is not None:
                words.append(f"{name}({_literal(number)})")
        words.append(rotation_marks(query=self.key, output=self.value))

        unrotates = self.value == "separate"
        types = [
            f"tensor<{f.extents(step.shape('output'))}x{'f32' if unrotates else self.output_dtype}>"
        ]
        if "lse" in self.results:
            types.append(f"tensor<{f.extents(step.shape('query')[:2])}xf32>")
        listed = ", ".join(each.name for each in indices)
        head = f"kvq.paged_attention {query.name}, {cache.name}[{listed}]"
        output = f.op(f"{head} {' '.join(words)} : {signature(operands, types)}", *types)
        if "lse" in self.results:
            output, lse = output
            step.give("lse", lse)
        if unrotates:
            output = f.rotate(output, layer.rotation("value"), self.output_dtype, inverse=True)
        if "output" in self.results:
            step.give("output", output)
        return cache

    def seen_tokens(self, spelled, cache, tensors):
        return reference.seen_tokens(
            *(spelled, cache.layer.head_dim, cache.expected, tensors["table"], tensors["lens"]),
            query_start_loc=tensors.get("starts"),
            window=self.window,
            chunk_key=tensors.get("chunk_key"),
            chunk_value=tensors.get("chunk_value"),
            value_dim=cache.layer.latent,
        )

    def check(self, cache, tensors):
        spelled = cache.layer.as_spelled(key=self.key, value=self.value)
        for row, key, value in self.seen_tokens(spelled, cache, tensors):
            logits = reference.logits(tensors["query"][row], key, self.scale)
            output, lse = reference.weigh(logits, value, tensors.get("sinks"), self.soft_cap)
            largest = np.nanmax(np.abs(logits), initial=0)
            bound = reference.attention_bound(largest)
            where = f"row {row}, which sees {len(key)} tokens with logits up to {largest:.3g}"
            if "output" in self.results:
                allowance = reference.cancellation_allowance(np.nan_to_num(value), self.group)
                allowance *= cache.values.cancels
                assert_close(tensors["output"][row], output, bound, where, allowance)
            # A NaN value may or may not make the log-sum-exp NaN.
            if "lse" in self.results and (judged := ~np.isnan(output).any(axis=-1)).any():
                assert lse_error(tensors["lse"][row][judged], lse[judged]) <= bound, where


def lse_error(actual, expected):
    """It becomes a relative error in a merged output, so it too is taken over a token's heads."""
    errors = np.subtract(actual, expected, np.zeros_like(expected), where=actual != expected)
    return np.sqrt(np.mean(errors**2))


def assert_close(actual, expected, bound, where="", allowance=0):
    """Heads [H, D] with a NaN where the reference has one, and else within the relative bound."""
    has_nan = np.isnan(expected).any(axis=-1)
    assert np.isnan(actual[has_nan].astype(np.float32)).any(axis=-1).all(), where
    actual, expected = actual[~has_nan], expected[~has_nan]
    if actual.dtype == NUMPY_DTYPES["f16"]:
        actual = _forgive_f16s_range(actual.astype(np.float64), expected, bound)
    assert reference.relative_error(actual, expected, allowance) <= bound, where


def _forgive_f16s_range(actual, expected, bound):
    limits = np.finfo(np.float16)
    past = expected * np.sign(actual) / float(limits.max)
    overflows = np.isinf(actual) & (past > 1 - bound)
    saturates = (np.abs(actual) == limits.max) & (past > 1) & (past < 1.25 + bound)
    underflows = np.abs(actual - expected) <= limits.smallest_subnormal
    return np.where(overflows | saturates | underflows, expected, actual)
