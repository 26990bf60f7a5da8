"""Dropless work on buffers of a fixed size: what does not fit in one round takes another.

A buffer for the worst routing would be as many times too long as there are devices, and an accelerator would work
through all of it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

HEADROOM = 1.25
"""A round's rows, over a device's even share of them."""


def round_rows(share: int, most: int) -> int:
    """The rows in one round, for a device that expects `share` rows and can receive `most`."""
    return min(8 * math.ceil(HEADROOM * share / 8), most)


def within_round(
    starts: Int[Array, "*slices"], sizes: Int[Array, "*slices"], index: Int[Array, ""], length: int
) -> tuple[Int[Array, "*slices"], Int[Array, "*slices"]]:
    """What lies in round `index` of each slice of rows: where it starts in the round's buffer, and its size."""
    first, last = (jnp.clip(edge - index * length, 0, length) for edge in (starts, starts + sizes))
    return first, last - first


def sum_rounds(one_round: Callable[..., Array], count: Int[Array, ""] | None, indices: Any, inputs: Any) -> Array:
    """The sum of `one_round(index, indices, inputs)` over `count` rounds; None is just one.

    The gradient reaches `inputs` alone. The first round keeps its activations for it, and later ones are recomputed.
    """
    return one_round(jnp.int32(0), indices, inputs) if count is None else _sum(one_round, count, indices, inputs)


def _forward(one_round: Callable[..., Array], count: Array, indices: Any, inputs: Any) -> tuple[Array, Any]:
    y, pullback = jax.vjp(partial(one_round, jnp.int32(0), indices), inputs)
    y = lax.fori_loop(jnp.int32(1), count, lambda index, y: y + one_round(index, indices, inputs), y)
    return y, (pullback, count, indices, inputs)


def _backward(one_round: Callable[..., Array], saved: Any, dout: Array) -> tuple[None, None, Any]:
    first_pullback, count, indices, inputs = saved

    def add_round(index: Array, grads: Any) -> Any:
        return jax.tree.map(jnp.add, grads, jax.vjp(partial(one_round, index, indices), inputs)[1](dout))

    return None, None, *lax.fori_loop(jnp.int32(1), count, add_round, first_pullback(dout))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(one_round: Callable[..., Array], count: Array, indices: Any, inputs: Any) -> Array:
    """Autodiff cannot reverse a loop whose length depends on the data."""
    zeros = jnp.zeros_like(jax.eval_shape(one_round, count, indices, inputs))
    return lax.fori_loop(jnp.int32(0), count, lambda index, y: y + one_round(index, indices, inputs), zeros)


_sum.defvjp(_forward, _backward)
