"""RMSNorm."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.config import ModelConfig
from zoo.model.linear import Linear


def rms_norm(
    x: Float[Array, "*rows D"], gain: Float[Array, " D"] | None = None, eps: float = 1e-6
) -> Float[Array, "*rows D"]:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide if gain is None else wide * jnp.broadcast_to(gain.astype(jnp.float32), x.shape)).astype(x.dtype)


class Norm(eqx.Module):
    """RMSNorm of the residual stream, optionally followed by Grug's low-rank gate."""

    gain: Float[Array, "*layers H"]
    gate_in: Linear | None
    gate_out: Linear | None
    eps: float = eqx.field(static=True)

    @staticmethod
    def init(key: PRNGKeyArray, config: ModelConfig) -> "Norm":
        width, rank = config.hidden_dim, config.norm_gate_rank
        if rank is None:
            return Norm(jnp.ones(width), None, None, config.norm_eps)
        first, second = jax.random.split(key)
        return Norm(jnp.ones(width), Linear.init(first, width, rank), Linear.init(second, rank, width), config.norm_eps)

    def __call__(self, x: Float[Array, "*rows H"]) -> Float[Array, "*rows H"]:
        x = rms_norm(x, self.gain, self.eps)
        if self.gate_in is None or self.gate_out is None:
            return x
        return x * jax.nn.sigmoid(self.gate_out(jax.nn.silu(self.gate_in(x))))
