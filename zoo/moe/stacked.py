"""One layer's experts for inference, read from the stack of all layers': only the chosen ones are touched."""

import dataclasses
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.kernels.stacks import from_bits, pick, product, rows_times, to_bits, widened
from zoo.kernels.tiles import Picks, for_each_tile
from zoo.mesh import batch_axes
from zoo.moe.dispatch import sort_by_expert, sorted_weights
from zoo.moe.layout import W13Layout
from zoo.moe.mlp import MoEExpertMlp

# Up to this many rows per expert, reading an expert once for each row beats copying it once for a product.
_FEW_ROWS = 2
# One text loads the experts very unevenly, so tiles come in many heights, as multiples of the mean load. Only for large
# experts is that worth the time to compile.
_HEIGHTS, _LARGE_EXPERT = (0.09, 0.18, 0.32, 0.46, 0.6, 0.75, 0.89, 1.03, 1.17, 1.35, 1.54, 1.78, 2.1, 2.5, 3), 2**19
# XLA's AVX2 product works on this many rows at a time, so any other height pays for rows that it does not have.
_ROW_STEP = 6


class StackedExperts(eqx.Module):
    """Stands in for layer `layer` of `stack`, whose arrays may hold bits. It has no gradient."""

    stack: MoEExpertMlp
    layer: Int[Array, ""]

    capacity_factor = None  # dropping tokens would make a prompt's result depend on its batch

    def __call__(
        self, x: Float[Array, "T H"], experts: Int[Array, "T K"], weights: Float[Array, "T K"]
    ) -> Float[Array, "T H"]:
        if batch_axes():
            return self._by_backend(x, experts, weights)
        if experts.size <= _FEW_ROWS * self._count:
            return self._by_rows(x, experts, weights)
        return lax.platform_dependent(
            self, x, experts, weights, cpu=StackedExperts._by_tiles, default=StackedExperts._by_backend
        )

    @property
    def _count(self) -> int:
        return self.stack.w13.shape[1]

    def _by_backend(self, x: Array, experts: Array, weights: Array) -> Array:
        mlp = jax.tree.map(lambda array: from_bits(array[self.layer]), self.stack)
        return dataclasses.replace(mlp, capacity_factor=None)(x, experts, weights)

    def _by_rows(self, x: Array, experts: Array, weights: Array) -> Array:
        real = experts < self._count
        rows, ids = jnp.repeat(x, experts.shape[1], axis=0)[:, None], jnp.where(real, experts, 0).reshape(-1)

        def times(rows: Array, matrices: Array, ids: Array) -> Array:
            return rows_times(rows[:, 0], matrices, ids)[:, None]

        out = self._weighted(rows, ids, weights.reshape(-1, 1), times).reshape(*experts.shape, -1)
        return jnp.where(real[..., None], out, 0).sum(1).astype(x.dtype)

    def _by_tiles(self, x: Array, experts: Array, weights: Array) -> Array:
        dispatch = sort_by_expert(experts, self._count)
        row_weights, bits = sorted_weights(weights, dispatch), to_bits(x)

        def times(rows: Array, matrices: Array, ids: Array) -> Array:
            return product("grk,gkn->grn", rows, pick(matrices, ids))

        def tile(chosen: Picks, rows: Picks, y: Array) -> Array:
            tokens, scales = rows.through(dispatch.token_ids_sort), lax.optimization_barrier(rows.read(row_weights))
            return tokens.add(y, self._weighted(widened(tokens.read(bits)), chosen.indices, scales, times))

        count, size = experts.size, math.prod(self.stack.w13.shape[2:])
        heights = {_ROW_STEP * math.ceil(share * count / self._count / _ROW_STEP) for share in _HEIGHTS}
        return for_each_tile(
            tile,
            jnp.zeros(x.shape),
            dispatch.group_sizes,
            num_rows=count,
            expected_rows=count,
            expert_size=size,
            heights=sorted(heights, reverse=True) if size >= _LARGE_EXPERT else None,
        ).astype(x.dtype)

    def _weighted(
        self,
        rows: Float[Array, "G R H"],
        experts: Int[Array, " G"],
        weights: Float[Array, "G R"],
        times: Callable[[Array, Array, Array], Array],
    ) -> Float[Array, "G R H"]:
        """Each group of rows through its expert, in float32."""
        mlp = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), self.stack)
        ids, weights = self.layer * self._count + experts, weights[..., None]
        w13_out = times(rows, mlp.w13, ids)
        if mlp.b13 is not None:
            w13_out += widened(pick(mlp.b13, ids))[:, None]
        out = times(weights * mlp.activation(*W13Layout.of(mlp.backend).split(w13_out)), mlp.w_down, ids)
        return out if mlp.b_down is None else out + weights * widened(pick(mlp.b_down, ids))[:, None]
