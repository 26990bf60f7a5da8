"""Small models with every tensor random, and decoding's reference: the full forward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from zoo.cli.presets import presets
from zoo.config import RunConfig
from zoo.config_file import load_config
from zoo.inference.decoder import Decoder
from zoo.model import Transformer
from zoo.moe import pack_experts, unpack_experts

VOCAB, CONTEXT = 257, 32


def small(preset="qwen3_moe", **changes):
    """A preset's switches on two narrow layers. A window, where there is one, is 5 tokens in the first layer."""
    config = load_config(RunConfig, presets()[preset]).model
    sizes = {"vocab_size": VOCAB, "max_seq_len": CONTEXT, "hidden_dim": 32, "num_layers": 2, "moe.expert_dim": 12}
    if config.dense_layers:  # the last layer's experts see one token, so an earlier layer needs experts too
        sizes |= {"num_layers": 3}
    if config.attention.window:
        sizes |= {"attention.window": 5, "attention.global_layers": (1,)}
    return config.updated(sizes | {key.replace("__", "."): value for key, value in changes.items()})


@functools.cache
def random_model(config):
    """The same logical weights under every backend. Zero biases and unit gains would hide mistakes."""
    like = jax.eval_shape(lambda: Transformer.init(config, jax.random.key(0)))
    random = np.random.default_rng(0)

    def draw(path, leaf):
        values = 0.2 * random.standard_normal(leaf.shape, np.float32) + path[-1].name.endswith("gain")
        return jnp.asarray(values.astype(jnp.dtype(config.dtype.value)))

    weights = jax.tree.map_with_path(draw, jax.eval_shape(unpack_experts, like))
    return jax.jit(lambda weights: pack_experts(weights, like))(jax.device_put(weights, jax.devices()[0]))


def draw_tokens(*lengths):
    random = np.random.default_rng(1)
    return [random.integers(VOCAB, size=length).tolist() for length in lengths]


def decoded_logits(model, sequences, steps):
    """The logits after each of the sequences' last `steps + 1` tokens, of which `steps` are fed one at a time."""
    decoder = Decoder(model, [sequence[:-steps] for sequence in sequences])
    logits = [decoder.logits]
    for step in range(-steps, 0):
        decoder.append([sequence[step] for sequence in sequences])
        logits.append(decoder.logits)
    return np.stack(logits, 1)


def full_logits(model, sequences, steps=0):
    """The same from the full forward pass. Padding on the right changes nothing before it."""
    width = max(CONTEXT, *map(len, sequences))
    rows = [np.asarray(model(np.array([row + [0] * (width - len(row))])))[0] for row in sequences]
    return np.stack([logits[len(row) - steps - 1 : len(row)] for logits, row in zip(rows, sequences, strict=True)])


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(full_logits(model, [tokens]).argmax()))
    return tokens[len(prompt) :]


def assert_close(actual, expected, tolerance=1e-4):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
