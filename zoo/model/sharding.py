"""How a model, or anything shaped like one, lies on the mesh."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from zoo.mesh import batch_axes, constrain, fsdp_spec
from zoo.moe.mlp import is_experts


def partition_specs(tree: Any) -> Any:
    """Experts say how they are split. Every other array is split over the whole mesh (FSDP)."""
    return jax.tree.map(
        lambda node: node.partition_specs() if is_experts(node) else fsdp_spec(node.shape), tree, is_leaf=is_experts
    )


def gathered(tree: Any) -> Any:
    """Whole weights on every device, just before their use. Experts gather what they need themselves."""
    return jax.tree.map(lambda node: node if is_experts(node) else constrain(node, P()), tree, is_leaf=is_experts)


def per_matrix(function: Callable[[Array], Array], tree: Any) -> Any:
    """`function` on every stack of matrices in `tree`, for work that needs each matrix whole.

    The devices that split the matrices trade their parts for whole ones, so that none holds or works on all of them.
    """

    def apply(stack: Array, spec: P) -> Array:
        def on_device(parts: Array) -> Array:
            dim = next((dim for dim in (1, 2) if spec[dim - 3] is not None), None)
            if dim is None:
                return function(parts)
            axes, count = spec[dim - 3], math.prod(parts.shape[:-2])
            flat = jnp.pad(parts.reshape(count, *parts.shape[-2:]), [(0, -count % lax.axis_size(axes)), (0, 0), (0, 0)])
            whole = function(lax.all_to_all(flat, axes, 0, dim, tiled=True))
            return lax.all_to_all(whole, axes, dim, 0, tiled=True)[:count].reshape(parts.shape)

        return jax.shard_map(on_device, in_specs=spec, out_specs=spec, check_vma=False)(stack)

    return jax.tree.map(apply, tree, partition_specs(tree)) if batch_axes() else jax.tree.map(function, tree)
