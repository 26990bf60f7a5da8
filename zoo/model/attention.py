"""The attention sublayer, on either side of the attention itself, which training and decoding each do their way."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo.config import ModelConfig, QKNorm
from zoo.model.linear import OUTPUT_SCALE, Linear
from zoo.model.norm import rms_norm
from zoo.model.rope import Rotation

QKV = tuple[Float[Array, "B S heads D"], Float[Array, "B S kv_heads D"], Float[Array, "B S kv_heads Dv"]]


class GroupedQuery(eqx.Module):
    """Queries, keys and values, each by one projection."""

    q: Linear
    k: Linear
    v: Linear
    q_gain: Float[Array, "*layers q_width"] | None
    k_gain: Float[Array, "*layers k_width"] | None

    @staticmethod
    def init(key: PRNGKeyArray, config: ModelConfig) -> "GroupedQuery":
        attention = config.attention
        widths = [heads * config.head_dim for heads in (attention.num_heads, attention.kv_heads, attention.kv_heads)]
        q, k, v = (
            Linear.init(key, config.hidden_dim, width, bias=attention.qkv_bias)
            for key, width in zip(jax.random.split(key, 3), widths, strict=True)
        )
        match attention.qk_norm:
            case QKNorm.HEAD:
                return GroupedQuery(q, k, v, jnp.ones(config.head_dim), jnp.ones(config.head_dim))
            case QKNorm.WHOLE:
                return GroupedQuery(q, k, v, jnp.ones(widths[0]), jnp.ones(widths[1]))
            case QKNorm.NONE | QKNorm.GAINLESS:
                return GroupedQuery(q, k, v, None, None)

    def __call__(self, x: Float[Array, "B S H"], rotation: Rotation, config: ModelConfig) -> QKV:
        attention = config.attention

        def heads(y: Array, gain: Array | None, norm: QKNorm) -> Array:
            if norm is QKNorm.WHOLE:
                y = rms_norm(y, gain, config.norm_eps)
            y = y.reshape(*x.shape[:2], -1, config.head_dim)
            if norm in (QKNorm.HEAD, QKNorm.GAINLESS):
                y = rms_norm(y, gain, config.norm_eps) if norm is QKNorm.HEAD else rms_norm(y)
            return y if attention.clip_qkv is None else jnp.clip(y, -attention.clip_qkv, attention.clip_qkv)

        q = rotation(heads(self.q(x), self.q_gain, attention.qk_norm), attention.rope.interleaved)
        k = rotation(heads(self.k(x), self.k_gain, attention.qk_norm), attention.rope.interleaved)
        return q, k, heads(self.v(x), None, QKNorm.NONE)


class Latent(eqx.Module):
    """DeepSeek's latent attention: keys and values expand from one narrow vector, and all heads share a rotary key."""

    q_down: Linear | None
    q_gain: Float[Array, "*layers q_rank"] | None
    q: Linear
    kv_down: Linear
    kv_gain: Float[Array, "*layers kv_rank"]
    kv_up: Linear

    @staticmethod
    def init(key: PRNGKeyArray, config: ModelConfig, kv_rank: int) -> "Latent":
        keys = jax.random.split(key, 4)
        heads, q_rank, bias = config.attention.num_heads, config.attention.q_rank, config.attention.qkv_bias
        return Latent(
            q_down=Linear.init(keys[0], config.hidden_dim, q_rank, bias=bias) if q_rank else None,
            q_gain=jnp.ones(q_rank) if q_rank else None,
            q=Linear.init(keys[1], q_rank or config.hidden_dim, heads * config.head_dim),
            kv_down=Linear.init(keys[2], config.hidden_dim, kv_rank + config.rope_dim, bias=bias),
            kv_gain=jnp.ones(kv_rank),
            kv_up=Linear.init(keys[3], kv_rank, heads * (config.head_dim - config.rope_dim + config.value_dim)),
        )

    def __call__(self, x: Float[Array, "B S H"], rotation: Rotation, config: ModelConfig) -> QKV:
        shape, still = (*x.shape[:2], config.attention.num_heads, -1), config.head_dim - config.rope_dim
        q = self.q(x if self.q_down is None else rms_norm(self.q_down(x), self.q_gain)).reshape(shape)
        q_still, q_turning = jnp.split(q, [still], axis=-1)
        latent, k_turning = jnp.split(self.kv_down(x), [len(self.kv_gain)], axis=-1)
        k_still, v = jnp.split(self.kv_up(rms_norm(latent, self.kv_gain)).reshape(shape), [still], axis=-1)
        interleaved = config.attention.rope.interleaved
        k_turning = jnp.broadcast_to(rotation(k_turning[:, :, None], interleaved), q_turning.shape)
        return (
            jnp.concatenate([q_still, rotation(q_turning, interleaved)], -1),
            jnp.concatenate([k_still, k_turning], -1),
            v,
        )


class Attention(eqx.Module):
    qkv: GroupedQuery | Latent
    out: Linear
    sinks: Float[Array, "*layers heads"] | None
    head_gate: Linear | None
    config: ModelConfig = eqx.field(static=True)

    @staticmethod
    def init(key: PRNGKeyArray, config: ModelConfig) -> "Attention":
        attention, heads = config.attention, config.attention.num_heads
        qkv, out = jax.random.split(key)
        return Attention(
            qkv=Latent.init(qkv, config, attention.kv_rank) if attention.kv_rank else GroupedQuery.init(qkv, config),
            out=Linear.init(
                out, heads * config.value_dim, config.hidden_dim, bias=attention.out_bias, scale=OUTPUT_SCALE
            ),
            sinks=jnp.zeros(heads) if attention.sinks else None,
            head_gate=Linear(jnp.zeros((config.hidden_dim, heads)), None) if attention.head_gate else None,
            config=config,
        )

    def project(self, x: Float[Array, "B S H"], rotation: Rotation) -> QKV:
        """Scaled queries, keys and values."""
        q, k, v = self.qkv(x, rotation, self.config)
        scale = (self.config.attention.scale or self.config.head_dim**-0.5) * self.config.attention.query_multiplier
        return (q.astype(jnp.float32) * scale).astype(q.dtype), k, v

    def output(
        self, y: Float[Array, "B S heads Dv"], x: Float[Array, "B S H"], v: Float[Array, "B S kv_heads Dv"]
    ) -> Float[Array, "B S H"]:
        """From the attended values `y` back to the residual stream."""
        if self.config.attention.exclusive:
            own = jnp.repeat(v, y.shape[2] // v.shape[2], axis=2).astype(jnp.float32)
            overlap = (y.astype(jnp.float32) * own).sum(-1, keepdims=True) / ((own * own).sum(-1, keepdims=True) + 1e-6)
            y -= (own * overlap).astype(y.dtype)
        if self.head_gate is not None:
            y *= 2 * jax.nn.sigmoid(self.head_gate(x))[..., None]
        return self.out(y.reshape(*x.shape[:2], -1))
