"""A whole training run."""

from dataclasses import dataclass

from zoo.config.data import DataConfig
from zoo.config.mesh import DistributedConfig, MeshConfig
from zoo.config.model import ModelConfig
from zoo.config.optimizer import OptimizerConfig
from zoo.config.section import Section
from zoo.config.trainer import TrainerConfig


@dataclass(frozen=True)
class RunConfig(Section):
    """Train an MoE transformer. The same command again resumes the run."""

    run_dir: str = "runs/moe"
    """The folder for the config, metrics, checkpoints and report."""
    init: str | None = None
    """A run folder, Hugging Face folder or hub id, whose architecture, weights and tokenizer the run starts from."""
    init_revision: str | None = None
    """The checkpoint's step, or the hub's branch, tag or commit. null takes the newest, and the run records which."""
    dry_run: bool = False
    """Print parameters, FLOPs, memory and traffic for the mesh, and train nothing."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    mesh: MeshConfig = MeshConfig()
    distributed: DistributedConfig = DistributedConfig()

    def validate(self) -> None:
        self.require(self.run_dir != "", "run_dir", "name a folder")
        self.require("://" not in self.run_dir, "run_dir", "name a folder on a file system, such as a mounted bucket")
        self.require(self.init_revision is None or self.init is not None, "init_revision", "set init too")
