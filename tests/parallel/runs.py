"""A tiny run that sets all it relies on, taken a step at a time on the current mesh."""

import functools
import textwrap

import jax
import jax.numpy as jnp
import numpy as np

from tests.parallel.meshes import on_mesh
from zoo.config import RunConfig
from zoo.data.batch import Batch
from zoo.data.corpus import open_corpus
from zoo.data.tokenizer import load_tokenizer
from zoo.mesh import batch_axes
from zoo.model import Transformer
from zoo.model.sharding import partition_specs
from zoo.training.processes import place
from zoo.training.schedule import learning_rate
from zoo.training.step import abstract_state, init_state, train_step

TINY = {
    "model.vocab_size": 257,
    "model.hidden_dim": 24,
    "model.num_layers": 2,
    "model.attention.num_heads": 2,
    "model.moe.num_experts": 12,
    "model.moe.top_k": 2,
    "model.moe.expert_dim": 10,
    "model.moe.matmul": "ragged_dot",  # the quickest to compile
    "model.moe.router.balancing": "aux_loss",
    "model.moe.router.balance_weight": 0.1,
    "data.train": textwrap.__file__,
    "data.seq_len": 16,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 0.003,
    "trainer.steps": 20,
    "trainer.batch_size": 12,
    "trainer.log_every": 1,
    "trainer.eval_batches": 1,
    "trainer.checkpoint_every": 10,
}
_step = jax.jit(train_step, static_argnums=0, donate_argnums=1)


def tiny(settings=()):
    return RunConfig().updated(TINY | dict(settings))


def first_state(config):
    model = Transformer.init(config.model, jax.random.key(config.trainer.seed))
    return jax.jit(init_state, static_argnums=0)(config, model)


def take_steps(config, state, start, stop):
    """The state after step `stop`, and each step's metrics."""
    size, history = config.trainer.batch_size, []
    corpus = open_corpus(config.data, load_tokenizer("bytes"), 257, size)
    batches = corpus.train_batches(config.trainer.seed, start, slice(None))
    for step in range(start + 1, stop + 1):
        batch, flags = place((next(batches), np.zeros(size, bool)), size)
        state, metrics = _step(config, state, batch, np.float32(learning_rate(config, step)), flags)
        history.append(jax.device_get(metrics))
    return state, history


def curve(history):
    return np.array([(metrics.loss, metrics.grad_norm) for metrics in history])


def on_one_device(config):
    """`config` for one device, in the other W13 layout."""
    return config.updated({"model.moe.backend": "sonic_xla_interleaved_w13", "trainer.microbatches": 1})


@functools.cache
def whole_run(config, data, expert):
    with on_mesh(data, expert):
        return take_steps(config, first_state(config), 0, config.trainer.steps)


def traced_step(config, mesh):
    """The step on `mesh`, which must be the current one, without allocating its arguments."""

    def like(shape, dtype, spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    state, rows, shape = abstract_state(config), jax.P(batch_axes()), (config.trainer.batch_size, config.data.seq_len)
    state = jax.tree.map(lambda array, spec: like(array.shape, array.dtype, spec), state, partition_specs(state))
    batch = Batch(*(like(shape, dtype, rows) for dtype in (jnp.int32, jnp.int32, bool, jnp.int32)))
    return _step.trace(config, state, batch, like((), jnp.float32, jax.P()), like(shape[:1], bool, rows))
