"""What an expert does between its two products."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Activation = Callable[[Array, Array], Array]


def swiglu(gate: Float[Array, "*shape"], up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`silu(gate) ⊙ up`."""
    return jax.nn.silu(gate) * up


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's activation: clamped inputs, a sharper sigmoid, and `up + 1`."""

    limit: float = 7.0
    alpha: float = 1.702

    def __call__(self, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (jnp.clip(up, -self.limit, self.limit) + 1)
