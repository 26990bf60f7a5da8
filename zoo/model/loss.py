"""Cross-entropy that never holds all the logits."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Integer

from zoo.mesh import batch_shards, per_shard
from zoo.model.transformer import Transformer

# Each chunk adds to the whole [V, H] gradient, so chunks that are too short spend their time on that.
_CHUNK_LOGITS, _MIN_CHUNK_ROWS = 2**21, 512


def cross_entropy(
    model: Transformer, hidden: Float[Array, "B S H"], targets: Integer[Array, "B S"], counted: Bool[Array, "B S"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Sums over the counted tokens: the training objective, output z-loss included, and plain cross-entropy."""
    config = model.config

    def on_device(batch: tuple[Array, Array, Array], matrix: Array) -> Array:
        hidden, targets, counted = (array.reshape(-1, *array.shape[2:]) for array in batch)
        sums = _sums(config.logit_multiplier, config.z_loss_weight, hidden, matrix, targets, counted)
        return jnp.pad(jnp.stack(sums)[None], [(0, len(batch[0]) - 1), (0, 0)])

    padding = [(0, -len(hidden) % batch_shards())]
    batch = tuple(jnp.pad(array, padding + [(0, 0)] * (array.ndim - 1)) for array in (hidden, targets, counted))
    objective, nats = per_shard(on_device, batch, model.output_matrix.astype(hidden.dtype)).sum(0)
    return objective, lax.stop_gradient(nats)


def chunk_rows(vocab_size: int) -> int:
    """The most tokens whose logits exist at once."""
    return max(_MIN_CHUNK_ROWS, _CHUNK_LOGITS // vocab_size)


def _over_chunks(
    multiplier: float, z_weight: float, hidden: Array, matrix: Array, targets: Array, counted: Array
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """The sums, and the objective's gradients, taken while each chunk's logits are at hand. Unused, they are free."""
    length, vocab = len(hidden), len(matrix)
    count = -(-length // chunk_rows(vocab))
    size = -(-length // count)

    def chunks(array: Array) -> Array:
        padding = [(0, count * size - length)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(count, size, *array.shape[1:])

    def chunk(d_matrix: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array, Array]]:
        x, targets, counted = rows
        weight = counted.astype(jnp.float32)
        logits = multiplier * jnp.einsum("th,vh->tv", x, matrix, preferred_element_type=jnp.float32)
        top = logits.max(1)
        shares = jnp.exp(logits - top[:, None])
        total = shares.sum(1)
        normalizer = top + jnp.log(total)
        nats = weight * (normalizer - jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0])
        # The gradient is `scale · shares - one_hot`. Both parts are applied to the narrow side, never to the logits.
        scale = (multiplier * weight * (1 + 2 * z_weight * normalizer) / total)[:, None]
        shares, scaled = shares.astype(x.dtype), (scale * x.astype(jnp.float32)).astype(x.dtype)
        dx = scale * jnp.dot(shares, matrix, preferred_element_type=jnp.float32)
        dx -= multiplier * weight[:, None] * matrix[targets].astype(jnp.float32)
        # Built as [H, V]: XLA on CPU is slow to sum over the rows of a product's first operand.
        d_matrix += jnp.dot(lax.optimization_barrier(scaled.T), shares, preferred_element_type=jnp.float32)
        return d_matrix, (nats + z_weight * weight * normalizer**2, nats, dx.astype(x.dtype))

    targets = jnp.where(counted, targets, 0)
    rows = chunks(hidden), chunks(targets), chunks(counted)
    d_matrix, (objective, nats, dx) = lax.scan(chunk, jnp.zeros(matrix.shape[::-1]), rows)
    hits = jnp.where(counted[:, None], multiplier * hidden.astype(jnp.float32), 0)
    d_matrix = d_matrix.T.at[targets].add(-hits)
    return (objective.sum(), nats.sum()), (dx.reshape(count * size, -1)[:length], d_matrix.astype(matrix.dtype))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sums(multiplier: float, z_weight: float, *arrays: Array) -> tuple[Array, Array]:
    return _over_chunks(multiplier, z_weight, *arrays)[0]


def _backward(_multiplier: float, _z_weight: float, grads: tuple[Array, Array], cotangents: Any) -> tuple[Any, ...]:
    return *((cotangents[0] * grad.astype(jnp.float32)).astype(grad.dtype) for grad in grads), None, None


_sums.defvjp(_over_chunks, _backward)
