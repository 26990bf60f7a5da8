import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.cases import PRODUCTS, product_and_gradients, product_problem
from zoo.config import GroupedMatmul
from zoo.kernels.grouped_matmul import grouped_matmul

# The Hopper kernels need the interpreter, and have their own file.
IN_XLA = [GroupedMatmul.TILED, GroupedMatmul.BATCHED, GroupedMatmul.RAGGED_DOT]


@pytest.mark.parametrize("implementation", IN_XLA)
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * (index % 2)) for index, name in enumerate(PRODUCTS)]
)
def test_the_product_and_both_gradients_match_numpy(implementation, case):
    lhs, weights, grads, *expected = product_problem(*PRODUCTS[case])
    results = product_and_gradients(implementation, lhs, weights, grads, jnp.int32(PRODUCTS[case][0]))
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, reference, strict=True)


def test_the_default_computes_in_the_rows_dtype():
    lhs, weights, _, out, _, _ = product_problem([2, 1], 4, 3, 5)
    np.testing.assert_array_equal(grouped_matmul(lhs, weights.astype(jnp.float32), jnp.int32([2, 1])), out, strict=True)
