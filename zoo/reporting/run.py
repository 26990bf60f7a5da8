"""What the report knows about one run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zoo.config import RunConfig
from zoo.config_file import load_config
from zoo.errors import ZooError
from zoo.reporting.history import History, read_history

DEAD_SHARE = 0.01


@dataclass(frozen=True)
class Load:
    """Assignments to each expert over a window of steps. `counts` has a row for each of `layers`."""

    first_step: int
    last_step: int
    counts: np.ndarray
    layers: tuple[int, ...]

    @property
    def shares(self) -> np.ndarray:
        """Each count over its layer's mean: 1 is an even share."""
        mean = self.counts.mean(axis=1, keepdims=True)
        return np.divide(self.counts, mean, out=np.ones_like(self.counts), where=mean > 0)

    @property
    def dead(self) -> dict[int, list[int]]:
        """The dead experts of each layer that has any."""
        rows = zip(self.layers, self.shares < DEAD_SHARE, strict=True)
        return {layer: np.flatnonzero(row).tolist() for layer, row in rows if row.any()}


@dataclass(frozen=True)
class Run:
    name: str
    colour: str
    config: RunConfig
    history: History
    load: Load | None

    def last(self, key: str) -> float | None:
        return self.history.curves[key].last if key in self.history.curves else None

    def median(self, key: str) -> float | None:
        return float(np.median(self.history.curves[key].points()[1])) if key in self.history.curves else None


def read_run(folder: Path, name: str, colour: str) -> Run:
    if not (folder / "config.yaml").is_file():
        raise ZooError(f"{folder} is not a run folder, as it has no config.yaml: give the run_dir of a training run")
    config = load_config(RunConfig, folder / "config.yaml")
    layers, num_experts = config.model.moe_layers, config.model.moe.num_experts
    history = read_history(folder / "metrics.jsonl", len(layers), num_experts)
    try:
        recent = history.recent_load()
    except (ValueError, TypeError):
        raise ZooError(
            f"expert_load in {folder / 'metrics.jsonl'} is not the {len(layers)} layers of {num_experts} counts "
            "that config.yaml describes: restore the run's own files"
        ) from None
    return Run(name, colour, config, history, Load(*recent, layers) if recent else None)
