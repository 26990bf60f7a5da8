"""Kernel problems with independent answers. `benchmarks/gpu.py` runs them on a real device too."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zoo.kernels.grouped_matmul import grouped_matmul

# Group sizes, M, K and N.
PRODUCTS = {
    "ragged and idle groups, unused rows": ([0, 131, 3, 0, 70, 0], 400, 128, 320),
    "groups that end on tile edges": ([128, 64, 64], 256, 192, 64),
    "one expert takes everything": ([0, 0, 1300, 0], 1300, 72, 40),
    "one row, odd widths": ([1], 1, 33, 160),
    "no row": ([0, 0], 8, 64, 64),
}


def product_problem(sizes, num_rows, k, n):
    """Operands, NaN wherever unused, and NumPy's results. Small integers make every sum exact in float32."""
    rng = np.random.default_rng(0)
    shapes = (num_rows, k), (len(sizes), k, n), (num_rows, n)
    lhs, weights, grads = (rng.integers(-4, 9, shape).astype(np.float32) for shape in shapes)
    lhs[sum(sizes) :] = grads[sum(sizes) :] = weights[np.equal(sizes, 0)] = np.nan
    out, lhs_grads, weight_grads = map(np.zeros_like, (grads, lhs, weights))
    for expert, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        out[rows] = lhs[rows] @ weights[expert]
        lhs_grads[rows] = grads[rows] @ weights[expert].T
        weight_grads[expert] = lhs[rows].T @ grads[rows]
    return [jnp.asarray(array.astype(jnp.bfloat16)) for array in (lhs, weights, grads, out, lhs_grads, weight_grads)]


@partial(jax.jit, static_argnums=0)
def product_and_gradients(implementation, lhs, weights, grads, sizes):
    out, pullback = jax.vjp(partial(grouped_matmul, group_sizes=sizes, implementation=implementation), lhs, weights)
    return out, *pullback(grads)


class Attention(NamedTuple):
    length: int
    heads: int = 2
    kv_heads: int = 2
    head_dim: int = 8
    value_dim: int = 8
    window: int | None = None
    sinks: bool = False
    dtype: str = "float32"

    def draw(self):
        """q, k, v, starts, sinks and a cotangent. Row 0 is one document; row 1 has long, short and one-token ones."""
        rng, positions = np.random.default_rng(0), np.arange(self.length, dtype=np.int32)

        def normal(heads, width, scale=1.0):
            return (scale * rng.standard_normal((2, self.length, heads, width), np.float32)).astype(
                jnp.dtype(self.dtype)
            )

        begins = (rng.random(self.length) < 0.3) & (positions > 0.8 * self.length) | (positions == self.length // 5)
        starts = np.stack([0 * positions, np.maximum.accumulate(positions * begins)])
        q, k = normal(self.heads, self.head_dim, self.head_dim**-0.5), normal(self.kv_heads, self.head_dim)
        sinks = rng.standard_normal(self.heads, np.float32) if self.sinks else None
        return q, k, normal(self.kv_heads, self.value_dim), starts, sinks, normal(self.heads, self.value_dim)


def dense_attention(q, k, v, starts, sinks, window):
    """Every logit at once, in float32, with the sink as one more column."""
    q, k, v = (jnp.repeat(array, q.shape[2] // array.shape[2], axis=2).astype(jnp.float32) for array in (q, k, v))
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])[None]
    seen = (starts[:, :, None] == starts[:, None]) & ((distance >= 0) & (distance < (window or q.shape[1])))[None]
    logits = jnp.where(seen[:, None], jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest"), -jnp.inf)
    if sinks is not None:
        logits = jnp.concatenate([logits, jnp.broadcast_to(sinks[:, None, None], (*logits.shape[:3], 1))], axis=3)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits)[..., : q.shape[1]], v, precision="highest")


@partial(jax.jit, static_argnums=(0, 1))
def attention_and_gradients(kernel, window, q, k, v, starts, sinks, dout):
    out, pullback = jax.vjp(lambda q, k, v, sinks: kernel(q, k, v, starts, sinks, window), q, k, v, sinks)
    return jax.tree.leaves((out, pullback(dout.astype(out.dtype))))
