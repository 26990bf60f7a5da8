"""The expert-parallel backends. Each runs inside `shard_map`, on one device's tokens and experts."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.mesh import EXPERT, axis_size, batch_shards
from zoo.moe.dispatch import Dispatch, count_assignments, gather_sum, gather_tokens, scatter_sum, sort_by_expert, take
from zoo.moe.exchange import exchange, plan_exchange
from zoo.moe.experts import Experts
from zoo.moe.rounds import round_rows, sum_rounds, within_round


def ring(
    x: Float[Array, "T H"],
    choices: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    experts: Experts,
    capacity: int | None,
) -> Float[Array, "T H"]:
    share, most = choices.size, most_rows(choices.size, lax.axis_size(EXPERT), experts.count, capacity)
    length = round_rows(share, most)
    x, choices, weights = lax.all_gather((x, choices, weights), EXPERT, tiled=True)
    mine = choices // experts.count == lax.axis_index(EXPERT)
    dispatch = sort_by_expert(jnp.where(mine, choices % experts.count, experts.count), experts.count)

    def one_round(index: Array, dispatch: Dispatch, inputs: Any) -> Array:
        (x, weights, experts), sizes = inputs, dispatch.group_sizes
        _, sizes = within_round(jnp.cumsum(sizes) - sizes, sizes, index, length)
        ids = dispatch.sorted_assignment_ids.at[index * length + jnp.arange(length)].get(mode="clip")
        part = Dispatch(ids // weights.shape[1], ids, dispatch.dispatch_positions, sizes)
        rows = take(x.astype(jnp.float32), part.token_ids_sort).astype(x.dtype)  # float32 for the gradient's sum
        return jax.checkpoint(scatter_sum, prevent_cse=False)(_through(experts, rows, sizes, share), weights, part)

    count = -(-dispatch.group_sizes.sum() // length) if length < most else None
    return lax.psum_scatter(sum_rounds(one_round, count, dispatch, (x, weights, experts)), EXPERT, tiled=True)


def ragged_all_to_all(
    x: Float[Array, "T H"],
    choices: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    experts: Experts,
    capacity: int | None,
) -> Float[Array, "T H"]:
    devices = lax.axis_size(EXPERT)
    share, most = choices.size, most_rows(choices.size, devices, experts.count, capacity)
    length = round_rows(share, most)
    dispatch = sort_by_expert(choices, devices * experts.count)
    counts = lax.all_gather(dispatch.group_sizes, EXPERT)

    def one_round(index: Array, indices: tuple[Dispatch, Array], inputs: Any) -> Array:
        (dispatch, counts), (x, weights, experts) = indices, inputs
        there, back = plan_exchange(counts, lax.axis_index(EXPERT), index, length)
        rows: Any = exchange(gather_tokens(x, dispatch), there, back, length)
        rows = _through(experts, rows, there.recv_sizes.reshape(devices, -1).sum(0), share)
        rows = exchange(rows, back, there, share)
        return jax.checkpoint(gather_sum, prevent_cse=False)(rows, weights, dispatch.dispatch_positions)

    # A round holds collectives, so every device of the mesh takes as many as the busiest needs.
    busiest = lax.pmax(counts.sum(0).reshape(devices, -1).sum(1).max(), jax.sharding.get_abstract_mesh().manual_axes)
    count = -(-busiest // length) if length < most else None
    return sum_rounds(one_round, count, (dispatch, counts), (x, weights, experts))


def _through(experts: Experts, rows: Float[Array, "M H"], sizes: Int[Array, " E"], share: int) -> Float[Array, "M H"]:
    """Sorted rows through their experts. About `share` of them are real."""
    product = dataclasses.replace(experts.product, fill=min(share / len(rows), 1))
    experts = dataclasses.replace(experts, product=product)
    # Here and around the combine, a checkpoint keeps float32 copies of the rows out of the saved activations.
    hidden = jax.checkpoint(lambda w13_out: experts.activate(w13_out), prevent_cse=False)(experts.up(rows, sizes))
    return experts.down(hidden, sizes)


def most_rows(assignments: int, devices: int, local_experts: int, capacity: int | None) -> int:
    """The most rows that one device can receive, when each device has this many assignments."""
    return min(devices * assignments, local_experts * (capacity or devices * assignments))


def expert_capacity(capacity_factor: float, assignments: int, num_experts: int) -> int:
    """The rows that an expert takes, out of the assignments of all devices along the expert axis."""
    return math.ceil(capacity_factor * assignments / num_experts)


def drop_overflow(choices: Int[Array, "T K"], num_experts: int, capacity: int) -> Int[Array, "T K"]:
    """Take the expert away from assignments past its capacity. Earlier tokens go first."""
    dispatch = sort_by_expert(choices, num_experts)
    counts = lax.all_gather(dispatch.group_sizes, EXPERT)
    ahead = (jnp.cumsum(counts, axis=0) - counts)[lax.axis_index(EXPERT)]
    starts = jnp.cumsum(dispatch.group_sizes) - dispatch.group_sizes
    place = dispatch.dispatch_positions + (ahead - starts)[choices]
    return jnp.where(place < capacity, choices, num_experts)


def count_dropped(choices: Int[Array, "T K"], num_experts: int, capacity_factor: float) -> Int[Array, ""]:
    """How many of the whole mesh's assignments `drop_overflow` drops. Call it outside `shard_map`."""
    choices = jnp.pad(choices, [(0, -len(choices) % batch_shards()), (0, 0)], constant_values=num_experts)
    groups = choices.reshape(batch_shards() // axis_size(EXPERT), -1, choices.shape[1])
    counts = jax.vmap(lambda group: count_assignments(group, num_experts))(groups)
    return jnp.maximum(counts - expert_capacity(capacity_factor, groups[0].size, num_experts), 0).sum()
