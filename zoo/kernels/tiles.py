"""Walk rows that are sorted by expert, a few dense tiles at a time. This is how a CPU does only the useful FLOPs."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

Carry = TypeVar("Carry")

# Taller tiles multiply no faster, and fall out of the cache between products.
_MAX_HEIGHT = 1024
# Tiles are multiplied side by side, which keeps each thread on its own, while their weights stay under this size.
_MAX_LANES, _MAX_WEIGHTS = 4, 2**20
# Up to this many rows per expert, moving the weights costs more than multiplying by them.
_FEW_ROWS = 48


class Picks(NamedTuple):
    """Indices into an array's first axis. Padding repeats a real index, so no other row, NaN or not, is ever read."""

    indices: Int[Array, "*shape"]
    real: Bool[Array, "*shape"]

    def read(self, array: Shaped[Array, "M ..."]) -> Shaped[Array, "..."]:
        return array.at[self.indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def through(self, index_map: Int[Array, " M"]) -> "Picks":
        # The barrier keeps index arithmetic out of the row loops, where it stops XLA from vectorising.
        return self._replace(indices=lax.optimization_barrier(self.read(index_map)))

    def write(self, array: Shaped[Array, "M ..."], rows: Shaped[Array, "..."]) -> Shaped[Array, "M ..."]:
        targets = array.at[jnp.where(self.real, self.indices, len(array))]
        return targets.set(rows.astype(array.dtype), mode="drop", wrap_negative_indices=False)

    def add(self, array: Shaped[Array, "M ..."], rows: Shaped[Array, "..."]) -> Shaped[Array, "M ..."]:
        targets = array.at[jnp.where(self.real, self.indices, len(array))]
        return targets.add(rows.astype(array.dtype), mode="drop", wrap_negative_indices=False)


class _EveryExpert(Picks):
    """All the experts in order, so that their weights are used where they lie and their gradients need no scatter."""

    def read(self, array: Shaped[Array, "M ..."]) -> Shaped[Array, "..."]:
        return array

    def add(self, array: Shaped[Array, "M ..."], rows: Shaped[Array, "..."]) -> Shaped[Array, "M ..."]:
        return array + rows.astype(array.dtype)


class _ZeroPadded(Picks):
    """Rows whose padding reads as zeros, because an idle expert has no real row to repeat."""

    def read(self, array: Shaped[Array, "M ..."]) -> Shaped[Array, "..."]:
        return jnp.where(self.real.reshape(self.real.shape + (1,) * (array.ndim - 1)), super().read(array), 0)


def times(
    rows: Float[Array, "G R K"], weights: Float[Array, "G _ _"], transposed: bool = False
) -> Float[Array, "G R N"]:
    """Each tile's rows by its expert's weights, in float32."""
    rows = rows.astype(weights.dtype)
    if transposed and rows.shape[1] <= _FEW_ROWS:
        # XLA repacks a product's second operand, so the weights go first.
        return lax.optimization_barrier(_dot("gnk,grk->gnr", weights, rows)).mT
    return _dot("grk,gnk->grn" if transposed else "grk,gkn->grn", rows, weights)


def outer(lhs: Float[Array, "G R K"], rhs: Float[Array, "G R N"]) -> Float[Array, "G K N"]:
    """Each tile's share of a weight gradient, in float32."""
    if lhs.shape[1] <= _FEW_ROWS:  # XLA 0.10 is slow to sum over the rows of a first operand
        return _dot("gkr,grn->gkn", lax.optimization_barrier(lhs.mT), rhs)
    return _dot("grk,grn->gkn", lhs, rhs)


def _dot(formula: str, lhs: Array, rhs: Array) -> Array:
    return jnp.einsum(formula, lhs, rhs, preferred_element_type=jnp.float32)


def for_each_tile(
    body: Callable[[Picks, Picks, Carry], Carry],
    carry: Carry,
    group_sizes: Int[Array, " E"],
    *,
    num_rows: int,
    expected_rows: int,
    expert_size: int,
    heights: list[int] | None = None,
) -> Carry:
    """Fold `body(experts, rows, carry)` over tiles that cover each expert's rows once.

    `experts` picks G experts and `rows` picks `[G, height]` of their rows. The tiles are shaped for `expected_rows`
    rows in all and weights of `expert_size` elements, but any routing of up to `num_rows` rows is covered.
    `heights`, tallest first, replace the few that suit even loads. An idle expert gets either no tile, or one of zeros.
    """
    num_experts = len(group_sizes)
    mean, starts = max(expected_rows, 1) / num_experts, jnp.cumsum(group_sizes) - group_sizes
    lanes = max(1, min(_MAX_LANES, _MAX_WEIGHTS // expert_size, min(num_experts, expected_rows) // 4))
    height = _round_up(mean + math.sqrt(mean))
    if heights is None and mean >= 1 and height <= _FEW_ROWS:
        # One tile of every expert at once. The loops below take what is left over.
        offsets = jnp.arange(height)[None]
        rows = _ZeroPadded(jnp.minimum(starts[:, None] + offsets, num_rows - 1), offsets < group_sizes[:, None])
        carry = body(_EveryExpert(jnp.arange(num_experts), group_sizes > 0), lax.optimization_barrier(rows), carry)
        starts, group_sizes = starts + height, jnp.maximum(group_sizes - height, 0)
        heights, lanes = [4 * height, height], 1
    heights = heights or _heights(mean)
    count = lanes * math.ceil((num_experts + num_rows // heights[0]) / lanes)
    tiles = _tiles(starts, group_sizes, heights[0], count).reshape(-1, lanes, 3)

    def step(height: int, index: Array, carry: Carry) -> Carry:
        group = tiles[index]
        real = group[:, 2] > 0
        expert, start, size = jnp.where(real[:, None], group, group[:1]).T
        offsets = jnp.arange(height)[None]
        rows = Picks(start[:, None] + jnp.minimum(offsets, size[:, None] - 1), offsets < group[:, 2:])
        experts, rows = lax.optimization_barrier((Picks(expert, real), rows))
        return body(experts, rows, carry)

    # One loop per height: a conditional inside a loop makes XLA copy the carry on every tile.
    first = jnp.int32(0)
    for height, shorter in zip(heights, [*heights[1:], 0], strict=True):
        stop = jnp.sum(tiles[:, 0, 2] > shorter, dtype=jnp.int32)
        carry, first = lax.fori_loop(first, stop, partial(step, height), carry), stop
    return carry


def _heights(rows_per_expert: float) -> list[int]:
    """A few heights around the mean load, tallest first. Each one more wastes fewer rows but compiles longer."""
    mean = rows_per_expert / math.ceil(rows_per_expert / _MAX_HEIGHT)
    spread = math.sqrt(mean)
    heights = (mean / 4, mean / 2 + spread, mean + spread, 1.25 * mean + 2 * spread)
    return sorted(set(map(_round_up, heights)), reverse=True)


def _round_up(rows: float) -> int:
    return 8 * math.ceil(rows / 8)


def _tiles(starts: Int[Array, " E"], group_sizes: Int[Array, " E"], height: int, count: int) -> Int[Array, "count 3"]:
    """The expert, first row and size of `count` tiles, largest first. The spare ones have size 0."""
    per_expert = (group_sizes + height - 1) // height
    tile_ends, row_ends = jnp.cumsum(per_expert), starts + group_sizes
    index = jnp.arange(count)
    expert = jnp.minimum(jnp.searchsorted(tile_ends, index, side="right", method="compare_all"), len(group_sizes) - 1)
    start = (starts + (per_expert - tile_ends) * height)[expert] + index * height
    size = jnp.clip(row_ends[expert] - start, 0, height)
    return jnp.stack([expert, start, size], axis=1)[jnp.argsort(-size)]
