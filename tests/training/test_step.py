import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.moe.cases import LOCAL
from tests.training.runs import tiny
from zoo.data.batch import Batch
from zoo.model import Transformer
from zoo.moe import unpack_experts
from zoo.moe.reference import relative_error
from zoo.training.optimizer import _orthogonalize, apply_gradients, init_optimizer
from zoo.training.schedule import learning_rate
from zoo.training.step import init_state, train_step


def batch_of(seed, padding_rows=0):
    """Eight rows that count unequal numbers of tokens, and end in unequal padding."""
    random = np.random.default_rng(seed)
    tokens = random.integers(0, 9, (8, 17), np.int32)
    segments = (np.arange(16) < random.integers(2, 17, (8, 1))).astype(np.int32)
    batch = Batch(tokens[:, :-1], tokens[:, 1:], (segments > 0) & (random.random((8, 16)) < 0.7), segments)
    return jax.tree.map(lambda array: np.pad(array, [(0, padding_rows), (0, 0)]), batch)


def config_of(**settings):
    return tiny(**{"model.vocab_size": 9, "model.moe.router.z_loss_weight": 0.01} | settings)


@functools.cache
def ten_steps(padding_rows=0, **settings):
    """The final model, in no backend's layout, and each step's metrics."""
    config, history = config_of(**settings), []
    state = jax.jit(lambda: init_state(config, Transformer.init(config.model, jax.random.key(0))))()
    step = jax.jit(functools.partial(train_step, config))
    for seed in range(10):
        state, metrics = step(state, batch_of(seed, padding_rows), jnp.float32(0.01), jnp.zeros(8, bool))
        history.append({"loss": metrics.loss, "grad_norm": metrics.grad_norm, **metrics.router})
    return unpack_experts(state.model), {name: np.stack([step[name] for step in history]) for name in history[0]}


def assert_same_training(one, other):
    np.testing.assert_array_equal(one[1]["expert_load"], other[1]["expert_load"])
    errors = map(relative_error, jax.tree.leaves(one), jax.tree.leaves(other))
    assert all(error < 1e-4 for error in errors)


def balancing(rule):
    settings = {"balancing": rule, "balance_weight": 0.5, "bias_rate": 2**-6}
    return {f"model.moe.router.{key}": value for key, value in settings.items()}


AUX = balancing("aux_loss")
RULES = ["aux_loss", pytest.param("bias", marks=pytest.mark.slow), "quantile"]


@pytest.mark.parametrize("backend", [*(pytest.param(name, marks=pytest.mark.slow) for name in LOCAL[:3]), LOCAL[3]])
def test_the_backend_does_not_change_training(backend):
    assert_same_training(ten_steps(**AUX, **{"model.moe.backend": backend}), ten_steps(**AUX))


@pytest.mark.parametrize("rule", RULES)
def test_microbatches_with_unequal_counts_and_added_padding_change_nothing(rule):
    assert_same_training(ten_steps(4, **balancing(rule), **{"trainer.microbatches": 4}), ten_steps(**balancing(rule)))


def test_rematerialisation_counts_each_assignment_once():
    model, history = ten_steps(**AUX, **{"model.remat": True})
    assert_same_training((model, history), ten_steps(**AUX))
    assert history["expert_load"][0].sum(1).tolist() == [2 * batch_of(0).segments.sum()] * 2


def test_only_the_balancing_rule_moves_the_selection_bias():
    model, history = ten_steps(**balancing("bias"))
    load = history["expert_load"]
    expected = 2**-6 * np.sign(load.mean(2, keepdims=True) - load).sum(0)
    assert expected.any()
    np.testing.assert_array_equal(model.runs[0].mlp.router.selection_bias, expected)
    assert not ten_steps(**AUX)[0].runs[0].mlp.router.selection_bias.any()


def test_bfloat16_keeps_float32_weights_and_follows_the_float32_curve():
    model, history = ten_steps(**AUX, **{"model.dtype": "bfloat16"})
    assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {np.dtype("float32")}
    assert 1e-5 < relative_error(history["loss"], ten_steps(**AUX)[1]["loss"]) < 2e-2


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_each_experts_gate_is_updated_as_optax_would_a_matrix_of_its_own(name):
    config = config_of(**{"optimizer.name": name, "optimizer.clip_norm": None, "model.moe.backend": LOCAL[2]})
    model, options = Transformer.init(config.model, jax.random.key(0)), config.optimizer
    state, random = init_optimizer(options, model), np.random.default_rng(0)

    def gate(tree):
        return tree.runs[0].mlp.experts.weights()[0][1, 2]

    shared = {"learning_rate": 0.1, "weight_decay": options.weight_decay}
    if name == "adamw":
        reference = optax.adamw(b1=options.beta1, b2=options.beta2, **shared)
    else:
        reference = optax.contrib.muon(
            beta=options.beta1, consistent_rms=0.2, ns_steps=3, preconditioning="aol", **shared
        )
    first = expected = gate(model)
    expected_state, update = reference.init(expected), jax.jit(functools.partial(apply_gradients, options))
    grads = jax.tree.map(lambda array: jnp.asarray(random.standard_normal(array.shape, np.float32)), model)
    for _ in range(2):
        model, state, _ = update(model, state, grads, jnp.float32(0.1))
        change, expected_state = jax.jit(reference.update)(gate(grads), expected_state, expected)
        expected += change
    assert relative_error(gate(model) - first, expected - first) < 1e-4


@pytest.mark.parametrize("size", [1e-9, 1.0, 0.0])
def test_muons_step_does_not_depend_on_the_gradients_size_and_an_idle_expert_takes_none(size):
    gradient = np.random.default_rng(0).standard_normal((16, 48), np.float32)
    step = jax.jit(_orthogonalize)(jnp.asarray(size * gradient))
    singular_values = np.linalg.svd(step / (0.2 * 48**0.5), compute_uv=False)
    np.testing.assert_allclose(singular_values, float(size > 0), atol=0.35)


def test_the_rate_warms_up_holds_and_decays():
    config = tiny(
        **{"trainer.steps": 10, "optimizer.learning_rate": 4, "optimizer.warmup": 0.2, "optimizer.decay": 0.4}
    )
    assert [learning_rate(config, step) for step in range(1, 11)] == [2, 4, 4, 4, 4, 4, 4, 3, 2, 1]


@given(st.integers(1, 60), st.integers(1, 60), st.data())
def test_an_extension_never_changes_the_rates_already_taken(steps, more, data):
    at, short = data.draw(st.integers(1, steps)), tiny(**{"trainer.steps": steps})
    long = short.updated({"trainer.steps": steps + more, "trainer.extended_at": [at], "trainer.extended_from": [steps]})
    assert all(learning_rate(long, step) == learning_rate(short, step) for step in range(1, at + 1))
    assert all(0 < learning_rate(long, step) <= 0.02 for step in range(1, steps + more + 1))
