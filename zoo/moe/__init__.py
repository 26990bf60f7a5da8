"""The expert layer and its router, as a library for any Equinox model."""

from zoo.config import Balancing, GroupedMatmul, MoEBackend, RouterConfig, Scoring
from zoo.kernels.grouped_matmul import grouped_matmul
from zoo.moe.activation import ClampedSwiglu, swiglu
from zoo.moe.backends import moe_mlp, resolve_backend
from zoo.moe.balancing import balance_loss, next_selection_bias, router_z_loss
from zoo.moe.mlp import ExpertWeights, MoEExpertMlp, pack_experts, unpack_experts
from zoo.moe.router import Router, RouterStats, Routing

__all__ = [
    "Balancing",
    "ClampedSwiglu",
    "ExpertWeights",
    "GroupedMatmul",
    "MoEBackend",
    "MoEExpertMlp",
    "Router",
    "RouterConfig",
    "RouterStats",
    "Routing",
    "Scoring",
    "balance_loss",
    "grouped_matmul",
    "moe_mlp",
    "next_selection_bias",
    "pack_experts",
    "resolve_backend",
    "router_z_loss",
    "swiglu",
    "unpack_experts",
]
