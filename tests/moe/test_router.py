import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from zoo.moe import Router, RouterConfig, balance_loss, next_selection_bias, router_z_loss

E = 8
route = eqx.filter_jit(lambda router, x, real=None: router(x, real))


def router_of(top_k=2, bias=0.0, **settings):
    """A router whose logits are its input."""
    return Router(jnp.eye(E), None, jnp.zeros(E) + np.float32(bias), top_k, RouterConfig(**settings))


def draw(seed, tokens=40):
    return np.random.default_rng(seed).standard_normal((tokens, E), np.float32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_routing_and_losses_are_the_formulas_and_the_scale_always_applies(scoring, renormalize):
    logits, bias = draw(0), 0.1 * draw(1)[0]
    routing = route(router_of(3, bias, scoring=scoring, renormalize=renormalize, scale=2.5), logits)

    scores = softmax(logits) if scoring == "softmax" else 1 / (1 + np.exp(-logits))
    experts = np.argsort(-(scores + bias))[:, :3]
    weights = np.take_along_axis(scores, experts, 1)
    np.testing.assert_array_equal(routing.experts, experts)
    np.testing.assert_allclose(routing.weights, 2.5 * weights / (weights.sum(1)[:, None] if renormalize else 1), 1e-5)
    load, shares = np.bincount(experts.ravel(), minlength=E) / experts.size, scores / scores.sum(1, keepdims=True)
    np.testing.assert_allclose(balance_loss(routing.stats), E * load @ shares.mean(0), 1e-5)
    np.testing.assert_allclose(router_z_loss(routing.stats), (np.log(np.exp(logits).sum(1)) ** 2).mean(), 1e-5)


def test_a_bfloat16_model_scores_in_float32():
    """Expert 5's logit is 1 + 2^-10, which bfloat16 would round to a tie with the others' 1."""
    weight = jnp.zeros((2, E), jnp.bfloat16).at[0].set(1).at[1, 5].set(2**-10)
    routing = route(dataclasses.replace(router_of(1), weight=weight), jnp.ones((1, 2), jnp.bfloat16))
    assert routing.experts.tolist() == [[5]]
    assert routing.weights.dtype == jnp.float32


def test_sigmoid_scores_that_all_underflow_give_finite_weights_and_gradients():
    def objective(logits):
        routing = router_of(scoring="sigmoid")(logits)
        return routing.weights[:, 0].sum() + balance_loss(routing.stats), routing.weights

    grad, weights = jax.jit(jax.grad(objective, has_aux=True))(jnp.full((3, E), -200.0))
    np.testing.assert_allclose(weights, 0.5)
    assert np.isfinite(grad).all() and np.any(grad)


@given(st.integers(0, 2**16))
def test_no_expert_of_an_excluded_group_is_picked_under_negative_biases(seed):
    logits, bias = draw(seed), -5 - np.abs(draw(seed + 1)[0])
    experts = route(router_of(3, bias, scoring="sigmoid", num_groups=4, top_groups=2), logits).experts
    best = np.argsort(-(1 / (1 + np.exp(-logits)) + bias).reshape(-1, 4, 2).sum(2))[:, :2]
    assert all(set(picked // 2) <= set(groups) for picked, groups in zip(np.asarray(experts), best, strict=True))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_uniform_routing_has_a_balance_loss_of_one(scoring):
    logits = 3 * (np.eye(E, dtype=np.float32) + np.roll(np.eye(E, dtype=np.float32), 1, 1))
    assert balance_loss(route(router_of(scoring=scoring), logits).stats) == pytest.approx(1)


def test_layers_that_each_use_one_expert_are_imbalanced_though_their_pool_is_even():
    logits = 30 * np.eye(E, dtype=np.float32)[:, None].repeat(5, 1)  # layer n sends every token to expert n
    stats = jax.jit(jax.vmap(router_of(1)))(logits).stats
    np.testing.assert_allclose(balance_loss(stats), np.full(E, E), 1e-5)


def test_padding_moves_no_statistic_even_as_nan():
    padded = np.concatenate([draw(0), np.full((9, E), np.nan, np.float32)])
    plain, routing = route(router_of(), draw(0)), route(router_of(), padded, np.arange(49) < 40)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), routing.stats, plain.stats)
    assert (routing.experts[40:] == E).all()


def test_bias_balancing_raises_the_idle_and_lowers_the_busy():
    config = RouterConfig(balancing="bias", bias_rate=0.25)
    bias = next_selection_bias(jnp.ones((1, 4)), jnp.array([[9, 4, 0, 3]]), None, config)
    assert bias.tolist() == [[0.75, 1.0, 1.25, 1.25]]


@given(st.integers(0, 2**16), st.integers(8, 40))
def test_the_quantile_rule_is_grugs_over_the_real_tokens(seed, tokens):
    logits, bias = draw(seed), draw(seed + 1)[0]
    router = router_of(2, bias, scoring="sigmoid", selection="logits", balancing="quantile")
    routing = route(router, logits, np.arange(40) < tokens)
    arrays = router.selection_bias[None], routing.stats.counts[None], routing.margins.reshape(2, 1, 20, E)
    actual = eqx.filter_jit(next_selection_bias)(*arrays, router.config)

    alpha = np.sort(logits[:tokens] + bias)[:, -3]
    beta = np.sort(logits[:tokens] - alpha[:, None], axis=0)[-(tokens * 2 // E)]
    np.testing.assert_allclose(actual[0], -(beta - beta.mean()), atol=1e-5)
