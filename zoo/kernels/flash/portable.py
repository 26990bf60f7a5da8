"""Attention in plain XLA, for any accelerator. Its one loop has a fixed count, so a GPU never waits for the host."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_BLOCK = 512


def first_keys(starts: Int[Array, "B S"], window: Int[Array, ""] | int) -> Int[Array, "B S"]:
    """The first key that each query sees, given where its document starts."""
    return jnp.maximum(starts, jnp.arange(starts.shape[1])[None] - window + 1)


def pad_length(array: Array, multiple: int) -> Array:
    """Lengthen the sequences. No real query sees what follows it, so the padding needs no mask."""
    return jnp.pad(array, [(0, 0), (0, -array.shape[1] % multiple)] + [(0, 0)] * (array.ndim - 2))


def portable_attention(
    q: Float[Array, "B S heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads Dv"],
    first: Int[Array, "B S"],
    sinks: Float[Array, " heads"] | None,
    reach: int,
) -> Float[Array, "B S heads Dv"]:
    """A block of queries at a time, against all the keys within `reach` of it. No query may see more than that many."""
    (batch, length, heads, _), kv_heads, dtype = q.shape, k.shape[2], q.dtype
    size = -(-length // -(-length // _BLOCK))
    # float32, because the gradients of the keys and values add up over the blocks.
    q, k, v, first = (pad_length(array, size) for array in (q, k.astype(jnp.float32), v.astype(jnp.float32), first))
    count, span = q.shape[1] // size, min(size + reach - 1, q.shape[1])

    @jax.checkpoint
    def attend(block: tuple[Array, Array, Array]) -> Array:
        top, queries, first = block
        lowest = jnp.maximum(top + size - span, 0)
        keys, values = (lax.dynamic_slice_in_dim(array, lowest, span, axis=1).astype(dtype) for array in (k, v))
        rows, columns = top + jnp.arange(size)[None, :, None], lowest + jnp.arange(span)[None, None]
        seen = (first[..., None] <= columns) & (columns <= rows)
        logits = jnp.einsum("bqhgd,bkhd->bhgqk", queries, keys, preferred_element_type=jnp.float32)
        logits = jnp.where(seen[:, None, None], logits, -jnp.inf)
        normalizer = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        if sinks is not None:
            normalizer = jnp.logaddexp(normalizer, sinks.astype(jnp.float32).reshape(1, kv_heads, -1, 1, 1))
        return jnp.einsum("bhgqk,bkhd->bqhgd", jnp.exp(logits - normalizer).astype(dtype), values)

    blocks = q.reshape(batch, count, size, kv_heads, heads // kv_heads, -1), first.reshape(batch, count, size)
    out = lax.map(attend, (jnp.arange(count) * size, *(array.swapaxes(0, 1) for array in blocks)))
    return out.swapaxes(0, 1).reshape(batch, count * size, heads, -1)[:, :length]
