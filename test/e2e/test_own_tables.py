"""Centroids and rotation matrices as users bring them."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import kvq
from batch_checks import assert_within, expected_attention, fill_cache
from e2e.harness import check_attention, check_store
from kvq.formats import Codebook, Orthogonal
from kvq.reference.rotations import hadamard_matrix
from kvq.workload import random_batch

PLAIN = kvq.Config("f16", "aos", 64, 2, 1, 16, dtype="f16")
# Like NF4: a normal distribution's quantiles, over the largest.
HALF = np.array([0.042, 0.127, 0.216, 0.311, 0.417, 0.542, 0.707, 1])
ABSMAX_TABLE = np.r_[-HALF[::-1], HALF]
STORED_LAYER = """
!cache = !kvq.cache<{format}, block_size = 16, kv_heads = 1, head_dim = 64>
!kv = tensor<?x1x64xf16>
!q = tensor<?x2x64xf16>
func.func @step(%k: !kv, %v: !kv, %s: tensor<?xi64>, %c: !cache, %q: !q, %t: tensor<?x?xi32>,
                %l: tensor<?xi32>) -> (!cache, !q) {{
  %new = kvq.store %k, %v into %c[%s] : (!kv, !kv, !cache, tensor<?xi64>) -> !cache
  %output = kvq.paged_attention %q, %new[%t, %l]
      : (!q, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !q
  return %new, %output : !cache, !q
}}"""


def rounded(matrix, dtype):
    return Orthogonal(matrix=matrix.astype(dtype).astype(np.float32))


def random_rotation(size):
    return np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0]


def test_a_rotation_rounded_to_f16_leaves_attention_as_it_is(target):
    rotation = rounded(random_rotation(64), np.float16)
    config = replace(PLAIN, key_rotation=rotation, value_rotation=rotation)
    batch = random_batch(config, [40, 3])
    check_store(target, config, batch)
    output = check_attention(target, config, fill_cache(config, batch))
    assert_within(
        output, expected_attention(PLAIN, fill_cache(PLAIN, random_batch(PLAIN, [40, 3])))
    )


@pytest.mark.usefixtures("compiler")
def test_rounding_errors_may_all_have_one_sign():
    config = replace(PLAIN, head_dim=128, key_rotation=rounded(hadamard_matrix(128), np.float16))
    assert "rotate_key" in kvq.emit(config, "cpu", "graph")


@pytest.mark.parametrize(
    "rotation",
    [rounded(random_rotation(64), ml_dtypes.bfloat16), rounded(np.eye(64) + 4e-4, np.float32)],
    ids=["bf16", "small-errors-that-add-up"],
)
@pytest.mark.usefixtures("compiler")
def test_a_matrix_further_from_orthogonal_is_refused(rotation):
    with pytest.raises(kvq.CompileError, match="needs at least the precision of f16"):
        kvq.emit(replace(PLAIN, key_rotation=rotation), "cpu", "graph")


@pytest.mark.parametrize("side", ["key", "value"])
@pytest.mark.usefixtures("compiler")
def test_a_table_for_absmax_blocks_is_refused_until_it_is_scaled(side):
    with pytest.raises(kvq.CompileError, match=r"span about -0\.34\d to .* multiply them by 0\.34"):
        kvq.emit(replace(PLAIN, **{side: Codebook(4, centroids=ABSMAX_TABLE)}), "cpu", "graph")
    scaled = replace(PLAIN, **{side: Codebook(4, centroids=0.342 * ABSMAX_TABLE)})
    assert "centroids" in kvq.emit(scaled, "cpu", "graph")


@pytest.mark.usefixtures("compiler")
def test_a_stored_program_with_such_a_table_still_runs(tmp_path):
    config = replace(PLAIN, value=Codebook(4, centroids=ABSMAX_TABLE))
    with pytest.warns(kvq.CompileWarning, match="multiply them by"):
        folder = kvq.compile(STORED_LAYER.format(format=config.format), "cpu", cache=tmp_path)
    batch = random_batch(config, [40, 3])
    assert_within(
        kvq.Bundle(folder)["step"].run(batch)["output"], expected_attention(config, batch)
    )
