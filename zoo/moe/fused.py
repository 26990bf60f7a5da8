"""One custom VJP around the whole expert layer, which keeps only `x` and the pre-activation.

The experts' outputs are never saved: as in SonicMoE, a combine weight's gradient is ⟨dout·W2ᵀ, activation⟩. On CPU a
tile goes through every step while it is in cache, so no `[T·K, H]` array exists. Elsewhere each step takes all rows.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.config import GroupedMatmul
from zoo.kernels.grouped_matmul import for_platform
from zoo.kernels.tiles import Picks, for_each_tile, outer, times
from zoo.moe.dispatch import Dispatch, gather_sum, sort_by_expert, sorted_weights, take
from zoo.moe.experts import Experts


def fused(
    x: Float[Array, "T H"], choices: Int[Array, "T K"], weights: Float[Array, "T K"], experts: Experts
) -> Float[Array, "T H"]:
    return _layer(x, weights, experts, sort_by_expert(choices, experts.count))


@jax.custom_vjp
def _layer(x: Array, weights: Array, experts: Experts, dispatch: Dispatch) -> Array:
    return _forward(x, weights, experts, dispatch)[0]


def _forward(x: Array, weights: Array, experts: Experts, dispatch: Dispatch) -> tuple[Array, tuple[Any, ...]]:
    y, w13_out = _choose(_tiled_forward, _whole_forward, experts, x, weights, dispatch)
    return y, (experts, x, weights, dispatch.sorted_assignment_ids, dispatch.group_sizes, w13_out)


def _backward(saved: tuple[Any, ...], dout: Array) -> tuple[Array, Array, Experts, None]:
    experts, x, weights, order, group_sizes, w13_out = saved
    dispatch = Dispatch.of(order, group_sizes, weights.shape[1])
    dx, d_sorted, grads = _choose(_tiled_backward, _whole_backward, experts, x, weights, dispatch, w13_out, dout)
    d_experts = jax.tree.unflatten(jax.tree.structure(experts), jax.tree.leaves(grads))
    return dx, take(d_sorted, dispatch.dispatch_positions), d_experts, None


_layer.defvjp(_forward, _backward)


def _choose(tiled: Callable[..., Any], whole: Callable[..., Any], experts: Experts, *args: Any) -> Any:
    def run(implementation: GroupedMatmul, experts: Experts, *args: Any) -> Any:
        product = dataclasses.replace(experts.product, implementation=implementation)
        function = tiled if implementation is GroupedMatmul.TILED else whole
        return function(dataclasses.replace(experts, product=product), *args)

    return for_platform(experts.product.implementation, run, experts, *args)


def _activation_backward(
    experts: Experts,
    w13_out: Float[Array, "*rows two_I"],
    weights: Float[Array, "*rows"],
    d_hidden: Float[Array, "*rows I"],
) -> tuple[Float[Array, "*rows two_I"], Float[Array, "*rows"]]:
    """From `dout·W2ᵀ`, the gradients of the pre-activation and of the combine weights."""
    _, pullback = jax.vjp(lambda *args: _weighted_hidden(experts, *args), w13_out, weights)
    return pullback(d_hidden.astype(jnp.float32))


def _weighted_hidden(
    experts: Experts, w13_out: Float[Array, "*rows two_I"], weights: Float[Array, "*rows"]
) -> Float[Array, "*rows I"]:
    return experts.activate(w13_out.astype(jnp.float32)) * weights[..., None]


def _whole_forward(experts: Experts, x: Array, weights: Array, dispatch: Dispatch) -> tuple[Array, Array]:
    w13_out = experts.up(take(x, dispatch.token_ids_sort), dispatch.group_sizes)
    dispatch_output = experts.down(experts.activate(w13_out), dispatch.group_sizes)
    return gather_sum(dispatch_output, weights, dispatch.dispatch_positions), w13_out


def _whole_backward(
    experts: Experts, x: Array, weights: Array, dispatch: Dispatch, w13_out: Array, dout: Array
) -> tuple[Array, Array, tuple[Array | None, ...]]:
    tokens, sizes, row_weights = dispatch.token_ids_sort, dispatch.group_sizes, sorted_weights(weights, dispatch)
    hidden = _weighted_hidden(experts, w13_out, row_weights).astype(x.dtype)
    d_hidden, d_w_down = experts.product.pullback(hidden, experts.w_down, sizes, take(dout, tokens))
    d_w13_out, d_weights = _activation_backward(experts, w13_out, row_weights, d_hidden)
    d_rows, d_w13 = experts.product.pullback(take(x, tokens), experts.w13, sizes, d_w13_out)
    (d_bias,) = eqx.filter_vjp(lambda experts: experts.add_bias(w13_out, sizes), experts)[1](d_w13_out)
    dx = gather_sum(d_rows, jnp.ones_like(weights), dispatch.dispatch_positions)
    return dx, d_weights, (d_w13, d_w_down, d_bias.b13)


def _over_tiles(body: Callable[..., Any], carry: Any, experts: Experts, dispatch: Dispatch) -> Any:
    rows = len(dispatch.token_ids_sort)
    expected, size = round(experts.product.fill * rows), experts.w13.size // experts.count
    return for_each_tile(body, carry, dispatch.group_sizes, num_rows=rows, expected_rows=expected, expert_size=size)


def _tiled_forward(experts: Experts, x: Array, weights: Array, dispatch: Dispatch) -> tuple[Array, Array]:
    row_weights = sorted_weights(weights, dispatch)

    def tile(chosen: Picks, rows: Picks, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        y, saved = carry
        tokens = rows.through(dispatch.token_ids_sort)
        w13_out = times(tokens.read(x), chosen.read(experts.w13))
        if experts.b13 is not None:
            w13_out += chosen.read(experts.b13)[:, None].astype(jnp.float32)
        hidden = _weighted_hidden(experts, w13_out, lax.optimization_barrier(rows.read(row_weights)))
        return tokens.add(y, times(hidden, chosen.read(experts.w_down))), rows.write(saved, w13_out)

    empty = jnp.zeros(x.shape, jnp.float32), jnp.zeros((weights.size, experts.w13.shape[2]), x.dtype)
    y, saved = _over_tiles(tile, empty, experts, dispatch)
    return y.astype(x.dtype), saved


def _tiled_backward(
    experts: Experts, x: Array, weights: Array, dispatch: Dispatch, saved: Array, dout: Array
) -> tuple[Array, Array, tuple[Array | None, ...]]:
    row_weights = sorted_weights(weights, dispatch)

    def tile(chosen: Picks, rows: Picks, carry: Any) -> Any:
        dx, d_weights, (d_w13, d_w_down, d_b13) = carry
        tokens = rows.through(dispatch.token_ids_sort)
        # A zero weight keeps the padding out of the weight gradients.
        w13_out, scale = lax.optimization_barrier((rows.read(saved), jnp.where(rows.real, rows.read(row_weights), 0)))
        dy = tokens.read(dout)
        d_hidden = times(dy, chosen.read(experts.w_down), transposed=True)
        d_hidden = jnp.where(chosen.real[:, None, None], d_hidden, 0)  # an idle expert's weights may hold anything
        d_w13_out, d_scale = _activation_backward(experts, w13_out, scale, d_hidden)
        grads = (
            chosen.add(d_w13, outer(tokens.read(x), d_w13_out)),
            chosen.add(d_w_down, outer(_weighted_hidden(experts, w13_out, scale).astype(x.dtype), dy)),
            None if d_b13 is None else chosen.add(d_b13, d_w13_out.sum(1, dtype=jnp.float32)),
        )
        dx = tokens.add(dx, times(d_w13_out, chosen.read(experts.w13), transposed=True))
        return dx, rows.write(d_weights, d_scale), grads

    inputs = x, row_weights, (experts.w13, experts.w_down, experts.b13)
    totals = _over_tiles(tile, jax.tree.map(lambda a: jnp.zeros(a.shape, jnp.float32), inputs), experts, dispatch)
    return jax.tree.map(lambda total, a: total.astype(a.dtype), totals, inputs)
