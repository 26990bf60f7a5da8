"""Settings of the training loop."""

from dataclasses import dataclass
from itertools import pairwise

from zoo.config.section import Section


@dataclass(frozen=True)
class TrainerConfig(Section):
    """How long to train, and how often to log, evaluate and save."""

    prefix = "trainer."

    steps: int = 1000
    """Optimizer steps."""
    batch_size: int = 16
    """Sequences per optimizer step, over all devices and microbatches."""
    microbatches: int = 1
    """Pieces that a batch is split into, to save memory. The result is the same."""
    seed: int = 0
    """Seeds the weights and the order of the data."""
    log_every: int = 10
    """Steps between lines of metrics.jsonl."""
    eval_every: int = 250
    """Steps between evaluations on held-out text."""
    eval_batches: int = 32
    """The most batches that one evaluation reads."""
    checkpoint_every: int = 500
    """Steps between checkpoints."""
    keep_checkpoints: int = 2
    """Newest checkpoints to keep. With two, a damaged one can fall back on the other."""
    extended_at: tuple[int, ...] = ()
    """Written by the run: the steps after which it was given more steps."""
    extended_from: tuple[int, ...] = ()
    """Written by the run: what steps was until each extension. With these, config.yaml repeats its learning rates."""

    def validate(self) -> None:
        self.require_positive("steps", "batch_size", "microbatches", "log_every", "eval_every", "eval_batches")
        self.require_positive("checkpoint_every", "keep_checkpoints")
        self.require(len(self.extended_at) == len(self.extended_from), "extended_from", "give one for each extended_at")
        self.require(
            all(before < after for before, after in pairwise((0, *self.extended_at, self.steps))),
            "extended_at",
            f"give rising steps below {self.steps}, or for a new schedule set it and extended_from to []",
        )
        self.require(0 <= self.seed < 2**31, "seed", f"set it between 0 and {2**31 - 1}")
        self.require(
            self.batch_size % self.microbatches == 0,
            "microbatches",
            f"set it to a divisor of batch_size ({self.batch_size})",
        )
