"""How well a model predicts a text, and which experts it uses on it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int

from zoo.data.batch import Batch
from zoo.mesh import constrain
from zoo.model import Transformer
from zoo.model.loss import cross_entropy


class Score(NamedTuple):
    """Sums over a text."""

    nats: float
    """Cross-entropy, summed over the counted tokens."""
    tokens: int
    counts: Int[np.ndarray, "moe_layers E"]
    """The assignments that each expert of each MoE layer received."""

    @property
    def loss(self) -> float:
        """Nats per counted token; NaN if there are none."""
        return self.nats / self.tokens if self.tokens else float("nan")


# Given `Iterable[Batch]`, the type checker would take the first batch out of a progress bar to look at it.
def score(model: Transformer, batches: Iterable[Any]) -> Score:
    """Score each `Batch`, of NumPy arrays or of JAX arrays that already lie on the current mesh."""
    nats, tokens = 0.0, 0
    counts = np.zeros((len(model.config.moe_layers), model.config.moe.num_experts), np.int64)
    model = model.with_bits()
    for batch in batches:
        # Summed on the host, in 64 bits: a long text outgrows float32 and int32.
        sums = jax.device_get(_sums(model, batch))
        nats, tokens, counts = nats + float(sums[0]), tokens + int(sums[1]), counts + sums[2]
    return Score(nats, tokens, counts)


@eqx.filter_jit
def _sums(model: Transformer, batch: Batch) -> tuple[Array, Array, Array]:
    hidden, routing = model.hidden(batch.tokens, batch.segments)
    _, nats = cross_entropy(model, hidden, batch.targets, batch.counted)
    counts = jnp.int32(0) if routing is None else routing.stats.counts
    return constrain((nats, batch.counted.sum(), counts), P())
