"""RMSNorm."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.config import ModelConfig
from zoo.model.linear import Linear


def rms_norm(
    x: Float[Array, "*rows D"], gain: Float[Array, " D"] | None = None, eps: float = 1e-6
) -> Float[Array, "*rows D"]:
    return _normalize(x, jnp.ones(x.shape[-1]) if gain is None else gain.astype(jnp.float32), eps)


def _forward(x: Array, gain: Array, eps: float) -> tuple[Array, tuple[Array, Array, Array]]:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * jnp.broadcast_to(gain, x.shape)).astype(x.dtype), (x, gain, scale)


def _backward(_eps: float, saved: tuple[Array, Array, Array], dout: Array) -> tuple[Array, Array]:
    x, gain, scale = saved
    unit, dout = x.astype(jnp.float32) * scale, dout.astype(jnp.float32)
    gain, along = jnp.broadcast_to(gain, x.shape), dout * unit
    dx = scale * (dout * gain - unit * jnp.mean(along * gain, axis=-1, keepdims=True))
    return dx.astype(x.dtype), along.sum(tuple(range(x.ndim - 1)))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _normalize(x: Array, gain: Array, eps: float) -> Array:
    """Autodiff would keep three arrays the size of `x` for the backward pass. This keeps `x`."""
    return _forward(x, gain, eps)[0]


_normalize.defvjp(_forward, _backward)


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
