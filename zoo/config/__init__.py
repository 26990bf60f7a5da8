"""The frozen dataclasses and enums that declare a run. They import only the standard library."""

from zoo.config.attention import AttentionConfig, QKNorm, RopeConfig
from zoo.config.data import DataConfig
from zoo.config.mesh import DistributedConfig, MeshConfig
from zoo.config.model import DType, ModelConfig
from zoo.config.moe import Balancing, GroupedMatmul, MoEBackend, MoEConfig, RouterConfig, Scoring, Selection
from zoo.config.optimizer import Optimizer, OptimizerConfig
from zoo.config.run import RunConfig
from zoo.config.trainer import TrainerConfig

__all__ = [
    "AttentionConfig",
    "Balancing",
    "DType",
    "DataConfig",
    "DistributedConfig",
    "GroupedMatmul",
    "MeshConfig",
    "MoEBackend",
    "MoEConfig",
    "ModelConfig",
    "Optimizer",
    "OptimizerConfig",
    "QKNorm",
    "RopeConfig",
    "RouterConfig",
    "RunConfig",
    "Scoring",
    "Selection",
    "TrainerConfig",
]
