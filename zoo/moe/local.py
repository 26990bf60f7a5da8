"""The local backends that hold every dispatched row at once. After Marin's Grug backends and SonicMoE."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo.moe.dispatch import gather_sum, gather_tokens, scatter_sum, sort_by_expert, take
from zoo.moe.experts import Experts


def scatter(
    x: Float[Array, "T H"], choices: Int[Array, "T K"], weights: Float[Array, "T K"], experts: Experts
) -> Float[Array, "T H"]:
    dispatch = sort_by_expert(choices, experts.count)
    w13_out = experts.up(gather_tokens(x, dispatch), dispatch.group_sizes)
    dispatch_output = experts.down(experts.activate(w13_out), dispatch.group_sizes)
    return scatter_sum(dispatch_output, weights, dispatch)


def sonic_xla(
    x: Float[Array, "T H"], choices: Int[Array, "T K"], weights: Float[Array, "T K"], experts: Experts
) -> Float[Array, "T H"]:
    """Also `sonic_xla_interleaved_w13`: only `experts.layout` differs."""
    dispatch = sort_by_expert(choices, experts.count)
    w13_out = experts.up(gather_tokens(x, dispatch), dispatch.group_sizes)
    dispatch_output = experts.down(experts.activate(w13_out), dispatch.group_sizes)
    return gather_sum(dispatch_output, weights, dispatch.dispatch_positions)


def sonic_xla_custom_vjp_down(
    x: Float[Array, "T H"], choices: Int[Array, "T K"], weights: Float[Array, "T K"], experts: Experts
) -> Float[Array, "T H"]:
    dispatch = sort_by_expert(choices, experts.count)
    w13_out = experts.up(gather_tokens(x, dispatch), dispatch.group_sizes)
    recipe = eqx.filter(experts, False)  # the activation and the product, without the arrays
    return _down(recipe, w13_out, weights, experts.w_down, *dispatch)


def _down_forward(
    recipe: Experts,
    w13_out_interleaved: Float[Array, "M two_I"],
    combine_weights: Float[Array, "T K"],
    w_down: Float[Array, "E I H"],
    token_ids_sort: Int[Array, " M"],
    sorted_assignment_ids: Int[Array, " M"],
    dispatch_positions: Int[Array, "T K"],
    group_sizes: Int[Array, " E"],
) -> tuple[Float[Array, "T H"], tuple[Array, ...]]:
    dispatch_output = recipe.product(recipe.activate(w13_out_interleaved), w_down, group_sizes)
    saved = w13_out_interleaved, combine_weights, w_down, token_ids_sort, sorted_assignment_ids, group_sizes
    return gather_sum(dispatch_output, combine_weights, dispatch_positions), (*saved, dispatch_output)


def _down_backward(recipe: Experts, saved: tuple[Array, ...], dout: Float[Array, "T H"]) -> tuple[Array | None, ...]:
    w13_out, combine_weights, w_down, token_ids_sort, sorted_assignment_ids, group_sizes, dispatch_output = saved
    dout_sorted = take(dout, token_ids_sort).astype(jnp.float32)
    weighted = dout_sorted * take(combine_weights.reshape(-1), sorted_assignment_ids)[:, None]
    hidden, activation_pullback = jax.vjp(recipe.activate, w13_out)
    d_hidden, d_w_down = recipe.product.pullback(hidden, w_down, group_sizes, weighted.astype(dout.dtype))
    row_sums = (dout_sorted * dispatch_output.astype(jnp.float32)).sum(1)
    d_weights = jnp.zeros_like(row_sums).at[sorted_assignment_ids].set(row_sums, unique_indices=True)
    return *activation_pullback(d_hidden), d_weights.reshape(combine_weights.shape), d_w_down, None, None, None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _down(recipe: Experts, *args: Array) -> Array:
    """Activation, down product and gather-sum, as one boundary that autodiff does not look into."""
    return _down_forward(recipe, *args)[0]


_down.defvjp(_down_forward, _down_backward)
