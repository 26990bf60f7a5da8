"""From logits to the next token. It runs on the host, so no setting of it is ever compiled."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from zoo.config.section import Section
from zoo.errors import ZooError


@dataclass(frozen=True)
class Sampler(Section):
    """Temperature, then top-k, then top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0

    def validate(self) -> None:
        self.require_non_negative("temperature")
        self.require_positive("top_k")
        self.require(0 < self.top_p <= 1, "top_p", "set it above 0, and to 1 at most")

    def __call__(self, logits: Float[np.ndarray, " V"], random: np.random.Generator) -> int:
        if not np.isfinite(logits.max()):
            raise ZooError("the model's logits are not finite: use weights from before it diverged, or float32")
        if self.temperature == 0:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, rightly
            shares = np.exp((logits.astype(np.float64) - logits.max()) / self.temperature)
        if self.top_k is not None or self.top_p < 1:
            best = np.sort(shares)[::-1][: self.top_k]
            total = best.cumsum()
            # Tokens that tie with the last one kept are kept too, so the order of the vocabulary never matters.
            shares[shares < best[np.searchsorted(total, self.top_p * total[-1])]] = 0
        return int(random.choice(len(shares), p=shares / shares.sum()))
