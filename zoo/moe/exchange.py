"""Send rows to the devices that hold their experts, and back. Runs inside `shard_map`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.mesh import EXPERT
from zoo.moe.dispatch import take
from zoo.moe.rounds import within_round


class Plan(NamedTuple):
    """One device's arguments to `lax.ragged_all_to_all`: a slice for each other device and local expert."""

    input_offsets: Int[Array, " slices"]
    send_sizes: Int[Array, " slices"]
    output_offsets: Int[Array, " slices"]
    recv_sizes: Int[Array, " slices"]


def plan_exchange(
    counts: Int[Array, "D E"], me: Int[Array, ""], index: Int[Array, ""], length: int
) -> tuple[Plan, Plan]:
    """The plans there and back, given every device's rows per expert.

    Each device is due a run of rows that is sorted by expert. Round `index` brings it the next `length` of them.
    """
    devices = len(counts)
    sizes = counts.reshape(devices, devices, -1)  # source, holder, local expert
    at_source = (jnp.cumsum(counts, axis=1) - counts).reshape(sizes.shape)
    arrivals = sizes.transpose(1, 2, 0).reshape(devices, -1)
    due_at = (jnp.cumsum(arrivals, axis=1) - arrivals).reshape(devices, -1, devices).transpose(2, 0, 1)
    at_source += jnp.clip(index * length - due_at, 0, sizes)  # past what earlier rounds took
    at_holder, sizes = within_round(due_at, sizes, index, length)
    there = at_source[me], sizes[me], at_holder[me], sizes[:, me]
    back = at_holder[:, me], sizes[:, me], at_source[:, me], sizes[me]
    return Plan(*map(jnp.ravel, there)), Plan(*map(jnp.ravel, back))


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def exchange(rows: Float[Array, "M H"], plan: Plan, reverse: Plan, length: int) -> Float[Array, "N H"]:
    """Carry out `plan`, into a buffer of `length` rows that starts as zeros."""
    buffer = jnp.zeros((length, rows.shape[1]), rows.dtype)
    return lax.platform_dependent(rows, buffer, plan, cpu=_padded, default=_ragged)


exchange.defvjp(
    # The empty array remembers the number of rows.
    lambda rows, plan, reverse, length: (exchange(rows, plan, reverse, length), (plan, reverse, rows[:, :0])),
    lambda _, saved, dout: (exchange(dout, saved[1], saved[0], len(saved[2])), None, None),
)


def _ragged(rows: Array, buffer: Array, plan: Plan) -> Array:
    return lax.ragged_all_to_all(rows, buffer, *plan, axis_name=EXPERT)


def _padded(rows: Array, buffer: Array, plan: Plan) -> Array:
    """The same exchange through a fixed-size buffer for each device, because XLA has no ragged all-to-all on CPU."""

    def route(input_offsets: Array, sizes: Array, output_offsets: Array) -> tuple[Array, Array]:
        slots, ends = jnp.arange(min(len(rows), len(buffer))), jnp.cumsum(sizes)
        piece = jnp.minimum(jnp.searchsorted(ends, slots, side="right", method="compare_all"), len(sizes) - 1)
        within, used = slots - (ends - sizes)[piece], slots < ends[-1]
        sources, targets = input_offsets[piece] + within, output_offsets[piece] + within
        return jnp.where(used, sources, 0), jnp.where(used, targets, len(buffer))

    sources, targets = jax.vmap(route)(*(part.reshape(lax.axis_size(EXPERT), -1) for part in plan[:3]))
    received, targets = lax.all_to_all((take(rows, sources), targets), EXPERT, 0, 0)
    return buffer.at[targets].set(received, mode="drop")
