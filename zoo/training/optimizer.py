"""AdamW and Muon. They see each expert's gate, up and down as separate matrices, so no W13 layout reaches them."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from zoo.config import Optimizer, OptimizerConfig
from zoo.model import Transformer
from zoo.model.sharding import per_matrix
from zoo.moe import pack_experts, unpack_experts


class OptimizerState(NamedTuple):
    adam: Any
    muon: Any


def init_optimizer(config: OptimizerConfig, model: Transformer) -> OptimizerState:
    adam, momentum = _transforms(config)
    matrices, rest = _split(config, unpack_experts(model))
    return OptimizerState(adam.init(rest), momentum.init(matrices))


def apply_gradients(
    config: OptimizerConfig, model: Transformer, state: OptimizerState, grads: Transformer, rate: Float[Array, ""]
) -> tuple[Transformer, OptimizerState, Float[Array, ""]]:
    """One update, and the gradient's norm before clipping."""
    adam, momentum = _transforms(config)
    norm = jnp.asarray(optax.tree.norm(grads))
    if config.clip_norm is not None:
        grads = optax.tree.scale(config.clip_norm / jnp.maximum(norm, config.clip_norm), grads)
    matrices, rest = _split(config, unpack_experts(grads))
    rest, adam_state = adam.update(rest, state.adam)
    matrices, muon_state = momentum.update(matrices, state.muon)
    updates = pack_experts(eqx.combine(per_matrix(_orthogonalize, matrices), rest), model)

    def step(path: tuple[Any, ...], weight: Array, update: Array) -> Array:
        # The selection bias has no gradient and is no matrix, so nothing here moves it.
        return weight - rate * (update + config.weight_decay * weight if _is_matrix(path) else update)

    return jax.tree.map_with_path(step, model, updates), OptimizerState(adam_state, muon_state), norm


def _transforms(config: OptimizerConfig) -> tuple[optax.GradientTransformation, optax.GradientTransformation]:
    return optax.scale_by_adam(config.beta1, config.beta2), optax.trace(config.beta1, nesterov=True)


def _is_matrix(path: tuple[Any, ...]) -> bool:
    return path[-1].name.startswith("w") or path[-1].name.endswith("embedding")


def _split(config: OptimizerConfig, tree: Any) -> tuple[Any, Any]:
    """Muon's arrays, and AdamW's. Muon takes the maps between hidden features: not embeddings, routers or gates."""

    def uses_muon(path: tuple[Any, ...], _: Any) -> bool:
        hidden = path[0].name == "runs" and path[-2].name not in ("router", "head_gate", "shared_gate")
        return config.name is Optimizer.MUON and hidden and _is_matrix(path)

    return eqx.partition(tree, jax.tree.map_with_path(uses_muon, tree))


def _orthogonalize(matrices: Float[Array, "*stack rows columns"]) -> Float[Array, "*stack rows columns"]:
    """Muon's step for each matrix, at the size of an AdamW step (Liu et al., 2025), so that one rate serves both."""
    if matrices.ndim > 2:
        return jax.vmap(_orthogonalize)(matrices)
    # optax's AOL preconditioning saves iterations, which on a small batch cost as much as the model's own products.
    steps = 3 if min(matrices.shape) <= 128 else 4
    muon = optax.contrib.scale_by_muon(beta=0.0, nesterov=False, ns_steps=steps, preconditioning="aol")
    unit = matrices / (jnp.linalg.norm(matrices) + 1e-20)  # it has a fixed epsilon, which small gradients would meet
    with jax.disable_jit():  # unrolls its loop, whose branch on the first iteration would make a GPU wait for the host
        direction = muon.update(unit, muon.init(unit))[0]
    return 0.2 * max(matrices.shape) ** 0.5 * jnp.asarray(direction)
