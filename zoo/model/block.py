"""One transformer layer."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo.config import ModelConfig
from zoo.model.attention import Attention
from zoo.model.linear import OUTPUT_SCALE, DenseMlp, Linear
from zoo.model.norm import Norm
from zoo.model.rope import Rotation
from zoo.moe import ClampedSwiglu, MoEExpertMlp, Router, Routing, swiglu
from zoo.moe.parallel import count_dropped


def init_experts(key: PRNGKeyArray, config: ModelConfig) -> MoEExpertMlp:
    moe = config.moe
    experts = MoEExpertMlp.init(
        num_experts=moe.num_experts,
        hidden_dim=config.hidden_dim,
        expert_dim=moe.expert_dim,
        key=key,
        backend=moe.backend,
        bias=moe.expert_bias,
        activation=swiglu if moe.swiglu_limit is None else ClampedSwiglu(moe.swiglu_limit),
        matmul=moe.matmul,
        capacity_factor=moe.capacity_factor,
    )
    return eqx.tree_at(lambda experts: experts.w_down, experts, OUTPUT_SCALE * experts.w_down)


class MoEMlp(eqx.Module):
    """A router, its experts, and optionally a shared expert."""

    router: Router
    experts: MoEExpertMlp
    shared: DenseMlp | None
    shared_gate: Linear | None

    @staticmethod
    def init(key: PRNGKeyArray, config: ModelConfig) -> "MoEMlp":
        moe, width, keys = config.moe, config.hidden_dim, jax.random.split(key, 4)
        return MoEMlp(
            router=Router.init(
                num_experts=moe.num_experts, hidden_dim=width, top_k=moe.top_k, key=keys[0], config=moe.router
            ),
            experts=init_experts(keys[1], config),
            shared=DenseMlp.init(keys[2], width, moe.shared_dim) if moe.shared_dim else None,
            shared_gate=Linear.init(keys[3], width, 1) if moe.shared_gate else None,
        )

    def __call__(self, x: Float[Array, "T H"], real: Bool[Array, " T"]) -> tuple[Float[Array, "T H"], Routing]:
        routing = self.router(x, real)
        y = self.experts(x, routing.experts, routing.weights)
        if self.shared is not None:
            y += self.shared(x) * (1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x)))
        if self.experts.capacity_factor is not None:
            dropped = count_dropped(routing.experts, len(routing.stats.counts), self.experts.capacity_factor)
            routing = routing._replace(stats=routing.stats._replace(dropped=dropped))
        return y, routing


class Block(eqx.Module):
    """A layer or, with a leading axis on every array, a run of like layers."""

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: MoEMlp | DenseMlp
    residual_multiplier: float = eqx.field(static=True)

    @staticmethod
    def init(key: PRNGKeyArray, config: ModelConfig, dense_dim: int | None) -> "Block":
        keys = jax.random.split(key, 4)
        mlp = (
            MoEMlp.init(keys[0], config) if dense_dim is None else DenseMlp.init(keys[0], config.hidden_dim, dense_dim)
        )
        norms = Norm.init(keys[1], config), Norm.init(keys[2], config)
        return Block(norms[0], Attention.init(keys[3], config), norms[1], mlp, config.residual_multiplier)

    def __call__(
        self,
        x: Float[Array, "B S H"],
        real: Bool[Array, "B S"],
        rotation: Rotation,
        attend: Callable[..., tuple[Array, Any]],
    ) -> tuple[Float[Array, "B S H"], Routing | None, Any]:
        """`attend(q, k, v, sinks)` returns the attended values, and a cache that is handed back as it is."""
        u = self.attention_norm(x)
        q, k, v = self.attention.project(u, rotation)
        y, cache = attend(q, k, v, self.attention.sinks)
        x += self.residual_multiplier * self.attention.output(y, u, v)

        u = self.mlp_norm(x).reshape(-1, x.shape[-1])
        y, routing = self.mlp(u, real.reshape(-1)) if isinstance(self.mlp, MoEMlp) else (self.mlp(u), None)
        return x + self.residual_multiplier * y.reshape(x.shape), routing, cache
