"""A projection, and a gated MLP made of three."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.moe import swiglu
from zoo.moe.mlp import init_matrix

# What writes to the residual stream starts small, so that each layer starts near the identity and learns sooner.
OUTPUT_SCALE = 0.1


class Linear(eqx.Module):
    weight: Float[Array, "*layers inputs outputs"]
    bias: Float[Array, "*layers outputs"] | None

    @staticmethod
    def init(key: PRNGKeyArray, inputs: int, outputs: int, *, bias: bool = False, scale: float = 1.0) -> "Linear":
        return Linear(init_matrix(key, (inputs, outputs), scale * inputs**-0.5), jnp.zeros(outputs) if bias else None)

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        y = x.reshape(-1, x.shape[-1]) @ self.weight.astype(x.dtype)
        if self.bias is not None:
            y += self.bias.astype(x.dtype)[None]
        return y.reshape(*x.shape[:-1], -1)


class DenseMlp(eqx.Module):
    """SwiGLU for every token: a dense layer's MLP, or a shared expert."""

    gate: Linear
    up: Linear
    down: Linear

    @staticmethod
    def init(key: PRNGKeyArray, hidden_dim: int, width: int) -> "DenseMlp":
        gate, up, down = jax.random.split(key, 3)
        return DenseMlp(
            Linear.init(gate, hidden_dim, width),
            Linear.init(up, hidden_dim, width),
            Linear.init(down, width, hidden_dim, scale=OUTPUT_SCALE),
        )

    def __call__(self, x: Float[Array, "*rows H"]) -> Float[Array, "*rows H"]:
        return self.down(swiglu(self.gate(x), self.up(x)))
