"""The bytes that a step holds on, and sends from, each device of the current mesh. Nothing is allocated."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from zoo.config import Balancing, MoEBackend, RunConfig
from zoo.mesh import DATA, EXPERT, axis_size, batch_shards
from zoo.model import Transformer
from zoo.model.loss import chunk_rows
from zoo.model.sharding import partition_specs
from zoo.moe.parallel import expert_capacity, most_rows
from zoo.moe.rounds import round_rows
from zoo.training.cost import routed_size, size_of
from zoo.training.step import TrainState


class Memory(NamedTuple):
    """Bytes on one device at a step's peak. The first three are exact, and the others estimates."""

    parameters: int
    optimizer: int
    gradients: int
    activations: int
    """What the forward pass keeps for the backward pass. Without remat, that includes the weights that it gathered."""
    scratch: int
    """The temporaries of a layer, the loss or the optimizer, whichever are largest."""
    exchange: int
    """The buffers that carry one layer's tokens between devices, under the worst routing."""


class Traffic(NamedTuple):
    """Bytes that one device sends in a step, under even routing."""

    tokens: int
    weights: int
    gradients: int


def memory(config: RunConfig, state: TrainState, backend: MoEBackend, platform: str) -> Memory:
    model, tokens, width = state.model, _tokens(config), _width(config)
    layers, (vocab, hidden) = config.model.num_layers, model.embedding.shape
    parameters, kept = sharded_bytes(model), _kept_activations(config)
    layer_weights = max(_gathered(run) // len(run.mlp_norm.gain) for run in model.runs)
    widening = 4 // width if platform == "cpu" else 1  # XLA on CPU computes bfloat16 in float32
    # A layer's backward pass holds its weights, their gradient and a copy, and 4/3 of its activations.
    in_layer = 4 * (3 * layer_weights + vocab * hidden) + widening * kept * 4 // (3 * layers)
    in_loss = 4 * vocab * (3 * hidden + 2 * min(tokens, chunk_rows(vocab)))
    in_muon = 2 * sharded_bytes(state.optimizer.muon)
    if config.model.remat:
        in_layer, kept = in_layer + widening * kept // layers, layers * tokens * hidden * width
    elif batch_shards() > 1 or width < 4:
        kept += _gathered(model.runs) * width * widening
    gradients = parameters * min(config.trainer.microbatches, 2)  # the sum, and the part being added to it
    exchange = _exchange_buffers(config, backend, platform, width * widening)
    # The loss and the optimizer reuse what is free by then.
    scratch = max(in_layer, in_loss - exchange, in_muon - exchange - kept)
    return Memory(parameters, sharded_bytes(state.optimizer), gradients, kept, scratch, exchange)


def traffic(config: RunConfig, model: Transformer, backend: MoEBackend) -> Traffic:
    moe, parts, remat = config.model.moe, config.trainer.microbatches, config.model.remat
    devices, data, expert = batch_shards(), axis_size(DATA), axis_size(EXPERT)
    # With microbatches, the balance loss takes one more forward pass.
    forwards = 2 if parts > 1 and moe.router.balancing is Balancing.AUX_LOSS and moe.router.balance_weight else 1
    one_way = len(config.model.moe_layers) * _tokens(config) * config.model.hidden_dim * _width(config) * (expert - 1)
    # There and back, for each forward pass and the backward one. Remat needs the ring's way there only.
    if backend is MoEBackend.RING:
        tokens = one_way * (2 * forwards + 2 + remat)
    else:
        tokens = one_way * moe.top_k // expert * (2 * forwards + 2 + 2 * remat)

    def gather(tree: Any) -> int:
        routed = routed_size(tree)
        own_experts = routed // expert * _width(config) * (data - 1) // data
        return own_experts + 4 * (size_of(tree) - routed) * (devices - 1) // devices

    return Traffic(
        parts * tokens, parts * (forwards * gather(model) + remat * gather(model.runs)), parts * gather(model)
    )


def sharded_bytes(tree: Any) -> int:
    """One device's part of a model, or of anything shaped like one."""
    mesh = jax.sharding.get_abstract_mesh()

    def part(array: Any, spec: jax.P) -> int:
        return math.prod(jax.NamedSharding(mesh, spec).shard_shape(array.shape)) * array.dtype.itemsize

    return sum(jax.tree.leaves(jax.tree.map(part, tree, partition_specs(tree))))


def _kept_activations(config: RunConfig) -> int:
    """Without remat. Autodiff itself says what it keeps, so this follows the model's code."""

    def pullback(model: Transformer, tokens: Array) -> Any:
        return jax.vjp(lambda model: model.hidden(tokens, tokens)[0], model)[1]

    def kept(rows: int) -> int:
        arrays = jax.eval_shape(pullback, model, jax.ShapeDtypeStruct((rows, config.data.seq_len), jnp.int32))
        return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))

    # Every product keeps the same arrays, and this one is the quickest to trace.
    settings = config.model.updated({"remat": False, "moe.matmul": "ragged_dot"})
    model = eqx.filter_eval_shape(Transformer.init, settings, jax.random.key(0))
    rows = config.trainer.batch_size // config.trainer.microbatches
    # A trace keeps queries, keys, values and outputs for both the CPU's attention and the others'. A program needs one.
    heads = settings.attention.num_heads + settings.attention.kv_heads
    unused = settings.num_layers * _tokens(config) * heads * (settings.head_dim + settings.value_dim) * _width(config)
    return (kept(2 * rows) - kept(rows)) // batch_shards() - unused  # the difference leaves the weights out


def _exchange_buffers(config: RunConfig, backend: MoEBackend, platform: str, width: int) -> int:
    moe, tokens, devices = config.model.moe, _tokens(config), axis_size(EXPERT)
    if not backend.expert_parallel or not config.model.moe_layers:
        return 0
    if backend is MoEBackend.RING:  # every device's tokens, and their float32 sums
        return devices * tokens * config.model.hidden_dim * (width + 4)
    sent = tokens * moe.top_k
    capacity = expert_capacity(moe.capacity_factor, devices * sent, moe.num_experts) if moe.capacity_factor else None
    received = round_rows(sent, most_rows(sent, devices, moe.num_experts // devices, capacity))
    padded = 2 * devices * min(sent, received) if platform == "cpu" else 0
    return (sent + received + padded) * config.model.hidden_dim * width


def _tokens(config: RunConfig) -> int:
    """One device's tokens in a microbatch."""
    return config.trainer.batch_size * config.data.seq_len // config.trainer.microbatches // batch_shards()


def _width(config: RunConfig) -> int:
    return jnp.dtype(config.model.dtype.value).itemsize


def _gathered(tree: Any) -> int:
    """The parameters that a device needs whole: its own experts, and all the rest."""
    return size_of(tree) - routed_size(tree) + routed_size(tree) // axis_size(EXPERT)
