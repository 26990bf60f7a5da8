"""Causal attention in blocks: memory grows with the sequence, not its square, and masked blocks are skipped.

A query sees the keys from `first` up to itself. That one number covers windows, packed documents and padding.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.mesh import per_shard

_BLOCK = 256
_MASKED = -1e30


def causal_attention(
    q: Float[Array, "B S heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads Dv"],
    first: Int[Array, "B S"],
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "B S heads Dv"]:
    """Attention over already scaled queries. A sink is a logit that takes a share and adds no value."""
    out, log_normalizer = per_shard(lambda arrays, _: _in_blocks(*arrays), (q, k, v, first))
    if sinks is None:
        return out
    kept = jax.nn.sigmoid(log_normalizer - sinks.astype(jnp.float32)[None, None])
    return out * kept[..., None].astype(out.dtype)


def _in_blocks(q: Array, k: Array, v: Array, first: Array) -> tuple[Array, Array]:
    batch, length, heads, _ = q.shape
    kv_heads = k.shape[2]
    count = -(-length // _BLOCK)
    size = -(-length // count)
    padding = count * size - length

    def blocks(array: Array) -> Array:
        """`[count, B, kv_heads, rows, D]`, where the heads that share keys are further rows of one product."""
        array = jnp.pad(array, [(0, 0), (0, padding), (0, 0), (0, 0)])
        array = array.reshape(batch, count, size, kv_heads, -1, array.shape[-1]).transpose(1, 0, 3, 4, 2, 5)
        return array.reshape(count, batch, kv_heads, -1, array.shape[-1])

    def joined(array: Array) -> Array:
        array = array.reshape(count, batch, heads, size, -1).transpose(1, 0, 3, 2, 4)
        return array.reshape(batch, count * size, heads, -1)[:, :length]

    first = jnp.pad(first, [(0, 0), (0, padding)], mode="edge").reshape(batch, count, size).swapaxes(0, 1)
    out, log_normalizer = _attend(blocks(q), blocks(k), blocks(v), first)
    return joined(out), joined(log_normalizer)[..., 0]


def _dot(formula: str, lhs: Array, rhs: Array) -> Array:
    return jnp.einsum(formula, lhs.astype(rhs.dtype), rhs, preferred_element_type=jnp.float32)


def _logits(q: Array, k: Array, first: Array, i: Array | int, j: Array | int) -> Array:
    """Query block `i` against key block `j`."""
    batch, size = first.shape
    keys, queries = j * size + jnp.arange(size)[None, None], i * size + jnp.arange(size)[None, :, None]
    mask = jnp.where((first[..., None] <= keys) & (keys <= queries), 0, _MASKED)
    logits = _dot("bhqd,bhkd->bhqk", q, k)
    return (logits.reshape(batch, -1, size, size) + mask[:, None]).reshape(logits.shape)


def _forward(q: Array, k: Array, v: Array, first: Array) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    def query_block(block: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        i, queries, first = block

        def partial_sums(j: Array, floor: Array | float) -> tuple[Array, Array, Array]:
            logits = _logits(queries, k[j], first, i, j)
            top = jnp.maximum(floor, logits.max(-1, keepdims=True))
            shares = jnp.exp(logits - top)
            return top, shares.sum(-1, keepdims=True), _dot("bhqk,bhkd->bhqd", shares, v[j])

        def merge(j: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, total, out = partial_sums(j, sums[0])
            decay = jnp.exp(sums[0] - top)
            return top, total + decay * sums[1], out + decay * sums[2]

        sums = partial_sums(i, _MASKED)  # the diagonal block, where every query sees at least itself
        if len(q) > 1:
            sums = lax.fori_loop(first.min() // first.shape[1], i, merge, sums)
        top, total, out = sums
        return (out / total).astype(q.dtype), top + jnp.log(total)

    results = lax.map(query_block, (jnp.arange(len(q)), q, first))
    return results, (q, k, v, first, *results)


def _backward(saved: tuple[Array, ...], cotangents: tuple[Array, Array]) -> tuple[Array, Array, Array, None]:
    q, k, v, first, out, log_normalizer = saved
    dout, d_log_normalizer = cotangents
    offset = (dout.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1, keepdims=True) - d_log_normalizer
    offset = lax.optimization_barrier(offset)  # fused into a product, this sum slows it

    def query_block(totals: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[Any, Array]:
        i, queries, first, log_normalizer, dout, offset, queries_t, dout_t = block

        def key_block(j: Array | int, totals: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            dq, dk, dv = totals
            shares = jnp.exp(_logits(queries, k[j], first, i, j) - log_normalizer)
            d_logits = shares * (_dot("bhqd,bhkd->bhqk", dout, v[j]) - offset)
            return (
                dq + _dot("bhqk,bhkd->bhqd", d_logits, k[j]),
                dk.at[j].add(_dot("bhdq,bhqk->bhdk", queries_t, d_logits.astype(q.dtype))),
                dv.at[j].add(_dot("bhdq,bhqk->bhdk", dout_t, shares.astype(q.dtype))),
            )

        start = (jnp.zeros(queries.shape), *totals)
        lowest = first.min() // first.shape[1]
        dq, dk, dv = lax.fori_loop(lowest, i + 1, key_block, start) if len(q) > 1 else key_block(0, start)
        return (dk, dv), dq.astype(q.dtype)

    # dk and dv are built transposed: XLA on CPU is slow to sum over the rows of a product's first operand.
    blocks = jnp.arange(len(q)), q, first, log_normalizer, dout, offset, q.mT, dout.mT
    (dk, dv), dq = lax.scan(query_block, (jnp.zeros(k.mT.shape), jnp.zeros(v.mT.shape)), blocks)
    return dq, dk.mT.astype(k.dtype), dv.mT.astype(v.dtype), None


@jax.custom_vjp
def _attend(q: Array, k: Array, v: Array, first: Array) -> tuple[Array, Array]:
    """The output and each query's log-sum-exp, by FlashAttention's recurrences."""
    return _forward(q, k, v, first)[0]


_attend.defvjp(_forward, _backward)
