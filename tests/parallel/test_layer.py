"""The expert-parallel backends against the one-device reference."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

from tests.moe.cases import TOLERANCE, assert_close, build, make_case, run
from tests.parallel.meshes import on_mesh
from zoo.config import MoEBackend
from zoo.moe import ClampedSwiglu, GroupedMatmul, MoEExpertMlp, resolve_backend
from zoo.moe.experts import Experts
from zoo.moe.parallel import count_dropped

RING, ALL_TO_ALL = MoEBackend.RING, MoEBackend.RAGGED_ALL_TO_ALL
# No mesh divides the 61 tokens.
T, H, I, E, K = SHAPE = (61, 8, 6, 12, 2)  # noqa: E741
each_backend = pytest.mark.parametrize("backend", [RING, ALL_TO_ALL])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# The TPU's and the GPU's products run here too, and compile faster than the CPU's.
each_layout = pytest.mark.parametrize(
    ("data", "expert", "matmul"),
    [(1, 4, "ragged_dot"), (2, 3, "batched"), slow(1, 2, "auto"), slow(1, 6, "ragged_dot"), slow(1, 3, "auto")],
)


def check(case, backend, data, expert, matmul):
    with on_mesh(data, expert):
        actual = run(case, backend, matmul=GroupedMatmul(matmul))
    assert_close(actual, run(case, None))
    return actual


@each_backend
@each_layout
@settings(max_examples=10)
@given(seed=st.integers(0, 2**16), choices=st.lists(st.integers(-1, E), min_size=1, max_size=2 * E))
def test_any_routing_gives_the_one_device_values_and_gradients(backend, data, expert, matmul, seed, choices):
    """A token may repeat an expert, and -1 and E pick none."""
    experts = np.random.default_rng(seed).choice(choices, (T, K)).astype(np.int32)
    check(make_case(*SHAPE, seed=seed), backend, data, expert, matmul)
    check(dataclasses.replace(make_case(*SHAPE, seed=seed), experts=experts), backend, data, expert, matmul)


@each_backend
@each_layout
def test_nothing_is_dropped_when_every_token_goes_to_one_device(backend, data, expert, matmul):
    for first in range(0, E, E // expert):
        case = dataclasses.replace(make_case(*SHAPE), experts=np.tile(np.int32([first + 1, first]), (T, 1)))
        actual = check(case, backend, data, expert, matmul)
        assert not np.delete(actual["w_gate"], [first, first + 1], axis=0).any()


@each_backend
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1.0), ("bfloat16", 7.0)])
def test_biases_and_the_clamp_are_right_and_idle_nans_stay_out(backend, dtype, limit):
    clean, activation = make_case(*SHAPE, bias=True, dtype=dtype), ClampedSwiglu(limit)
    crowded = dataclasses.replace(clean, experts=np.tile(np.int32([5, 4]), (T, 1)))
    crowded.experts[[0, 20]] = -1

    def poison(array, rows):
        array = array.copy()
        array[rows] = np.nan
        return array

    arrays = jax.tree.map(lambda array: poison(array, [0, 3, 6, 11]), clean.arrays)
    dirty = dataclasses.replace(crowded, x=poison(clean.x, [0, 20]), weights=poison(clean.weights, 0), arrays=arrays)
    for case, meant in ((clean, clean), (dirty, crowded)):
        with on_mesh(1, 3):
            actual = run(case, backend, matmul=GroupedMatmul.RAGGED_DOT, activation=activation)
        assert actual["y"].dtype == dtype
        assert_close(actual, run(meant, None, activation=activation), TOLERANCE[dtype])


@each_backend
@pytest.mark.parametrize(
    "shape", [slow((1, 33, 160, 4, 4)), slow((8, 5, 3, 4, 1))], ids=["one_token", "one_expert_each"]
)
def test_edge_shapes(backend, shape):
    check(make_case(*shape), backend, 1, 4, "ragged_dot")


@each_backend
@pytest.mark.parametrize("kind", [AxisType.Explicit, slow(AxisType.Auto)])
def test_a_mesh_of_the_expert_axis_alone_will_do_of_either_type(backend, kind):
    case = make_case(*SHAPE)
    with jax.set_mesh(jax.make_mesh((2,), ("expert",), (kind,), devices=jax.devices()[:2])):
        actual = run(case, backend, matmul=GroupedMatmul.RAGGED_DOT)
    assert_close(actual, run(case, None))


def test_a_seed_gives_the_same_weights_on_every_mesh_already_split():
    sizes = {"num_experts": 6, "hidden_dim": 8, "expert_dim": 4, "key": jax.random.key(1)}
    with on_mesh(2, 3):
        split = MoEExpertMlp.init(**sizes)
    jax.tree.map(np.testing.assert_array_equal, split, MoEExpertMlp.init(**sizes))
    assert all(array.addressable_shards[0].data.size == array.size // 6 for array in jax.tree.leaves(split))


@each_backend
def test_compute_follows_the_rows_received(backend, monkeypatch):
    """Even where a product pays for every row of its buffer, as on a GPU."""
    calls, up = [], Experts.up

    def spy(self, rows, sizes):
        jax.debug.callback(lambda used: calls.append((int(used), len(rows))), sizes.sum())
        return up(self, rows, sizes)

    monkeypatch.setattr(Experts, "up", spy)
    case, share = make_case(192, H, I, E, K), 192 * K // 6
    mlp = build(case.arrays, backend, matmul=GroupedMatmul.RAGGED_DOT)

    def rows_used_and_multiplied(experts):
        calls.clear()
        with on_mesh(1, 6):
            jax.block_until_ready(mlp(case.x, experts.astype(np.int32), case.weights))
        jax.effects_barrier()
        return np.sum(calls, axis=0).tolist(), max(length for _, length in calls)

    even = np.arange(192 * K).reshape(192, K) % E
    assert rows_used_and_multiplied(even) == ([6 * share, 6 * 1.25 * share], 1.25 * share)
    (used, multiplied), longest = rows_used_and_multiplied(even % 2)
    assert (used, longest) == (6 * share, 1.25 * share)
    # One device takes five rounds. In the ring the others take none; in the all-to-all they go along.
    assert multiplied == (5 if backend is RING else 30) * longest


@each_backend
@pytest.mark.parametrize("factor", [1.0, slow(2.0)])
def test_a_capacity_factor_drops_each_experts_latest_assignments_and_counts_them(backend, factor):
    case = make_case(*SHAPE, bias=True, skew=2.0)
    group = 3 * math.ceil(T / 6)  # the tokens along one expert axis
    kept, capacity = case.experts.copy(), math.ceil(factor * group * K / E)
    for start in (0, group):
        for expert in range(E):
            tokens, slots = np.nonzero(case.experts[start : start + group] == expert)
            kept[start + tokens[capacity:], slots[capacity:]] = -1
    with on_mesh(2, 3):
        actual = run(case, backend, matmul=GroupedMatmul.RAGGED_DOT, capacity_factor=factor)
        dropped = jax.jit(count_dropped, static_argnums=(1, 2))(jnp.asarray(case.experts), E, factor)
    assert_close(actual, run(dataclasses.replace(case, experts=kept), None))
    assert dropped == (kept < 0).sum() > 0


@pytest.mark.parametrize(
    ("expert", "top_k", "chosen"), [(1, 2, "fused"), (2, 2, RING), (4, 2, ALL_TO_ALL), (6, 8, RING)]
)
def test_auto_takes_the_backend_that_moves_fewer_rows(expert, top_k, chosen):
    with on_mesh(1, expert):
        assert resolve_backend(MoEBackend.AUTO, E, top_k) == chosen
