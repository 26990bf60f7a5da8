"""The keys and values of the tokens so far, and attention over them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.config import ModelConfig

BLOCK = 128
_MASKED = -1e30


class Cache(NamedTuple):
    """Every layer's keys and values. The rows of a batch are padded on the left, so all write to the same slot."""

    keys: Float[Array, "L B kv_heads slots D"]
    values: Float[Array, "L B kv_heads slots Dv"]

    @staticmethod
    def empty(config: ModelConfig, batch: int, slots: int) -> "Cache":
        shape, dtype = (config.num_layers, batch, config.attention.kv_heads, slots), config.dtype.value
        return Cache(jnp.zeros((*shape, config.head_dim), dtype), jnp.zeros((*shape, config.value_dim), dtype))

    @property
    def slots(self) -> int:
        return self.keys.shape[3]

    def grown(self, slots: int) -> "Cache":
        return jax.tree.map(lambda a: jnp.pad(a, [(0, 0)] * 3 + [(0, slots - self.slots), (0, 0)]), self)

    def attend(
        self,
        layer: Int[Array, ""],
        start: Int[Array, ""],
        first: Int[Array, "B S"],
        q: Float[Array, "B S heads D"],
        k: Float[Array, "B S kv_heads D"],
        v: Float[Array, "B S kv_heads Dv"],
        sinks: Float[Array, " heads"] | None,
    ) -> tuple[Float[Array, "B S heads Dv"], "Cache"]:
        """Store `k` and `v` from slot `start` on. Each query then sees the slots from `first` to its own."""
        cache = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice(old, new.swapaxes(1, 2)[None], (layer, 0, 0, start, 0)),
            self,
            Cache(k, v),
        )
        batch, length, heads, _ = q.shape
        q = q.reshape(batch, length, k.shape[2], -1, q.shape[-1])
        own = start + jnp.arange(length)[None, :, None]

        def merge(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            keys, values = (lax.dynamic_slice_in_dim(array[layer], block * BLOCK, BLOCK, 2) for array in cache)
            slots = block * BLOCK + jnp.arange(BLOCK)[None, None]
            seen = ((first[..., None] <= slots) & (slots <= own))[:, :, None, None]
            logits = jnp.einsum("bshgd,bhkd->bshgk", q, keys, preferred_element_type=jnp.float32)
            logits = jnp.where(seen, logits, -jnp.inf)
            top = jnp.maximum(sums[0], logits.max(-1, keepdims=True))
            shares, decay = jnp.exp(logits - top), jnp.exp(sums[0] - top)
            out = jnp.einsum("bshgk,bhkd->bshgd", shares, values.astype(jnp.float32))
            return top, decay * sums[1] + shares.sum(-1, keepdims=True), decay * sums[2] + out

        # A sink is one more logit, with no value. Without one, this logit is too low to take any share.
        sink = _MASKED if sinks is None else sinks.astype(jnp.float32).reshape(*q.shape[2:4], 1)
        top = jnp.broadcast_to(sink, (*q.shape[:4], 1))
        sums = top, jnp.ones_like(top), jnp.zeros((*q.shape[:4], v.shape[-1]))
        _, total, out = lax.fori_loop(first.min() // BLOCK, (start + length - 1) // BLOCK + 1, merge, sums)
        return (out / total).astype(q.dtype).reshape(batch, length, heads, -1), cache
