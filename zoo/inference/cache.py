"""The keys and values of the tokens so far, and attention over them."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from zoo.config import ModelConfig
from zoo.kernels.stacks import times_transposed, to_bits, widened

# Attention goes over the slots in blocks. A step wastes less on small ones, and a prompt's products like large ones.
_STEP_BLOCK, _PROMPT_BLOCK = 128, 256
_MASKED = -1e30


class Cache(NamedTuple):
    """Every layer's keys and values, as bits if they are bfloat16.

    The rows of a batch are padded on the left, so that all write to the same slot.
    """

    keys: Shaped[Array, "L B kv_heads slots D"]
    values: Shaped[Array, "L B kv_heads Dv slots"]

    @staticmethod
    def empty(config: ModelConfig, batch: int, slots: int) -> "Cache":
        heads = config.num_layers, batch, config.attention.kv_heads
        shapes = (*heads, slots, config.head_dim), (*heads, config.value_dim, slots)
        return Cache(*(to_bits(jnp.zeros(shape, config.dtype.value)) for shape in shapes))

    @property
    def slots(self) -> int:
        return self.keys.shape[3]

    def grown(self, slots: int) -> "Cache":
        heads, more = [(0, 0)] * 3, (0, slots - self.slots)
        return Cache(jnp.pad(self.keys, [*heads, more, (0, 0)]), jnp.pad(self.values, [*heads, (0, 0), more]))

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
        q, k, v = lax.optimization_barrier((q, to_bits(k), to_bits(v)))  # fused into the writes, RoPE is not vectorised
        cache = Cache(
            lax.dynamic_update_slice(self.keys, k.transpose(0, 2, 1, 3)[None], (layer, 0, 0, start, 0)),
            lax.dynamic_update_slice(self.values, v.transpose(0, 2, 3, 1)[None], (layer, 0, 0, 0, start)),
        )
        batch, length = first.shape
        size = math.gcd(length, _PROMPT_BLOCK)
        q, first = (array.reshape(batch, -1, size, *array.shape[2:]).swapaxes(0, 1) for array in (q, first))
        starts = start + jnp.arange(0, length, size)
        out = lax.map(lambda block: cache._read(layer, sinks, *block), (starts, first, q))
        return out.swapaxes(0, 1).reshape(batch, length, *out.shape[3:]).astype(q.dtype), cache

    def _read(self, layer: Array, sinks: Array | None, start: Array, first: Array, q: Array) -> Array:
        """Attention for a block of queries, over only the blocks of slots that they see."""
        (batch, length, heads, width), (kv_heads, value_width) = q.shape, self.values.shape[2:4]
        # The heads that share keys are further rows of one product.
        queries = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, width)
        own, size = start + jnp.arange(length)[None, :, None], max(length, _STEP_BLOCK)

        def merge(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            at = block * size
            keys = lax.dynamic_slice(self.keys, (layer, 0, 0, at, 0), (1, batch, kv_heads, size, width))
            values = lax.dynamic_slice(self.values, (layer, 0, 0, 0, at), (1, batch, kv_heads, value_width, size))
            slots = at + jnp.arange(size)[None, None]
            mask = jnp.where((first[..., None] <= slots) & (slots <= own), 0, -jnp.inf)
            logits = times_transposed(queries, keys[0])
            logits = (logits.reshape(batch, heads, length, size) + mask[:, None]).reshape(logits.shape)
            top = jnp.maximum(sums[0], logits.max(-1, keepdims=True))
            shares, decay = jnp.exp(logits - top), jnp.exp(sums[0] - top)
            out = times_transposed(shares, values[0])
            return top, decay * sums[1] + shares.sum(-1, keepdims=True), decay * sums[2] + out

        # A sink is one more logit, with no value. Without one, this logit is too low to take any share.
        sink = _MASKED if sinks is None else widened(sinks)[None, :, None]
        top = jnp.broadcast_to(sink, (batch, heads, length)).reshape(batch, kv_heads, -1, 1)
        sums = top, jnp.ones_like(top), jnp.zeros((*top.shape[:3], value_width))
        _, total, out = lax.fori_loop(first.min() // size, (start + length - 1) // size + 1, merge, sums)
        return (out / total).reshape(batch, heads, length, -1).swapaxes(1, 2)
