"""A model's parameters and FLOPs, and what the hardware could do."""

from typing import Any

import jax

from zoo.config import DType
from zoo.model import Transformer
from zoo.moe.mlp import is_experts

# Dense bfloat16 TFLOP/s per JAX device, from the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
}


def size_of(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def routed_size(tree: Any) -> int:
    """The parameters of the routed experts."""
    return size_of([node for node in jax.tree.leaves(tree, is_leaf=is_experts) if is_experts(node)])


def count_parameters(model: Transformer) -> tuple[int, int]:
    """All parameters, and those that one token uses."""
    moe, routed = model.config.moe, routed_size(model)
    return size_of(model), size_of(model) - routed + routed * moe.top_k // moe.num_experts


def flops_per_token(model: Transformer, seq_len: int) -> float:
    """The useful FLOPs of the forward and backward passes: no padding, masked attention or rematerialisation."""
    config = model.config
    multiplied = count_parameters(model)[1] - (0 if config.tie_embeddings else model.embedding.size)
    windows = [min(config.window(layer) or seq_len, seq_len) for layer in range(config.num_layers)]
    keys_seen = sum(window - window * (window - 1) / (2 * seq_len) for window in windows)
    return 6 * (multiplied + keys_seen * config.attention.num_heads * (config.head_dim + config.value_dim))


def peak_flops(dtype: DType) -> float | None:
    """The peak FLOP/s of all devices together, where it is known."""
    kind = jax.devices()[0].device_kind
    tflops = next((tflops for name, tflops in _PEAK_TFLOPS.items() if name in kind), None)
    return None if tflops is None or dtype is not DType.BFLOAT16 else tflops * 1e12 * jax.device_count()
