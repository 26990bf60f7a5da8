"""Which products make up each output tile of the forward product, the input gradient and the weight gradient.

Rows stay packed as they arrive, and every copy is a whole tile: the hardware reads zeros past an array's edge, and
drops what is written there.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from zoo.errors import ZooError
from zoo.kernels.mosaic.pipeline import Product, Ref, Visit, launch
from zoo.kernels.mosaic.tiles import PATCH_COLUMNS, PATCH_ROWS, Tiles

_DEFAULT_TILES = Tiles()


def gmm(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "E _ _"],
    group_sizes: Int[Array, " E"],
    transposed: bool = False,
    *,
    tiles: Tiles = _DEFAULT_TILES,
) -> Float[Array, "M N"]:
    """Multiply each expert's rows by its `[K, N]` weights, or `[N, K]` if `transposed`. Rows of no expert give 0.

    A tile that holds rows of several experts is multiplied once for each, and keeps that expert's rows of the result.
    """
    _require_bfloat16(lhs, rhs)
    (num_rows, depth), num_experts, width = lhs.shape, len(rhs), rhs.shape[1 if transposed else 2]
    lhs, rhs = _pad(lhs, PATCH_ROWS, PATCH_COLUMNS), _pad(rhs, 1, PATCH_COLUMNS, PATCH_COLUMNS)
    out_shape = len(lhs), rhs.shape[1 if transposed else 2]
    tiles, grid = _cover(out_shape, tiles)

    # A run is a group that has rows. The rows of no expert are one more, whose product has no steps.
    sizes = jnp.append(group_sizes, num_rows - group_sizes.sum())
    experts = jnp.argsort(sizes == 0, stable=True)
    ends = jnp.cumsum(sizes[experts])
    tops = jnp.arange(grid[0]) * tiles.m
    first_runs, last_runs = (
        jnp.searchsorted(ends, rows, side="right", method="compare_all")
        for rows in (tops, jnp.minimum(tops + tiles.m, num_rows) - 1)
    )

    def visit_tile(visit: Visit, tile: Array, done: Array, *refs: Ref) -> Array:
        lhs, rhs, experts, starts, first_runs, last_runs, out = refs
        row, column = plgpu.planar_snake(tile, grid, 1, tiles.band)
        rows, columns, last_run = _span(row, tiles.m), _span(column, tiles.n), last_runs[row]

        def visit_run(run: Array, done: Array) -> Array:
            expert = experts[run]

            def operands(step: Array) -> tuple[Ref, Ref]:
                summed = _span(step, tiles.k)
                weights = rhs.at[expert, columns, summed] if transposed else rhs.at[expert, summed, columns]
                return lhs.at[rows, summed], weights

            steps = jnp.where(expert < num_experts, pl.cdiv(depth, tiles.k), 0)
            first_row = starts[run] - rows.start
            return visit(Product(steps, operands, out.at[rows, columns], first_row, is_last=run == last_run), done)

        return lax.fori_loop(first_runs[row], last_run + 1, visit_run, done)

    inputs = lhs, rhs, experts, ends - sizes[experts], first_runs, last_runs
    out = launch(visit_tile, inputs, out_shape, grid[0] * grid[1], tiles, rhs_transposed=transposed)
    return out[:num_rows, :width]


def tgmm(
    lhs: Float[Array, "M K"], rhs: Float[Array, "M N"], group_sizes: Int[Array, " E"], *, tiles: Tiles = _DEFAULT_TILES
) -> Float[Array, "E K N"]:
    """`lhsᵀ·rhs` over each expert's rows: the weight gradient."""
    _require_bfloat16(lhs, rhs)
    num_experts, height, width = len(group_sizes), lhs.shape[1], rhs.shape[1]
    lhs, rhs = _pad(lhs, PATCH_ROWS, PATCH_COLUMNS), _pad(rhs, PATCH_ROWS, PATCH_COLUMNS)
    matrix_shape = lhs.shape[1], rhs.shape[1]
    tiles, grid = _cover(matrix_shape, tiles)
    tiles_per_expert = grid[0] * grid[1]

    def visit_tile(visit: Visit, tile: Array, done: Array, *refs: Ref) -> Array:
        lhs, rhs, starts, ends, out = refs
        expert = lax.div(tile, tiles_per_expert)
        row, column = plgpu.planar_snake(lax.rem(tile, tiles_per_expert), grid, 1, tiles.band)
        rows, columns = _span(row, tiles.m), _span(column, tiles.n)
        start, end = starts[expert], ends[expert]
        top = lax.div(start, PATCH_ROWS) * PATCH_ROWS

        def operands(step: Array) -> tuple[Ref, Ref]:
            summed = pl.ds(top + step * tiles.k, tiles.k)
            return lhs.at[summed, rows], rhs.at[summed, columns]

        steps = jnp.where(start < end, pl.cdiv(end - top, tiles.k), 0)
        product = Product(steps, operands, out.at[expert, rows, columns], summed_rows=(start - top, end - top))
        return visit(product, done)

    ends = jnp.cumsum(group_sizes)
    inputs, out_shape = (lhs, rhs, ends - group_sizes, ends), (num_experts, *matrix_shape)
    out = launch(visit_tile, inputs, out_shape, num_experts * tiles_per_expert, tiles, lhs_transposed=True)
    return out[:, :height, :width]


def _require_bfloat16(lhs: Array, rhs: Array) -> None:
    if not lhs.dtype == rhs.dtype == jnp.bfloat16:
        raise ZooError(
            f"The mosaic kernels take bfloat16, not {lhs.dtype} and {rhs.dtype}: cast both, or use the batched product."
        )


def _pad(array: Array, *multiples: int) -> Array:
    """Add zeros up to whole patches. This copies the array, unless its sizes are such multiples already."""
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def _cover(shape: tuple[int, int], tiles: Tiles) -> tuple[Tiles, tuple[int, int]]:
    """The tiles, narrowed for a narrow matrix, and how many of them cover it each way."""
    tiles = replace(tiles, n=128) if shape[1] <= 128 else tiles
    return tiles, (pl.cdiv(shape[0], tiles.m), pl.cdiv(shape[1], tiles.n))


def _span(index: Array, size: int) -> pl.Slice:
    return pl.Slice(index * size, size)
