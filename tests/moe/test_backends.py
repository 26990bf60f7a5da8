import dataclasses
import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.moe.cases import LOCAL, TOLERANCE, assert_close, build, make_case, run
from zoo.moe import ClampedSwiglu, GroupedMatmul, MoEBackend, MoEExpertMlp, moe_mlp
from zoo.moe.reference import relative_error

SHAPE = (37, 12, 10, 8, 2)
# Every backend on the CPU's product; and `fused`, whose code differs there, and one other on the accelerators'.
PATHS = [pytest.param(backend, GroupedMatmul.AUTO, id=backend) for backend in LOCAL] + [
    pytest.param(backend, matmul, id=f"{backend}-{matmul}")
    for backend in (MoEBackend.FUSED, MoEBackend.SONIC_XLA_INTERLEAVED_W13_CUSTOM_VJP_DOWN)
    for matmul in (GroupedMatmul.BATCHED, GroupedMatmul.RAGGED_DOT)
]
each_path = pytest.mark.parametrize(("backend", "matmul"), PATHS)
each_dtype = pytest.mark.parametrize("dtype", list(TOLERANCE))


def test_the_reference_is_the_formula():
    case = make_case(5, 4, 3, 4, 2, bias=True)
    a = jax.tree.map(np.float64, case.arrays)
    expected = np.zeros((5, 4))
    for (t, k), e in np.ndenumerate(case.experts):
        gate, up = case.x[t] @ a.w_gate[e] + a.b_gate[e], case.x[t] @ a.w_up[e] + a.b_up[e]
        expected[t] += case.weights[t, k] * ((gate / (1 + np.exp(-gate)) * up) @ a.w_down[e] + a.b_down[e])
    assert relative_error(run(case, None)["y"], expected) < 1e-6


@settings(max_examples=4)
@given(st.data())
def test_every_backend_matches_the_reference_on_drawn_shapes(data):
    experts = data.draw(st.integers(2, 20))
    sizes = [data.draw(st.integers(2, most)) for most in (300, 40, 24)]
    case = make_case(*sizes, experts, data.draw(st.integers(1, experts)), skew=data.draw(st.sampled_from([3.0, 0.0])))
    expected = run(case, None)
    for backend in LOCAL:
        assert_close(run(case, backend), expected)


@each_path
@settings(max_examples=30)
@given(seed=st.integers(0, 2**16), choices=st.lists(st.integers(-1, 8), min_size=1, max_size=9))
def test_any_routing_matches_the_reference(backend, matmul, seed, choices):
    """A token may repeat an expert, and -1 and E pick none."""
    experts = np.random.default_rng(seed).choice(choices, (37, 2)).astype(np.int32)
    case = dataclasses.replace(make_case(*SHAPE, seed=seed), experts=experts)
    assert_close(run(case, backend, matmul=matmul), run(case, None))


@pytest.mark.parametrize(
    ("one", "other"),
    [("scatter", "sonic_xla"), ("sonic_xla", "sonic_xla_interleaved_w13"), tuple(LOCAL[2:4])],
    ids=["combine", "layout", "custom_vjp"],
)
def test_neighbouring_backends_agree(one, other):
    case = make_case(*SHAPE)
    assert_close(*(run(case, MoEBackend(name), matmul=GroupedMatmul.AUTO) for name in (one, other)), 1e-6)


@each_path
@each_dtype
def test_biases_and_the_clamped_activation(backend, matmul, dtype):
    # In bfloat16, rounding carries inputs across a tight clamp's edge, where the gradient jumps.
    case, activation = make_case(*SHAPE, bias=True, dtype=dtype), ClampedSwiglu(1.0 if dtype == "float32" else 7.0)
    actual = run(case, backend, matmul=matmul, activation=activation)
    assert actual["y"].dtype == dtype
    assert_close(actual, run(case, None, activation=activation), TOLERANCE[dtype])


@each_path
@each_dtype
def test_idle_experts_and_unused_rows_stay_out_even_as_nan(backend, matmul, dtype):
    """Every token picks the same two experts, but for two tokens that pick none."""
    experts = np.tile(np.int32([5, 2]), (37, 1))
    experts[[0, 20]] = -1
    clean = dataclasses.replace(make_case(*SHAPE, bias=True, dtype=dtype), experts=experts)
    idle = [0, 1, 3, 4, 6, 7]

    def poison(array, rows):
        array = array.copy()
        array[rows] = np.nan
        return array

    arrays = jax.tree.map(lambda array: poison(array, idle), clean.arrays)
    dirty = dataclasses.replace(
        clean, x=poison(clean.x, [0, 20]), weights=poison(clean.weights, [0, 20]), arrays=arrays
    )
    activation = ClampedSwiglu(1.0 if dtype == "float32" else 7.0)
    actual = run(dirty, backend, matmul=matmul, activation=activation)
    assert_close(actual, run(clean, None, activation=activation), TOLERANCE[dtype])
    for name in clean.arrays._fields:
        assert not np.asarray(actual[name])[idle].any()


@each_path
def test_small_inputs_are_right_by_relative_error(backend, matmul):
    case = make_case(*SHAPE)
    case = dataclasses.replace(case, x=case.x * 1e-3)
    expected = run(case, None)
    assert_close(run(case, backend, matmul=matmul), expected)
    assert relative_error(np.zeros_like(case.x), expected["y"]) == 1


@each_path
@pytest.mark.parametrize("shape", [(1, 33, 160, 3, 3), (9, 5, 3, 1, 1)], ids=["one_token_all_experts", "one_expert"])
def test_edge_shapes(backend, matmul, shape):
    case = make_case(*shape)
    assert_close(run(case, backend, matmul=matmul), run(case, None))


@pytest.mark.parametrize("backend", [MoEBackend.FUSED, MoEBackend.SONIC_XLA])
def test_with_many_rows_per_expert_idle_ones_stay_out_too(backend):
    """Few rows per expert take one tile of every expert first. Many go through the loops alone."""
    case = make_case(300, 12, 10, 8, 2)
    case = dataclasses.replace(case, experts=case.experts % 5)
    arrays = jax.tree.map(lambda array: np.concatenate([array[:5], array[5:] * np.nan]), case.arrays)
    assert_close(run(dataclasses.replace(case, arrays=arrays), backend), run(case, None))


def test_experts_with_more_rows_than_the_tallest_tile():
    case = make_case(3000, 8, 4, 4, 2, skew=2.0)
    assert_close(run(case, MoEBackend.AUTO), run(case, None))


def test_a_seed_gives_the_same_weights_under_every_backend():
    sizes = {"num_experts": 3, "hidden_dim": 8, "expert_dim": 4, "key": jax.random.key(1)}
    plain, interleaved = (MoEExpertMlp.init(**sizes, backend=backend) for backend in LOCAL[1:3])
    jax.tree.map(np.testing.assert_array_equal, plain.weights(), interleaved.weights())
    np.testing.assert_array_equal(plain.w13[..., :4], interleaved.w13[..., 0::2])
    np.testing.assert_array_equal(plain.w13[..., 4:], interleaved.w13[..., 1::2])


def test_a_modules_gradient_gives_its_weights_in_either_layout():
    case = make_case(*SHAPE)
    expected = run(case, None)
    for backend in LOCAL[1:3]:
        grad = eqx.filter_grad(lambda mlp: (mlp(case.x, case.experts, case.weights) * case.dout).sum())
        actual = dict(zip(("w_gate", "w_up", "w_down"), grad(build(case.arrays, backend)).weights(), strict=True))
        assert_close(actual, {name: expected[name] for name in actual})


def abstract_layer(T, H, I, E, K, backend, dtype=jnp.float32):  # noqa: E741
    shapes = [((T, H), dtype), ((T, K), jnp.int32), ((T, K), jnp.float32), ((E, H, 2 * I), dtype), ((E, I, H), dtype)]

    def forward(x, experts, weights, w13, w_down):
        return jax.vjp(lambda x, *rest: moe_mlp(x, experts, *rest, backend=backend), x, weights, w13, w_down)

    def both(*args):
        y, pullback = forward(*args)
        return y, pullback(y)

    return forward, both, [jax.ShapeDtypeStruct(*shape) for shape in shapes]


def largest_array(text):
    return max(np.prod([int(n) for n in dims.split("x")[:-1]]) for dims in re.findall(r"tensor<((?:\d+x)+)", text))


@pytest.mark.parametrize("shape", [(2048, 256, 128, 16, 2), (4096, 768, 32, 64, 8)])
def test_fused_keeps_only_x_and_the_pre_activation(shape):
    T, H, I, E, K = shape  # noqa: E741
    forward, _, args = abstract_layer(*shape, MoEBackend.FUSED)
    kept = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(forward, *args)[1])) - 3 * E * H * I
    assert T * H + 2 * T * K * I <= kept <= 1.1 * (T * H + 2 * T * K * I)


def test_fused_on_cpu_never_holds_all_dispatched_rows():
    _, both, args = abstract_layer(4096, 768, 32, 64, 8, MoEBackend.FUSED)
    assert largest_array(jax.jit(both).lower(*args).as_text()) <= 4096 * 768


@pytest.mark.parametrize("backend", LOCAL)
def test_more_than_2_to_the_31_dispatched_elements_are_indexed_by_row(backend):
    """No flat index is formed, so nothing indexed by an int32 has an axis that it cannot span."""
    _, both, args = abstract_layer(2**20, 1024, 16, 512, 8, backend)
    text = jax.jit(both).lower(*args).as_text()
    assert max(int(n) for dims in re.findall(r"tensor<((?:\d+x)+)", text) for n in dims.split("x")[:-1]) == 2**23


@pytest.mark.parametrize("backend", [*LOCAL, MoEBackend.AUTO])
def test_lowered_for_cuda_every_backend_takes_the_gpu_path(backend):
    T, H, K = 24576, 1536, 8
    _, both, args = abstract_layer(T, H, 256, 128, K, backend, jnp.bfloat16)
    traced = jax.jit(both).trace(*args)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "ragged_dot" not in text
    assert "stablehlo.while" not in text
    assert largest_array(text) <= 2 * T * K * H
    assert "ragged_dot" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_shapes_are_checked_outside_pytest_and_the_library_stands_alone():
    program = """
import sys, jax, jax.numpy as jnp, jaxtyping
from zoo.moe import MoEExpertMlp
mlp = MoEExpertMlp.init(num_experts=2, hidden_dim=4, expert_dim=3, key=jax.random.key(0))
mlp(jnp.ones((5, 4)), jnp.zeros((5, 1), int), jnp.ones((5, 1)))
heavy = ("orbax", "grain", "draccus", "zoo.model", "zoo.data", "zoo.kernels.mosaic", "jax.experimental.pallas")
assert not [name for name in sys.modules if name.startswith(heavy)]
for x, weights in [((5, 3), (5, 1)), ((5, 4), (5, 2))]:
    try:
        mlp(jnp.ones(x), jnp.zeros((5, 1), int), jnp.ones(weights))
    except jaxtyping.TypeCheckError:
        print("raised")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.split() == ["raised", "raised"], result.stderr
