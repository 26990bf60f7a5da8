"""Moving rows between token order and expert order.

An assignment is one of a token's K choices, numbered `t * K + k`. One whose expert is E has none: it sorts last, no
product reads it, and its row of every result is zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


class Dispatch(NamedTuple):
    """Where each assignment goes when they are sorted by expert."""

    token_ids_sort: Int[Array, " M"]
    sorted_assignment_ids: Int[Array, " M"]
    dispatch_positions: Int[Array, "T K"]
    group_sizes: Int[Array, " E"]

    @staticmethod
    def of(order: Int[Array, " M"], group_sizes: Int[Array, " E"], top_k: int) -> "Dispatch":
        positions = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        return Dispatch(order // top_k, order, positions.reshape(-1, top_k), group_sizes)


def count_assignments(experts: Int[Array, "T K"], num_experts: int) -> Int[Array, " E"]:
    return jnp.zeros(num_experts, jnp.int32).at[experts].add(1, mode="drop")


def sort_by_expert(experts: Int[Array, "T K"], num_experts: int) -> Dispatch:
    """A stable sort of the assignments."""
    count = experts.size
    if (num_experts + 1) * count < 2**31:
        # One array of distinct keys sorts several times faster than keys with values.
        order = jnp.sort(experts.reshape(-1) * count + jnp.arange(count), stable=False) % count
    else:
        order = jnp.argsort(experts.reshape(-1))
    return Dispatch.of(order, count_assignments(experts, num_experts), experts.shape[1])


def take(rows: Array, indices: Int[Array, "*shape"]) -> Array:
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sorted_weights(weights: Float[Array, "T K"], dispatch: Dispatch) -> Float[Array, " M"]:
    return take(weights.reshape(-1), dispatch.sorted_assignment_ids)


def expert_of_rows(group_sizes: Int[Array, " E"], num_rows: int) -> Int[Array, " M"]:
    """The expert of each sorted row; E for a row of none."""
    return jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(num_rows), side="right")


@jax.custom_vjp
def gather_tokens(x: Float[Array, "T H"], dispatch: Dispatch) -> Float[Array, "M H"]:
    """Each assignment's token, in expert order. Its gradient is a gather too, summed in float32."""
    return take(x, dispatch.token_ids_sort)


gather_tokens.defvjp(
    lambda x, dispatch: (take(x, dispatch.token_ids_sort), dispatch.dispatch_positions),
    lambda positions, dout: (gather_sum(dout, jnp.ones(positions.shape), positions), None),
)


def gather_sum(
    rows: Float[Array, "M H"], weights: Float[Array, "T K"], dispatch_positions: Int[Array, "T K"]
) -> Float[Array, "T H"]:
    """Each token fetches its K rows and sums them, weighted, in float32."""
    return (take(rows, dispatch_positions).astype(jnp.float32) * weights[..., None]).sum(1).astype(rows.dtype)


def scatter_sum(rows: Float[Array, "M H"], weights: Float[Array, "T K"], dispatch: Dispatch) -> Float[Array, "T H"]:
    """Each row adds itself, weighted, to its token, in float32."""
    weighted = rows.astype(jnp.float32) * sorted_weights(weights, dispatch)[:, None]
    total = jnp.zeros((len(weights), rows.shape[1]), jnp.float32)
    return total.at[dispatch.token_ids_sort].add(weighted, mode="promise_in_bounds").astype(rows.dtype)
