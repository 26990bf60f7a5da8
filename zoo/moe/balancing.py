"""Keeping the experts' loads even. Everything here is per layer, never pooled over layers."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.config import Balancing, RouterConfig
from zoo.moe.router import RouterStats


def balance_loss(stats: RouterStats, whole: RouterStats | None = None) -> Float[Array, "*layers"]:
    """`E · Σ_e load_e · probability_e`, both as shares: 1 at perfect balance, and E / K at worst.

    If `stats` covers part of a batch, pass the batch's as `whole`, and the parts' losses add up to the batch's.
    """
    whole = stats if whole is None else whole
    counts = whole.counts.astype(jnp.float32)
    load = counts / jnp.maximum(counts.sum(-1, keepdims=True), 1)
    return counts.shape[-1] * (load * stats.probabilities).sum(-1) / jnp.maximum(whole.tokens, 1).astype(jnp.float32)


def router_z_loss(stats: RouterStats) -> Float[Array, "*layers"]:
    """The mean squared log-sum-exp of the logits."""
    return stats.squared_log_normalizers / jnp.maximum(stats.tokens, 1).astype(jnp.float32)


def next_selection_bias(
    bias: Float[Array, "L E"],
    counts: Int[Array, "L E"],
    margins: Float[Array, "parts L T E"] | None,
    config: RouterConfig,
) -> Float[Array, "L E"]:
    """The selection bias for the next step, from the counts and margins of this step's whole batch."""
    total = counts.sum(1, keepdims=True)
    match config.balancing:
        case Balancing.BIAS:
            mean = total.astype(jnp.float32) / counts.shape[1]
            return bias + config.bias_rate * jnp.sign(mean - counts.astype(jnp.float32))
        case Balancing.QUANTILE if margins is not None:
            threshold = _kth_largest(margins, jnp.maximum(total // counts.shape[1], 1))
            return jnp.where(total > 0, threshold.mean(1, keepdims=True) - threshold, bias)
        case _:
            return bias


def _kth_largest(values: Float[Array, "parts L T E"], k: Int[Array, "L 1"]) -> Float[Array, "L E"]:
    """Exact, by bisection on the bits. Unlike a sort, it only sums over tokens, so they stay on their devices."""
    sign = jnp.uint32(1 << 31)
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    keys = jnp.where(bits >= sign, ~bits, bits | sign)  # these order as the floats do

    def try_bit(step: Array, found: Array) -> Array:
        trial = found | (sign >> jnp.uint32(step))
        return jnp.where((keys >= trial[None, :, None]).sum((0, 2)) >= k, trial, found)

    found = lax.fori_loop(0, 32, try_bit, jnp.zeros(values.shape[1::2], jnp.uint32))
    return lax.bitcast_convert_type(jnp.where(found >= sign, found ^ sign, ~found), jnp.float32)
