"""Rotary position embedding (Su et al., 2021), with YaRN (Peng et al., 2023) or Llama 3's scaling."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from zoo.config import ModelConfig, RopeConfig


class Rotation(NamedTuple):
    """The cosine and sine of each position's angles. B is 1 where every row has the same positions."""

    cos: Float[Array, "B S 1 pairs"]
    sin: Float[Array, "B S 1 pairs"]

    @staticmethod
    def at(positions: Int[Array, "B S"], config: ModelConfig) -> "Rotation":
        rope = config.attention.rope
        angles = positions[..., None, None].astype(jnp.float32) * _frequencies(rope, config.rope_dim)[None, None, None]
        return Rotation(rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles))

    def only_if(self, rotates: Bool[Array, ""]) -> "Rotation":
        return Rotation(jnp.where(rotates, self.cos, 1), jnp.where(rotates, self.sin, 0))

    def __call__(self, x: Float[Array, "B S heads D"], interleaved: bool) -> Float[Array, "B S heads D"]:
        """Rotate the start of each head. The pairs always come out halved: queries and keys need only agree."""
        pairs = self.cos.shape[-1]
        turning, rest = jnp.split(x.astype(jnp.float32), [2 * pairs], axis=-1)
        a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin, rest], -1).astype(x.dtype)


def _frequencies(rope: RopeConfig, dim: int) -> np.ndarray:
    pair = np.arange(dim // 2)
    frequencies = rope.base ** (-2 * pair / max(dim, 1))
    if rope.yarn_factor is not None:
        # The pairs that turn beta_fast and beta_slow times within the original context.
        low, high = (
            dim * math.log(rope.yarn_original_len / (2 * math.pi * turns)) / (2 * math.log(rope.base))
            for turns in (rope.yarn_beta_fast, rope.yarn_beta_slow)
        )
        if rope.yarn_truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        stretched = np.clip((pair - low) / (high - low or 1e-3), 0, 1)
        frequencies *= 1 - stretched + stretched / rope.yarn_factor
    if rope.llama3_factor is not None:
        turns = rope.llama3_original_len * frequencies / (2 * math.pi)
        kept = np.clip((turns - rope.llama3_slow) / (rope.llama3_fast - rope.llama3_slow), 0, 1)
        frequencies *= kept + (1 - kept) / rope.llama3_factor
    return frequencies.astype(np.float32)
