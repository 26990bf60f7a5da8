"""Top-K routing. Its statistics are returned sums, so that they add up over microbatches and devices."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from zoo.config import Balancing, RouterConfig, Scoring, Selection
from zoo.mesh import per_shard
from zoo.moe.dispatch import count_assignments
from zoo.moe.mlp import init_matrix


class RouterStats(NamedTuple):
    """Sums over the tokens that are not padding. A model's have one leading axis more, over its MoE layers."""

    tokens: Int[Array, "*layers"]
    counts: Int[Array, "*layers E"]
    probabilities: Float[Array, "*layers E"]
    squared_log_normalizers: Float[Array, "*layers"]
    entropies: Float[Array, "*layers"]
    dropped: Int[Array, "*layers"]


class Routing(NamedTuple):
    """Each token's experts and weights. Padding gets the id E, which is no expert."""

    experts: Int[Array, "T K"]
    weights: Float[Array, "T K"]
    stats: RouterStats
    margins: Float[Array, "T E"] | None
    """Under quantile balancing: how far each score is above the best one that the token passed over."""


class Router(eqx.Module):
    """Scores every expert for each token, and picks the best K."""

    weight: Float[Array, "*layers H E"]
    bias: Float[Array, "*layers E"] | None
    selection_bias: Float[Array, "*layers E"]
    """Sways which experts are picked but not their weights. It gets no gradient: balancing moves it."""
    top_k: int = eqx.field(static=True)
    config: RouterConfig = eqx.field(static=True)

    @staticmethod
    def init(
        *, num_experts: int, hidden_dim: int, top_k: int, key: PRNGKeyArray, config: RouterConfig | None = None
    ) -> "Router":
        config = config or RouterConfig()
        weight = init_matrix(key, (hidden_dim, num_experts), 0.5 * hidden_dim**-0.5)
        return Router(
            weight, jnp.zeros(num_experts) if config.linear_bias else None, jnp.zeros(num_experts), top_k, config
        )

    def __call__(
        self, x: Float[ArrayLike, "T {self.weight.shape[0]}"], real: Bool[ArrayLike, " T"] | None = None
    ) -> Routing:
        """Route tokens. Where `real` is false a token is padding, and moves no statistic."""
        config, num_experts = self.config, self.weight.shape[1]
        real = jnp.ones(jnp.shape(x)[:1], bool) if real is None else jnp.asarray(real)
        # float32 throughout: bfloat16 logits tie, and ties flip experts.
        logits = jnp.dot(jnp.asarray(x, jnp.float32), self.weight.astype(jnp.float32), precision=lax.Precision.HIGHEST)
        if self.bias is not None:
            logits += self.bias.astype(jnp.float32)[None]
        logits = jnp.where(real[:, None], logits, 0)

        # In log space, so that scores which all underflow still normalise.
        log_scores = jax.nn.log_softmax(logits) if config.scoring is Scoring.SOFTMAX else jax.nn.log_sigmoid(logits)
        ranked = lax.stop_gradient(jnp.exp(log_scores) if config.selection is Selection.SCORES else logits)
        biased = self._within_best_groups(ranked + lax.stop_gradient(self.selection_bias).astype(jnp.float32)[None])
        quantile = config.balancing is Balancing.QUANTILE and self.top_k < num_experts
        best, experts = _top_k(biased, self.top_k + quantile)
        experts = experts[:, : self.top_k]

        picked = jnp.take_along_axis(log_scores, experts, axis=1, mode="promise_in_bounds")
        weights = config.scale * (jax.nn.softmax(picked) if config.renormalize else jnp.exp(picked))
        experts = jnp.where(real[:, None], experts, num_experts)
        margins = jnp.where(real[:, None], ranked - best[:, -1:], -jnp.inf) if quantile else None
        return Routing(experts, weights, self._stats(logits, log_scores, experts, real), margins)

    def _within_best_groups(self, scores: Float[Array, "T E"]) -> Float[Array, "T E"]:
        if self.config.top_groups == self.config.num_groups:
            return scores
        groups = scores.reshape(len(scores), self.config.num_groups, -1)
        _, best = _top_k(_top_k(groups, min(2, groups.shape[2]))[0].sum(2), self.config.top_groups)
        allowed = jax.nn.one_hot(best, self.config.num_groups, dtype=bool).any(1)
        # -inf, not 0: with negative biases, 0 would outrank the allowed experts.
        return jnp.where(allowed[..., None], groups, -jnp.inf).reshape(scores.shape)

    def _stats(self, logits: Array, log_scores: Array, experts: Array, real: Array) -> RouterStats:
        log_shares = log_scores if self.config.scoring is Scoring.SOFTMAX else jax.nn.log_softmax(log_scores)
        counted = real.astype(jnp.float32)
        shares = jnp.exp(log_shares) * counted[:, None]
        return RouterStats(
            tokens=real.sum(),
            counts=count_assignments(experts, logits.shape[1]),
            probabilities=shares.sum(0),
            squared_log_normalizers=(jax.nn.logsumexp(logits, axis=1) ** 2 * counted).sum(),
            entropies=lax.stop_gradient(-(shares * log_shares).sum()),
            dropped=jnp.int32(0),
        )


def _top_k(scores: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k` on each device's own tokens: the partitioner would gather them all first."""
    return per_shard(lambda part, _: tuple(lax.top_k(part, k)), scores)
