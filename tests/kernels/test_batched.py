import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.kernels import batched

gmm = jax.jit(batched.gmm, static_argnames="transposed")
tgmm = jax.jit(batched.tgmm)


def check_against_numpy(sizes, num_rows, dtype=jnp.float32, k=5, n=3):
    """Small integers make every sum exact in float32, so the one rounding is the result's and equality is fair."""
    rng = np.random.default_rng(0)
    shapes = (num_rows, k), (num_rows, n), (len(sizes), k, n)
    lhs, grads, weights = (rng.integers(-4, 9, shape).astype(np.float32) for shape in shapes)
    lhs[sum(sizes) :] = grads[sum(sizes) :] = weights[np.equal(sizes, 0)] = np.nan
    out, weight_grads = np.zeros_like(grads), np.zeros_like(weights)
    for expert, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        out[rows], weight_grads[expert] = lhs[rows] @ weights[expert], lhs[rows].T @ grads[rows]

    lhs, grads, weights = (array.astype(dtype) for array in (lhs, grads, weights))
    sizes = np.int32(sizes)
    same = partial(np.testing.assert_array_equal, strict=True)
    same(gmm(lhs, weights, sizes), out.astype(dtype))
    same(gmm(lhs, weights.swapaxes(1, 2), sizes, transposed=True), out.astype(dtype))
    same(tgmm(lhs, grads, sizes), weight_grads.astype(dtype))


def lower_for_cuda(function, num_rows, k, n, num_experts):
    rhs = (num_experts, k, n) if function is gmm else (num_rows, n)
    operands = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((num_rows, k), rhs)]
    traced = function.trace(*operands, jax.ShapeDtypeStruct((num_experts,), jnp.int32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def dimensions(text):
    return [int(size) for size in text.split("x")]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 600) | st.sampled_from([0, 128, 129, 256, 600]), min_size=5, max_size=5))
def test_any_routing_matches_numpy_and_unused_nan_stays_out(ends):
    check_against_numpy(np.diff(sorted(ends), prepend=0), 600)


@pytest.mark.parametrize(
    ("sizes", "num_rows"),
    [([1], 1), ([0], 1), ([700], 700), ([0, 0, 513, 0], 513), ([0, 2, *[0] * 13, 1], 4)],
    ids=["one row", "no row", "one expert", "every overflow tile full", "decoding"],
)
def test_edge_shapes_match_numpy(sizes, num_rows):
    check_against_numpy(sizes, num_rows)


def test_bfloat16_is_accumulated_in_float32():
    check_against_numpy([900, 0, 90], 1000, jnp.bfloat16, k=300)


def test_nan_in_one_experts_rows_stays_with_that_expert():
    sizes = jnp.int32([150, 300, 150])
    lhs = jnp.ones((600, 5)).at[150:450].set(jnp.nan)
    np.testing.assert_array_equal(gmm(lhs, jnp.ones((3, 5, 3)), sizes)[:, 0], 5 * lhs[:, 0])
    np.testing.assert_array_equal(tgmm(lhs, lhs[:, :3], sizes)[:, 0, 0], [150, np.nan, 150])


@pytest.mark.parametrize(("num_rows", "num_experts", "most"), [(196608, 128, 1.34), (16384, 8, 1.25), (8, 128, 1)])
def test_padded_rows_counts_the_products_in_the_program(num_rows, num_experts, most):
    program = lower_for_cuda(gmm, num_rows, 64, 32, num_experts)
    results = re.findall(r"dot_general.*-> tensor<([\dx]+)x32xbf16>", program)
    multiplied = sum(math.prod(dimensions(result)) for result in results)
    uniform = np.bincount(np.arange(num_rows) % num_experts, minlength=num_experts)
    skewed = np.bincount([0], minlength=num_experts) * num_rows
    assert batched.padded_rows(uniform, num_rows) == batched.padded_rows(skewed, num_rows) == multiplied
    assert num_rows <= multiplied <= most * num_rows


@pytest.mark.parametrize("function", [gmm, tgmm], ids=["gmm", "tgmm"])
@pytest.mark.parametrize(("k", "n"), [(1536, 512), (256, 1536)])
def test_published_shape_needs_no_large_array_and_no_control_flow(function, k, n):
    num_rows = 24576 * 8
    program = lower_for_cuda(function, num_rows, k, n, 128)
    arrays = re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)>", program)
    assert max(math.prod(dimensions(shape)) * int(bits) for shape, bits in arrays) <= 2 * num_rows * 1536 * 16
    assert not re.search(r"ragged_dot|stablehlo\.(while|case|if)\b", program)


@pytest.mark.parametrize("function", [gmm, tgmm], ids=["gmm", "tgmm"])
def test_indices_count_rows_so_int32_is_enough_for_huge_operands(function):
    program = lower_for_cuda(function, 2**20, 4096, 4096, 64)
    sizes = [dimensions(shape) for shape in re.findall(r"tensor<([\dx]+)x\w+>", program)]
    assert max(map(math.prod, sizes)) > 2**31 > max(map(max, sizes))
