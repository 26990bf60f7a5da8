"""The grouped product as batched dense products, in plain XLA: the portable GPU path.

Each expert's rows are cut into tiles of C rows. The first tiles form one `[E, C, K]` product that reads the weights
in place. The rest form a second product, of overflow tiles that each take a copy of their expert's weights. There are
always enough of them for the worst routing, because on a GPU a loop or branch that depends on data waits for the
host. So the cost depends on the shapes alone: fewer than `M + E·C` rows are multiplied, however skewed the routing.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

# Copying an expert's weights takes about as long as multiplying this many rows by them, by an H100's data sheet.
_ROWS_PER_WEIGHT_COPY = 256


class _Tiling(NamedTuple):
    """Which rows each tile holds. An unused slot holds the index M, and an unused tile belongs to expert E."""

    first_rows: Int[Array, "E C"]
    overflow_rows: Int[Array, "tiles C"]
    overflow_experts: Int[Array, " tiles"]
    # Where each row is among the slots of all tiles, first tiles first; past the last slot for a row of no expert.
    slots: Int[Array, " M"]


def gmm(
    lhs: Float[Array, "M K"], rhs: Float[Array, "E _ _"], group_sizes: Int[Array, " E"], transposed: bool = False
) -> Float[Array, "M N"]:
    """Multiply each expert's rows by its `[K, N]` weights, or `[N, K]` if `transposed`. Rows of no expert give 0."""
    num_rows, num_experts = len(lhs), len(rhs)

    def multiply(tiles: Array, weights: Array) -> Array:
        # XLA accumulates in float32 whatever the result's type, and a float32 result would be twice the traffic.
        products = jnp.einsum("tck,tnk->tcn" if transposed else "tck,tkn->tcn", tiles, weights)
        return products.reshape(-1, products.shape[-1]).astype(lhs.dtype)

    if _few_rows(num_rows, num_experts):
        experts = _owners(group_sizes, num_rows)
        return jnp.where((experts < num_experts)[:, None], multiply(lhs[:, None], rhs[experts]), 0)

    tiling = _tile(group_sizes, num_rows)
    first = multiply(_take(lhs, tiling.first_rows), rhs)
    overflow = multiply(_take(lhs, tiling.overflow_rows), _take(rhs, tiling.overflow_experts))
    return _take(jnp.concatenate([first, overflow]), tiling.slots)


def tgmm(lhs: Float[Array, "M K"], rhs: Float[Array, "M N"], group_sizes: Int[Array, " E"]) -> Float[Array, "E K N"]:
    """`lhsᵀ·rhs` over each expert's rows: the weight gradient."""

    def multiply(rows: Array) -> Array:
        return jnp.einsum("tck,tcn->tkn", _take(lhs, rows), _take(rhs, rows), preferred_element_type=jnp.float32)

    tiling = _tile(group_sizes, len(lhs))
    sums = multiply(tiling.first_rows).at[tiling.overflow_experts]
    return sums.add(multiply(tiling.overflow_rows), indices_are_sorted=True, mode="drop").astype(lhs.dtype)


def padded_rows(group_sizes: Int[ArrayLike, " E"], num_rows: int) -> int:
    """How many rows `gmm` multiplies, padding included. It is the same for every routing."""
    num_experts = jnp.size(group_sizes)
    if _few_rows(num_rows, num_experts):
        return num_rows
    height, num_overflow = _tile_shape(num_rows, num_experts)
    return (num_experts + num_overflow) * height


def _few_rows(num_rows: int, num_experts: int) -> bool:
    """Whether a copy of the weights per row (read, written, read) moves less than reading every expert's once."""
    return 3 * num_rows <= num_experts


def _tile_shape(num_rows: int, num_experts: int) -> tuple[int, int]:
    """The height C of a tile, and the most overflow tiles that any routing fills."""
    # Padding costs E·C rows and there are M/C weight copies: their sum is least at this geometric mean.
    best = math.sqrt(num_rows / num_experts * _ROWS_PER_WEIGHT_COPY)
    height = min(num_rows, 2 ** int(math.log2(max(best, 1))))
    return height, (num_rows - 1) // height


def _tile(group_sizes: Int[Array, " E"], num_rows: int) -> _Tiling:
    num_experts = len(group_sizes)
    height, num_overflow = _tile_shape(num_rows, num_experts)
    ends = jnp.cumsum(group_sizes)
    starts = ends - group_sizes
    overflow_counts = jnp.maximum(group_sizes - 1, 0) // height
    overflow_starts = jnp.cumsum(overflow_counts) - overflow_counts
    # An expert's overflow rows are consecutive, and so are their slots: they differ by one shift per expert.
    shifts = overflow_starts * height - (starts + height)

    def rows_until(tile_starts: Array, group_ends: Array) -> Array:
        rows = tile_starts[:, None] + jnp.arange(height)[None]
        return jnp.where(rows < group_ends[:, None], rows, num_rows)

    overflow_experts = _owners(overflow_counts, num_overflow)
    overflow_tile_starts = jnp.arange(num_overflow) * height - _take(shifts, overflow_experts)

    rows, experts = jnp.arange(num_rows), _owners(group_sizes, num_rows)
    ranks = rows - starts[experts]
    slots = jnp.where(ranks < height, experts * height + ranks, num_experts * height + rows + shifts[experts])
    return _Tiling(
        first_rows=rows_until(starts, ends),
        overflow_rows=rows_until(overflow_tile_starts, _take(ends, overflow_experts)),
        overflow_experts=overflow_experts,
        slots=jnp.where(experts < num_experts, slots, (num_experts + num_overflow) * height),
    )


def _owners(counts: Int[Array, " E"], length: int) -> Int[Array, " length"]:
    """The expert that owns each of `length` items packed by expert; E for an item past the last."""
    return jnp.searchsorted(jnp.cumsum(counts), jnp.arange(length), side="right", method="compare_all")


def _take(array: Array, indices: Array) -> Array:
    """`array[indices]`, with zeros for an index past the end. A mask that multiplies would let NaN through."""
    return array.at[indices].get(mode="fill", fill_value=0)
