from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.kernels.cases import product_and_gradients, product_problem
from zoo.config import GroupedMatmul
from zoo.errors import ZooError
from zoo.kernels import mosaic
from zoo.kernels.mosaic import Tiles

same = partial(np.testing.assert_array_equal, strict=True)

# Group sizes, M, K, N and tiles. Two blocks make each take several tiles, so that the ring of stages wraps.
CASES = {
    "ragged and idle groups, unused rows": ([0, 131, 3, 0, 70, 0], 400, 128, 320, Tiles(blocks=2)),
    "groups that end on tile edges": ([128, 64, 64], 256, 192, 64, Tiles(blocks=2)),
    "one row, odd widths": ([1], 1, 33, 160, Tiles()),
    "no row": ([0, 0], 8, 64, 64, Tiles()),
    "other tiles": ([141, 9, 151], 301, 320, 320, Tiles(m=256, n=128, stages=2, band=2, blocks=2)),
    "deep steps": ([141, 9], 152, 192, 64, Tiles(n=128, k=128)),
}
QUICK = ("ragged and idle groups, unused rows", "one row, odd widths")
cases = pytest.mark.parametrize(
    ("sizes", "num_rows", "k", "n", "tiles"),
    [pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name not in QUICK)) for name, case in CASES.items()],
)


@pytest.fixture
def interpreter(monkeypatch):
    """Run kernels on the CPU. A race raises, and unwritten memory holds NaN."""
    if not hasattr(plgpu, "force_gpu_interpret_mode"):
        pytest.skip("the GPU interpreter needs JAX 0.11")

    def load_whole_patches(source, *rest, load=plgpu.copy_gmem_to_smem):
        # A GPU rounds a load's first row down to a multiple of 8, and the interpreter does not.
        *leading, rows, columns = source.transforms[-1].indices
        load(source.ref.at[*leading, pl.ds(rows.start // 8 * 8, rows.size), columns], *rest)

    monkeypatch.setattr(plgpu, "copy_gmem_to_smem", load_whole_patches)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield


def lower_for_cuda(num_rows, k, n, num_experts, dtype=jnp.bfloat16, **options):
    def products(lhs, weights, grads, sizes):
        return (
            mosaic.gmm(lhs, weights, sizes, **options),
            mosaic.gmm(grads, weights, sizes, transposed=True, **options),
            mosaic.tgmm(lhs, grads, sizes, **options),
        )

    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((num_rows, k), (num_experts, k, n), (num_rows, n))]
    traced = jax.jit(products).trace(*operands, jax.ShapeDtypeStruct((num_experts,), jnp.int32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@cases
def test_forward_product_matches_numpy(interpreter, sizes, num_rows, k, n, tiles):
    lhs, weights, _, out, _, _ = product_problem(sizes, num_rows, k, n)
    same(jax.jit(partial(mosaic.gmm, tiles=tiles))(lhs, weights, jnp.int32(sizes)), out)


@cases
def test_input_gradient_matches_numpy(interpreter, sizes, num_rows, k, n, tiles):
    _, weights, grads, _, lhs_grads, _ = product_problem(sizes, num_rows, k, n)
    same(jax.jit(partial(mosaic.gmm, transposed=True, tiles=tiles))(grads, weights, jnp.int32(sizes)), lhs_grads)


@cases
def test_weight_gradient_matches_numpy(interpreter, sizes, num_rows, k, n, tiles):
    lhs, _, grads, _, _, weight_grads = product_problem(sizes, num_rows, k, n)
    same(jax.jit(partial(mosaic.tgmm, tiles=tiles))(lhs, grads, jnp.int32(sizes)), weight_grads)


def test_gradients_through_grouped_matmul_match_numpy(interpreter):
    sizes = [70, 0, 67]
    lhs, weights, grads, *expected = product_problem(sizes, 150, 64, 128)
    results = product_and_gradients(GroupedMatmul.MOSAIC, lhs, weights, grads, jnp.int32(sizes))
    for result, reference in zip(results, expected, strict=True):
        same(result, reference)


def test_nan_in_one_experts_rows_stays_with_that_expert(interpreter):
    sizes = jnp.int32([5, 6, 5])
    lhs = jnp.ones((16, 64), jnp.bfloat16).at[5:11].set(jnp.nan)
    out = jax.jit(mosaic.gmm)(lhs, jnp.ones((3, 64, 64), jnp.bfloat16), sizes)
    same(np.float32(out), 64 * np.float32(lhs))
    same(np.float32(jax.jit(mosaic.tgmm)(lhs, lhs, sizes)[:, 0, 0]), np.float32([5, np.nan, 5]))


@pytest.mark.parametrize(
    ("num_rows", "k", "n", "num_experts"),
    [(16384, 2048, 6144, 8), (16384, 3072, 2048, 8), (196608, 1536, 512, 128), (196608, 256, 1536, 128)],
)
def test_published_shapes_lower_to_three_kernels_and_no_loop(num_rows, k, n, num_experts):
    program = lower_for_cuda(num_rows, k, n, num_experts)
    assert program.count("custom_call @mosaic_gpu") == 3
    assert "stablehlo.while" not in program


@pytest.mark.parametrize("shape", [(1, 33, 160, 1), (2**20, 4096, 4096, 64)], ids=["tiny", "over 2**31 elements"])
def test_extreme_shapes_lower(shape):
    assert lower_for_cuda(*shape).count("custom_call @mosaic_gpu") == 3


def test_kernels_lower_inside_scan_and_shard_map():
    mesh, split = jax.sharding.AbstractMesh((2,), ("expert",)), jax.P("expert")

    @jax.shard_map(mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    def layers(lhs, weights, sizes):
        def layer(rows, _):
            return mosaic.gmm(rows, weights, sizes), mosaic.tgmm(rows, rows, sizes)

        return jax.lax.scan(layer, lhs, length=2)

    array = partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16, sharding=jax.NamedSharding(mesh, split))
    traced = jax.jit(layers).trace(array((512, 128)), array((4, 128, 128)), array((4,), dtype=jnp.int32))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 2


@pytest.mark.parametrize(
    ("m", "n", "k", "stages"), [(128, 256, 64, 3), (256, 128, 64, 3), (128, 128, 64, 6), (128, 128, 128, 3)]
)
def test_the_most_stages_allowed_fit_in_shared_memory(m, n, k, stages):
    # Lowering checks the real allocation against an H100's limit.
    assert lower_for_cuda(1024, 512, 512, 4, tiles=Tiles(m, n, k, stages)).count("custom_call @mosaic_gpu") == 3
    with pytest.raises(ZooError, match="shared memory"):
        Tiles(m, n, k, stages + 1)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [({"m": 64}, "tensor cores"), ({"k": 48}, "tensor cores"), ({"m": 256}, "registers"), ({"stages": 1}, "too small")],
)
def test_tiles_that_cannot_run_are_refused(sizes, cause):
    with pytest.raises(ZooError, match=cause):
        Tiles(**sizes)


def test_float32_is_refused():
    with pytest.raises(ZooError, match="bfloat16, not float32"):
        lower_for_cuda(128, 64, 64, 2, jnp.float32)
