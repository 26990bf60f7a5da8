"""A dense model as an MoE that computes the same function (Komatsuzaki et al., 2022).

Each expert is a copy of the layer's MLP or, if narrower, one slice of a copy. A copy's slices start with the same
router column, so a token picks whole copies, and its weights sum to a constant.
"""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from zoo.config import ModelConfig
from zoo.errors import ZooError
from zoo.hub.names import arrays_by_path, dotted
from zoo.mesh import constrain
from zoo.model import Transformer
from zoo.model.sharding import partition_specs
from zoo.model.transformer import layer_runs
from zoo.moe import pack_experts, unpack_experts


def upcycled_config(dense: ModelConfig, chosen: Mapping[str, Any]) -> ModelConfig:
    """`dense` with experts as wide as its MLP in every layer, except as `moe.*` and `dense_layers` in `chosen` say."""
    settings = {key: value for key, value in chosen.items() if key.startswith(("moe.", "dense_layers"))}
    config = dense.updated({"dense_layers": (), "moe.expert_dim": dense.dense_dim} | settings)
    if config.moe_layers:
        _slices(dense, config)
    return config


@eqx.filter_jit
def upcycle(dense: Transformer, config: ModelConfig, key: PRNGKeyArray) -> Transformer:
    """The MoE that `config`, from `upcycled_config`, describes. `key` draws the routers and any shared expert."""
    slices, moe, runs = _slices(dense.config, config), config.moe, layer_runs(config)
    outer, inner = dict(arrays_by_path(dense)), dict(arrays_by_path(dense.runs[0]))

    def copies(matrix: Array, axis: int) -> Array:
        return jnp.stack(jnp.split(matrix, slices, axis) * (moe.num_experts // slices), axis=1)

    def convert(keys: Any, fresh: Array) -> Array:
        if not dotted(keys).startswith("runs."):
            return outer[dotted(keys)]
        run, path = runs[keys[1].idx], dotted(keys[2:])
        old = {name: array[run[0] : run[-1] + 1] for name, array in inner.items()}
        match path:
            case "mlp.experts.w_gate":
                return copies(old["mlp.gate.weight"], 2)
            case "mlp.experts.w_up":
                return copies(old["mlp.up.weight"], 2)
            case "mlp.experts.w_down":
                return copies(old["mlp.down.weight"] * (slices / moe.router.scale), 1)
            case "mlp.router.weight":
                return fresh[..., ::slices].repeat(slices, axis=-1)
            case "mlp.shared.down.weight":
                return jnp.zeros_like(fresh)
        return old.get(path, fresh)

    like = Transformer.init(config, key)
    model = pack_experts(jax.tree.map_with_path(convert, unpack_experts(like)), like)
    return constrain(model, partition_specs(model))


def _slices(dense: ModelConfig, config: ModelConfig) -> int:
    """How many experts make one copy of the MLP, if these settings can keep the dense function."""
    if dense.moe_layers or dense.dense_dim is None:
        raise ZooError("only a dense model can be upcycled, and this one has experts: fine-tune it as it is")
    moe, router = config.moe, config.moe.router
    slices, left_over = divmod(dense.dense_dim, moe.expert_dim)
    moe.require(not left_over, "expert_dim", f"to upcycle, set it to a divisor of the MLP's width ({dense.dense_dim})")
    for name in ("num_experts", "top_k"):
        remedy = f"{slices} experts make one copy of the MLP, so set it to a multiple of {slices}"
        moe.require(getattr(moe, name) % slices == 0, name, remedy)
    whole = moe.num_experts // router.num_groups % slices == 0
    router.require(whole, "num_groups", f"to upcycle, give each group a multiple of {slices} experts")
    router.require(router.renormalize, "renormalize", "upcycling needs weights of a constant sum, so turn it on")
    moe.require(moe.swiglu_limit is None, "swiglu_limit", "upcycling keeps the MLP's activation, so set it to null")
    return slices
