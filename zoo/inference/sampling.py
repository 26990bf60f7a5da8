"""From logits to the next token. It runs on the host, so no setting of it is ever compiled."""

import numpy as np
from jaxtyping import Float

from zoo.config.sampling import SamplingConfig
from zoo.errors import ZooError


def sample(logits: Float[np.ndarray, " V"], config: SamplingConfig, random: np.random.Generator) -> int:
    if not np.isfinite(logits.max()):
        raise ZooError("the model's logits are not finite: use weights from before it diverged, or float32")
    if config.temperature == 0:
        return int(logits.argmax())
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf, rightly
        shares = np.exp((logits.astype(np.float64) - logits.max()) / config.temperature)
    if config.top_k is not None or config.top_p < 1:
        best = np.sort(shares)[::-1][: config.top_k]
        total = best.cumsum()
        # Tokens that tie with the last one kept are kept too, so the order of the vocabulary never matters.
        shares[shares < best[np.searchsorted(total, config.top_p * total[-1])]] = 0
    return int(random.choice(len(shares), p=shares / shares.sum()))
