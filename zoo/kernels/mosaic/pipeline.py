"""The kernel behind every product: one warpgroup loads operands into a ring of stages, and two multiply them.

Each thread block stays on its multiprocessor and takes one output tile after another. The ring runs on from tile to
tile, so the next tile's operands arrive while this one is being written out.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from zoo.errors import ZooError
from zoo.kernels.mosaic.tiles import (
    LOADER_REGISTERS,
    MULTIPLIER_REGISTERS,
    MULTIPLIERS,
    PATCH_COLUMNS,
    PATCH_ROWS,
    Tiles,
)

Ref = Any  # Pallas has no one public type for a reference and its views

_H100_MULTIPROCESSORS = 132


class Product(NamedTuple):
    """A sum of `steps` matrix products for one output tile. With no steps it is 0."""

    steps: Array
    operands: Callable[[Array], tuple[Ref, Ref]]
    out: Ref
    # Several products can share a tile. Each replaces its rows from `first_row` on, and the last one stores it.
    first_row: Array | int = 0
    is_last: Array | bool = True
    # If the summed dimension is both operands' rows: the range that counts, from the first step's first row.
    summed_rows: tuple[Array, Array] | None = None


# Takes a product and the number of steps that this block has done so far; returns the number after it.
Visit = Callable[[Product, Array], Array]


class _Shared(NamedTuple):
    """A block's shared memory: the ring, each multiplier's half of the output tile, and the barriers."""

    lhs: Ref
    rhs: Ref
    out: Ref
    loaded: Ref
    free: Ref
    masked: Ref


def launch(
    visit_tile: Callable[..., Array],
    inputs: Sequence[Array],
    out_shape: tuple[int, ...],
    num_tiles: int,
    tiles: Tiles,
    *,
    lhs_transposed: bool = False,
    rhs_transposed: bool = False,
) -> Array:
    """Run `visit_tile(visit, tile, done, *input_refs, out_ref)`, which visits a tile's products, for every tile."""
    num_blocks = min(tiles.blocks or _multiprocessors(), num_tiles)
    half = tiles.m // MULTIPLIERS

    def grouped_matmul(*refs: Ref, **scratch: Ref) -> None:
        shared, block, warpgroup = _Shared(**scratch), lax.axis_index("block"), lax.axis_index("warpgroup")
        own_rows = pl.Slice(warpgroup * half, half)

        def visit_all(visit: Visit) -> None:
            def turn(index: Array, done: Array) -> Array:
                return visit_tile(visit, block + index * num_blocks, done, *refs)

            lax.fori_loop(0, pl.cdiv(num_tiles - block, num_blocks), turn, jnp.int32(0))

        def load(product: Product, done: Array) -> Array:
            @pl.loop(0, product.steps)
            def _(step: Array) -> None:
                stage = lax.rem(done + step, tiles.stages)
                plgpu.barrier_wait(shared.free.at[stage])
                for source, ring in zip(product.operands(step), (shared.lhs, shared.rhs), strict=True):
                    plgpu.copy_gmem_to_smem(source, ring.at[stage], shared.loaded.at[stage])

            return done + product.steps

        def multiply(product: Product, done: Array) -> Array:
            def accumulate(total: Ref) -> Array:
                @pl.loop(0, product.steps)
                def _(step: Array) -> None:
                    stage = lax.rem(done + step, tiles.stages)
                    lhs, rhs = shared.lhs.at[stage], shared.rhs.at[stage]
                    lhs = lhs.at[:, own_rows] if lhs_transposed else lhs.at[own_rows]
                    plgpu.barrier_wait(shared.loaded.at[stage])
                    if product.summed_rows is not None:
                        start, end = (row - step * tiles.k for row in product.summed_rows)
                        _zero_other_rows(lhs, rhs, start, end, warpgroup, shared.masked)
                    plgpu.wgmma(total, lhs.T if lhs_transposed else lhs, rhs.T if rhs_transposed else rhs)
                    # The other multiplier keeps the tensor cores busy during this wait.
                    plgpu.wgmma_wait(0)
                    plgpu.barrier_arrive(shared.free.at[stage])

                return total[...].astype(jnp.bfloat16)

            result = pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef((half, tiles.n), jnp.float32))
            _store(result, product, shared.out.at[warpgroup], own_rows)
            return done + product.steps

        @pl.when(warpgroup == MULTIPLIERS)
        def _() -> None:
            plgpu.set_max_registers(LOADER_REGISTERS, action="decrease")
            visit_all(load)
            for stage in range(tiles.stages):  # Pallas requires a wait for every arrival
                plgpu.barrier_wait(shared.free.at[stage])

        @pl.when(warpgroup < MULTIPLIERS)
        def _() -> None:
            plgpu.set_max_registers(MULTIPLIER_REGISTERS, action="increase")
            for stage in range(tiles.stages):
                plgpu.barrier_arrive(shared.free.at[stage])
            visit_all(multiply)
            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        grouped_matmul,
        out_type=jax.ShapeDtypeStruct(out_shape, jnp.bfloat16),
        scratch_types=_allocate(tiles, lhs_transposed, rhs_transposed)._asdict(),
        grid=(num_blocks,),
        grid_names=("block",),
        num_threads=MULTIPLIERS + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )(*inputs)


def _multiprocessors() -> int:
    device = jax.local_devices()[0]
    if device.platform != "gpu":  # lowering or interpreting on another machine
        return _H100_MULTIPROCESSORS
    if device.compute_capability != "9.0":
        raise ZooError(f"The mosaic kernels need a Hopper GPU, not {device.device_kind}: use the batched product.")
    return device.core_count


def _allocate(tiles: Tiles, lhs_transposed: bool, rhs_transposed: bool) -> _Shared:
    def buffers(count: int, rows: int, columns: int, transposed: bool = False) -> Any:
        layout = plgpu.TilingTransform((PATCH_ROWS, PATCH_COLUMNS)), plgpu.SwizzleTransform(2 * PATCH_COLUMNS)  # pyright: ignore[reportAbstractUsage]
        shape = (columns, rows) if transposed else (rows, columns)
        return plgpu.SMEM((count, *shape), jnp.bfloat16, transforms=layout)

    return _Shared(
        lhs=buffers(tiles.stages, tiles.m, tiles.k, lhs_transposed),
        rhs=buffers(tiles.stages, tiles.k, tiles.n, rhs_transposed),
        out=buffers(MULTIPLIERS, tiles.m // MULTIPLIERS, tiles.n),
        loaded=plgpu.Barrier(num_arrivals=2, num_barriers=tiles.stages),  # one arrival per operand
        free=plgpu.Barrier(num_arrivals=MULTIPLIERS, num_barriers=tiles.stages),
        masked=plgpu.Barrier(num_arrivals=MULTIPLIERS),
    )


def _zero_other_rows(lhs: Ref, rhs: Ref, start: Array, end: Array, warpgroup: Array, masked: Ref) -> None:
    """Zero the rows outside `[start, end)`, in both operands: zero times another expert's NaN is still NaN."""
    num_rows, width = rhs.shape[0], rhs.shape[1] // MULTIPLIERS

    @pl.when((start > 0) | (end < num_rows))
    def _() -> None:
        # Both multipliers read all of `rhs`, so each clears half of it and waits for the other.
        for operand in (lhs, rhs.at[:, pl.ds(warpgroup * width, width)]):
            rows = _row_numbers(operand.shape)
            operand[...] = jnp.where((start <= rows) & (rows < end), operand[...], 0)
        plgpu.commit_smem()
        plgpu.barrier_arrive(masked)
        plgpu.barrier_wait(masked)


def _store(result: Array, product: Product, buffer: Ref, own_rows: pl.Slice) -> None:
    """Merge a multiplier's result into its half of the tile, and send that out after the tile's last product."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    @pl.when(product.first_row <= 0)
    def _() -> None:
        buffer[...] = result

    @pl.when(product.first_row > 0)
    def _() -> None:
        buffer[...] = jnp.where(_row_numbers(result.shape) >= product.first_row - own_rows.start, result, buffer[...])

    @pl.when(product.is_last)
    def _() -> None:
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, product.out.at[own_rows])


def _row_numbers(shape: tuple[int, ...]) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, 0), plgpu.Layout.WGMMA)
