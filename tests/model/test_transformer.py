import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

from zoo.cli.presets import find_config
from zoo.config import ModelConfig, RunConfig
from zoo.config_file import load_config
from zoo.model import Transformer, loss
from zoo.model.norm import rms_norm
from zoo.moe.reference import relative_error

SMALL = {"vocab_size": 50, "hidden_dim": 16, "attention.num_heads": 2, "moe.num_experts": 4, "moe.expert_dim": 8}
TOKENS = np.random.default_rng(0).integers(0, 50, (2, 12))


def randomised(config):
    random = np.random.default_rng(0)
    shapes = eqx.filter_eval_shape(Transformer.init, config, jax.random.key(0))
    return jax.tree.map(lambda like: jnp.asarray(0.4 * random.standard_normal(like.shape, np.float32)), shapes)


@pytest.fixture(scope="module")
def grug():
    config = load_config(RunConfig, find_config("grug")).model
    sizes = {"num_layers": 6, "norm_gate_rank": 4, "attention.window": 5, "moe.shared_dim": 8}
    return randomised(config.updated(SMALL | sizes))


def grug_by_its_definition(model, tokens):
    """One sequence through Grug in NumPy, a token and a head at a time."""
    model = jax.tree.map(lambda array: np.asarray(array, np.float64), model)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def unit(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def norm(x, weights):
        u = unit(x) * weights.gain
        inner = u @ weights.gate_in.weight
        return u * sigmoid((inner * sigmoid(inner)) @ weights.gate_out.weight)

    def mlp(u, gate, up, down):
        return (u @ gate * sigmoid(u @ gate) * (u @ up)) @ down

    def rope(x):  # the first four of a head's eight dimensions, as two complex numbers
        turned = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * np.arange(len(x))[:, None, None] * [1, 0.01])
        return np.concatenate([turned.real, turned.imag, x[..., 4:]], -1)

    x = norm(model.embedding[tokens], model.embedding_norm)
    for layer in range(6):
        block = jax.tree.map(lambda array: array[layer], model.runs[0])  # noqa: B023
        u, attention, is_global = norm(x, block.attention_norm), block.attention, layer in (3, 5)
        q, k, v = (
            (u @ linear.weight).reshape(-1, 2, 8) for linear in (attention.qkv.q, attention.qkv.k, attention.qkv.v)
        )
        q, k = (1.3 * unit(q), unit(k)) if is_global else (1.3 * rope(unit(q)), rope(unit(k)))
        y = np.zeros_like(v)
        for t, head in np.ndindex(len(tokens), 2):
            seen, own = slice(0 if is_global else max(t - 4, 0), t + 1), v[t, head]
            shares = np.exp(k[seen, head] @ q[t, head] / np.sqrt(8))
            out = shares @ v[seen, head] / shares.sum()
            gate = 2 * sigmoid(u[t] @ attention.head_gate.weight[:, head])
            y[t, head] = gate * (out - own * (out @ own) / (own @ own + 1e-6))
        x = x + y.reshape(-1, 16) @ attention.out.weight

        u, shared, experts = norm(x, block.mlp_norm), block.mlp.shared, block.mlp.experts
        x = x + mlp(u, shared.gate.weight, shared.up.weight, shared.down.weight)
        for t, scores in enumerate(u @ block.mlp.router.weight):
            picked = np.argsort(scores + block.mlp.router.selection_bias)[-2:]
            for e, weight in zip(picked, 2.5 * sigmoid(scores[picked]) / sigmoid(scores[picked]).sum(), strict=True):
                x[t] += weight * mlp(u[t], *np.split(experts.w13[e], 2, axis=1), experts.w_down[e])
    return norm(x, model.final_norm) @ model.unembedding.T


def test_the_grug_preset_is_grug(grug):
    logits = eqx.filter_jit(lambda model, tokens: model(tokens))(grug, TOKENS)
    assert (logits.shape, logits.dtype) == ((2, 12, 50), jnp.float32)
    assert relative_error(logits, np.stack([grug_by_its_definition(grug, row) for row in TOKENS])) < 1e-5


def test_packed_documents_do_not_see_each_other(grug):
    logits = grug(TOKENS, np.array([[1] * 5 + [2] * 7, [1] * 9 + [0] * 3]))
    assert relative_error(logits[0, 5:], grug_by_its_definition(grug, TOKENS[0, 5:])) < 1e-5
    assert relative_error(logits[1, :9], grug_by_its_definition(grug, TOKENS[1, :9])) < 1e-5


@pytest.mark.parametrize("token", [50, -1])
def test_an_id_outside_the_vocabulary_never_stands_for_another(grug, token):
    assert np.isnan(grug(np.full_like(TOKENS, token))).all()


def test_tokens_of_the_wrong_shape_or_type_raise(grug):
    for tokens in (TOKENS[0], TOKENS.astype(float)):
        with pytest.raises(jaxtyping.TypeCheckError):
            grug(tokens)


def test_the_program_does_not_grow_with_the_layers():
    def lines(num_layers):
        config = ModelConfig(num_layers=num_layers).updated(
            SMALL | {"attention.window": 4, "attention.global_every": 2}
        )
        model = eqx.filter_eval_shape(Transformer.init, config, jax.random.key(0))
        return jax.jit(lambda model: model(TOKENS)).lower(model).as_text().count("\n")

    assert lines(24) == lines(4)


def test_chunked_cross_entropy_is_the_plain_one_and_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 1)
    monkeypatch.setattr(loss, "_MIN_CHUNK_ROWS", 5)
    model = randomised(ModelConfig(num_layers=1, z_loss_weight=0.1, logit_multiplier=0.7).updated(SMALL))
    hidden, counted = jax.random.normal(jax.random.key(0), (2, 12, 16)), TOKENS % 3 > 0

    def chunked(hidden, matrix):
        with_matrix = dataclasses.replace(model, unembedding=matrix)
        return loss.cross_entropy(with_matrix, hidden, jnp.asarray(TOKENS), jnp.asarray(counted))

    def plain(hidden, matrix):
        logits = 0.7 * hidden @ matrix.T
        nats = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(TOKENS, 50)).sum(-1)
        return (counted * (nats + 0.1 * jax.nn.logsumexp(logits, -1) ** 2)).sum(), (counted * nats).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True)) for f in (chunked, plain))
    errors = jax.tree.map(relative_error, ours(hidden, model.unembedding), theirs(hidden, model.unembedding))
    assert max(jax.tree.leaves(errors)) < 1e-5
    text = ours.lower(hidden, model.unembedding).as_text()
    assert "5x50x" in text
    assert not any(f"{rows}x50x" in text for rows in ("12", "24", "25", "5x5"))


def test_rms_norms_own_gradient_is_autodiffs():
    x, gain, dout = (
        jax.random.normal(jax.random.key(n), shape) for n, shape in enumerate([(3, 5, 8), (8,), (3, 5, 8)])
    )

    def plain(x, gain):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain[None, None]

    ours, theirs = (jax.jit(lambda f=f: jax.vjp(f, x, gain)[1](dout))() for f in (rms_norm, plain))
    assert max(map(relative_error, ours, theirs)) < 1e-6
