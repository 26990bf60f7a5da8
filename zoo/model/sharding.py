"""How a model, or anything shaped like one, lies on the mesh."""

from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from zoo.mesh import constrain, fsdp_spec
from zoo.moe.mlp import is_experts


def partition_specs(tree: Any) -> Any:
    """Experts say how they are split. Every other array is split over the whole mesh (FSDP)."""
    return jax.tree.map(
        lambda node: node.partition_specs() if is_experts(node) else fsdp_spec(node.shape), tree, is_leaf=is_experts
    )


def gathered(tree: Any) -> Any:
    """Whole weights on every device, just before their use. Experts gather what they need themselves."""
    return jax.tree.map(lambda node: node if is_experts(node) else constrain(node, P()), tree, is_leaf=is_experts)
