"""Settings of the optimizer and its schedule."""

from dataclasses import dataclass
from enum import StrEnum

from zoo.config.section import Section


class Optimizer(StrEnum):
    """The update rule."""

    ADAMW = "adamw"
    MUON = "muon"


@dataclass(frozen=True)
class OptimizerConfig(Section):
    """The update rule, and a rate that warms up, holds, then decays linearly."""

    prefix = "optimizer."

    name: Optimizer = Optimizer.MUON
    """muon updates the layers' matrices with Muon and the rest with AdamW; adamw uses AdamW throughout."""
    learning_rate: float | None = None
    """The peak rate; null picks one from the model's width, and a small one when starting from init."""
    weight_decay: float = 0.1
    """Decoupled weight decay of matrices, per unit of learning rate."""
    beta1: float = 0.9
    """Decay of the gradient's running mean, for both rules."""
    beta2: float = 0.95
    """Decay of AdamW's running mean square."""
    clip_norm: float | None = 1.0
    """Clip the gradient to this global norm; null is off."""
    warmup: float = 0.02
    """Share of the steps over which the rate rises from zero."""
    decay: float = 0.8
    """Share of the steps, at the end, over which the rate falls to zero."""

    def validate(self) -> None:
        self.require_positive("clip_norm")
        self.require_non_negative("learning_rate", "weight_decay")
        for name in ("beta1", "beta2"):
            self.require(0 <= getattr(self, name) < 1, name, "set it to 0 or more, and below 1")
        for name in ("warmup", "decay"):
            self.require(0 <= getattr(self, name) <= 1, name, "it is a share of the steps, so set it between 0 and 1")
