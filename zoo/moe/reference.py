"""The expert layer written the slow, obvious way. The tests and `zoo.bench` hold every backend to it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from zoo.moe.activation import Activation, swiglu
from zoo.moe.mlp import ExpertWeights


def reference_moe(
    x: Float[Array, "T H"],
    experts: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    arrays: ExpertWeights,
    activation: Activation = swiglu,
) -> Float[Array, "T H"]:
    """Every token goes through every expert, in float32, and takes the share that its weights give each."""
    x, weights, arrays = jax.tree.map(lambda array: array.astype(jnp.float32), (x, weights, arrays))

    def affine(rows: Array, matrix: Array, bias: Array | None) -> Array:
        return jnp.dot(rows, matrix, precision=lax.Precision.HIGHEST) + (0 if bias is None else bias[None])

    @jax.checkpoint
    def add_expert(y: Array, scanned: tuple[Array, ExpertWeights]) -> tuple[Array, None]:
        index, expert = scanned
        hidden = activation(affine(x, expert.w_gate, expert.b_gate), affine(x, expert.w_up, expert.b_up))
        share = jnp.where(experts == index, weights, 0).sum(1, keepdims=True)
        return y + share * affine(hidden, expert.w_down, expert.b_down), None

    return lax.scan(add_expert, jnp.zeros_like(x), (jnp.arange(len(arrays.w_gate)), arrays))[0]


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The size of the difference over the size of `expected`: 1 for an all-zero answer, and NaN for a NaN."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30))
