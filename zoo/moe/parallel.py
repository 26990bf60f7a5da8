"""The expert-parallel backends. Each runs inside `shard_map`, on one device's tokens and experts."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.mesh import DATA, EXPERT, axis_size
from zoo.moe.dispatch import count_assignments, gather_sum, gather_tokens, sort_by_expert
from zoo.moe.exchange import exchange, plan_exchange
from zoo.moe.experts import Experts
from zoo.moe.fused import fused


def ring(
    x: Float[Array, "T H"], choices: Int[Array, "T K"], weights: Float[Array, "T K"], experts: Experts
) -> Float[Array, "T H"]:
    x, choices, weights = lax.all_gather((x, choices, weights), EXPERT, tiled=True)
    mine = choices // experts.count == lax.axis_index(EXPERT)
    local_choices = jnp.where(mine, choices % experts.count, experts.count)
    y = fused(x, local_choices, weights, _filled(experts, 1 / lax.axis_size(EXPERT)))
    return lax.psum_scatter(y, EXPERT, tiled=True)


def ragged_all_to_all(
    x: Float[Array, "T H"],
    choices: Int[Array, "T K"],
    weights: Float[Array, "T K"],
    experts: Experts,
    capacity: int | None,
) -> Float[Array, "T H"]:
    devices = lax.axis_size(EXPERT)
    dispatch = sort_by_expert(choices, devices * experts.count)
    there, back = plan_exchange(lax.all_gather(dispatch.group_sizes, EXPERT), lax.axis_index(EXPERT))
    length = receive_buffer_rows(choices.size, devices, experts.count, capacity)
    most = min(length, choices.size)
    rows = exchange(gather_tokens(x, dispatch), there, back, length, most)
    group_sizes = there.recv_sizes.reshape(devices, -1).sum(0)
    experts = _filled(experts, most / length)
    rows = experts.down(experts.activate(experts.up(rows, group_sizes)), group_sizes)
    return gather_sum(exchange(rows, back, there, choices.size, most), weights, dispatch.dispatch_positions)


def receive_buffer_rows(assignments: int, devices: int, local_experts: int, capacity: int | None) -> int:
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
    groups = choices.reshape(axis_size(DATA), -1, choices.shape[1])
    counts = jax.vmap(lambda group: count_assignments(group, num_experts))(groups)
    return jnp.maximum(counts - expert_capacity(capacity_factor, groups[0].size, num_experts), 0).sum()


def _filled(experts: Experts, fill: float) -> Experts:
    return dataclasses.replace(experts, product=dataclasses.replace(experts.product, fill=fill))
