"""One optimizer step."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from zoo.config import Balancing, RunConfig
from zoo.data.batch import Batch
from zoo.kernels.options import cpu_options
from zoo.mesh import constrain
from zoo.model import Transformer
from zoo.model.block import MoEMlp
from zoo.model.loss import cross_entropy
from zoo.model.sharding import partition_specs
from zoo.moe import RouterStats, balance_loss, next_selection_bias, router_z_loss
from zoo.training.optimizer import OptimizerState, apply_gradients, init_optimizer


class TrainState(NamedTuple):
    """All that a step changes. The data's position and order follow from the step number and the seed."""

    model: Transformer
    optimizer: OptimizerState


class StepMetrics(NamedTuple):
    loss: Any
    grad_norm: Any
    stop: Any
    """Whether any process asked to stop. It travels with the step, so that all of them stop at the same one."""
    router: dict[str, Any]


def init_state(config: RunConfig, model: Transformer) -> TrainState:
    state = TrainState(model, init_optimizer(config.optimizer, model))
    return constrain(state, partition_specs(state))


def abstract_state(config: RunConfig) -> TrainState:
    """The shapes of the weights and the optimizer state."""
    return eqx.filter_eval_shape(lambda: init_state(config, Transformer.init(config.model, jax.random.key(0))))


def compile_step(config: RunConfig, state: TrainState, *inputs: Any) -> Any:
    """`train_step` for these shapes. It takes over the state's memory."""
    # XLA's default order runs independent operations side by side. This one uses each array while it is still in cache.
    options = cpu_options(
        xla_cpu_scheduler_type="CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED", xla_cpu_copy_insertion_use_region_analysis=True
    )
    return jax.jit(partial(train_step, config), donate_argnums=0).lower(state, *inputs).compile(options)


def train_step(
    config: RunConfig, state: TrainState, batch: Batch, rate: Float[Array, ""], stop: Bool[Array, " B"]
) -> tuple[TrainState, StepMetrics]:
    grads, nats, stats, margins = _accumulate(config, state.model, batch)
    model, optimizer, grad_norm = apply_gradients(config.optimizer, state.model, state.optimizer, grads, rate)
    router = {}
    if stats is not None:
        model = _rebalance(model, stats, margins)
        router = {
            "balance_loss": balance_loss(stats).mean(),
            "router_z_loss": router_z_loss(stats).mean(),
            "router_entropy": stats.entropies / jnp.maximum(stats.tokens, 1),
            "dropped": stats.dropped.sum(),
            "expert_load": stats.counts,
        }
    state = TrainState(model, optimizer)
    metrics = StepMetrics(nats / jnp.maximum(batch.counted.sum(), 1), grad_norm, stop.any(), router)
    return constrain(state, partition_specs(state)), constrain(metrics, jax.P())


def _accumulate(config: RunConfig, model: Transformer, batch: Batch) -> tuple[Transformer, Array, Any, Array | None]:
    """The whole batch's gradient, summed cross-entropy, router statistics and margins, a microbatch at a time."""
    router, count = config.model.moe.router, config.trainer.microbatches
    balances = router.balancing is Balancing.AUX_LOSS and router.balance_weight > 0 and bool(config.model.moe_layers)
    # Every part is normalised by the whole batch's counts, so that the parts simply add up.
    targets, tokens = jnp.maximum(batch.counted.sum(), 1), (batch.segments > 0).sum()

    @eqx.filter_grad(has_aux=True)
    def gradient(model: Transformer, part: Batch, whole: RouterStats | None) -> tuple[Array, Any]:
        hidden, routing = model.hidden(part.tokens, part.segments)
        objective, nats = cross_entropy(model, hidden, part.targets, part.counted)
        objective /= targets
        if routing is None:
            return objective, (nats, None, None)
        if balances:
            objective += router.balance_weight * balance_loss(routing.stats, whole).mean()
        if router.z_loss_weight:
            objective += router.z_loss_weight * routing.stats.squared_log_normalizers.mean() / jnp.maximum(tokens, 1)
        return objective, (nats, routing.stats, routing.margins)

    specs = partition_specs(model)
    if count == 1:
        grads, (nats, stats, margins) = gradient(model, batch, None)
        return constrain(grads, specs), nats, stats, None if margins is None else margins[None]

    def total(stacked: Any) -> Any:
        return jax.tree.map(lambda array: array.sum(0), stacked)

    def add_part(grads: Transformer, part: Batch) -> tuple[Transformer, Any]:
        more, results = gradient(model, part, whole)
        return constrain(jax.tree.map(jnp.add, grads, more), specs), results

    # Strided, so that every device keeps its own rows.
    parts = jax.tree.map(lambda array: array.reshape(-1, count, array.shape[1]).swapaxes(0, 1), batch)
    # The balance loss weighs each part by the whole batch's load, which takes a forward pass to learn.
    whole = total(lax.map(lambda part: _stats(model, part), parts)) if balances else None
    grads, (nats, stats, margins) = lax.scan(add_part, jax.tree.map(jnp.zeros_like, model), parts)
    return grads, nats.sum(), total(stats), margins


def _stats(model: Transformer, part: Batch) -> RouterStats | None:
    routing = model.hidden(part.tokens, part.segments)[1]
    return routing and routing.stats


def _rebalance(model: Transformer, stats: RouterStats, margins: Array | None) -> Transformer:
    def biases(model: Transformer) -> list[Any]:
        return [run.mlp.router.selection_bias for run in model.runs if isinstance(run.mlp, MoEMlp)]

    old = biases(model)
    new = next_selection_bias(jnp.concatenate(old), stats.counts, margins, model.config.moe.router)
    return eqx.tree_at(biases, model, list(lax.split(new, [len(bias) for bias in old])))
