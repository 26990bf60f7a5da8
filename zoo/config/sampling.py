"""Settings of generation."""

from dataclasses import dataclass

from zoo.config.section import Section


@dataclass(frozen=True)
class SamplingConfig(Section):
    """How many tokens to add, and how to draw each: temperature, then top-k, then top-p."""

    max_new_tokens: int = 128
    """The most tokens to add."""
    temperature: float = 0.0
    """Divides the logits before sampling; 0 always takes the likeliest token."""
    top_k: int | None = None
    """Sample from this many of the likeliest tokens; null is all."""
    top_p: float = 1.0
    """Sample from the fewest likeliest tokens that hold this much of the probability."""
    seed: int = 0
    """The same seed gives the same sample."""

    def validate(self) -> None:
        self.require_non_negative("max_new_tokens", "temperature", "seed")
        self.require_positive("top_k")
        self.require(0 < self.top_p <= 1, "top_p", "set it above 0, and to 1 at most")
