"""W13: an expert's gate and up weights in one array."""

from enum import Enum

import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo.config import MoEBackend


class W13Layout(Enum):
    """The order of W13's columns: all gate then all up, or g0, u0, g1, u1, …"""

    CONCATENATED = "concatenated"
    INTERLEAVED = "interleaved"

    @staticmethod
    def of(backend: MoEBackend) -> "W13Layout":
        match backend:
            case MoEBackend.SONIC_XLA_INTERLEAVED_W13 | MoEBackend.SONIC_XLA_INTERLEAVED_W13_CUSTOM_VJP_DOWN:
                return W13Layout.INTERLEAVED
            case _:
                return W13Layout.CONCATENATED

    def join(self, gate: Float[Array, "*rows I"], up: Float[Array, "*rows I"]) -> Float[Array, "*rows 2*I"]:
        if self is W13Layout.CONCATENATED:
            return jnp.concatenate([gate, up], axis=-1)
        return jnp.stack([gate, up], axis=-1).reshape(*gate.shape[:-1], -1)

    def split(self, w13: Float[Array, "*rows two_I"]) -> tuple[Float[Array, "*rows I"], Float[Array, "*rows I"]]:
        if self is W13Layout.CONCATENATED:
            gate, up = jnp.split(w13, 2, axis=-1)
            return gate, up
        gate, up = jnp.split(w13.reshape(*w13.shape[:-1], -1, 2), 2, axis=-1)
        return gate.squeeze(-1), up.squeeze(-1)
