"""Settings of attention and its rotary position embedding."""

from dataclasses import dataclass
from enum import StrEnum

from zoo.config.section import Section


class QKNorm(StrEnum):
    """RMS normalisation of queries and keys."""

    NONE = "none"
    HEAD = "head"
    WHOLE = "whole"
    GAINLESS = "gainless"


@dataclass(frozen=True)
class RopeConfig(Section):
    """Rotary position embedding, with optional YaRN or Llama 3 scaling."""

    prefix = "model.attention.rope."

    base: float = 10000.0
    """Base of the rotation frequencies (theta)."""
    fraction: float = 1.0
    """Share of each head that rotates, from its start. Under latent attention, from its end."""
    interleaved: bool = False
    """Rotate neighbouring pairs, rather than the two halves."""
    global_layers: bool = True
    """Also rotate in layers that attend globally. Grug does not."""
    yarn_factor: float | None = None
    """Stretch the context this many times with YaRN; null is off."""
    yarn_original_len: int = 4096
    """Context length before the stretch."""
    yarn_beta_fast: float = 32.0
    """Frequencies that turn more often than this in the original context are kept."""
    yarn_beta_slow: float = 1.0
    """Frequencies that turn less often than this are fully stretched."""
    yarn_truncate: bool = True
    """Round the ends of the ramp between the two to whole dimensions."""
    amplitude: float = 1.0
    """Multiplies the cosines and sines (YaRN's attention factor)."""
    llama3_factor: float | None = None
    """Stretch the context this many times by Llama 3's rule; null is off."""
    llama3_original_len: int = 8192
    """Context length before that stretch."""
    llama3_fast: float = 4.0
    """Llama 3 keeps the frequencies that turn more often than this in the original context."""
    llama3_slow: float = 1.0
    """It fully stretches those that turn less often than this."""

    def validate(self) -> None:
        self.require_positive("yarn_factor", "yarn_original_len", "yarn_beta_fast", "yarn_beta_slow", "amplitude")
        self.require_positive("llama3_factor", "llama3_original_len", "llama3_slow")
        self.require(self.llama3_fast > self.llama3_slow, "llama3_fast", "set it above llama3_slow")
        self.require(None in (self.yarn_factor, self.llama3_factor), "llama3_factor", "set it or yarn_factor to null")
        self.require(self.base > 1, "base", "set it above 1")
        self.require(0 <= self.fraction <= 1, "fraction", "set it between 0 and 1")


@dataclass(frozen=True)
class AttentionConfig(Section):
    """Causal self-attention."""

    prefix = "model.attention."

    num_heads: int = 4
    """Query heads."""
    num_kv_heads: int | None = None
    """Key and value heads; null is num_heads."""
    head_dim: int | None = None
    """Width of a query or key head; null is hidden_dim / num_heads."""
    qk_norm: QKNorm = QKNorm.HEAD
    """Normalise queries and keys per head (Qwen3), over all heads (OLMoE), or per head without a gain (Grug)."""
    qkv_bias: bool = False
    """Give the query, key and value projections a bias."""
    out_bias: bool = False
    """Give the output projection a bias."""
    clip_qkv: float | None = None
    """Clamp queries, keys and values to this size (OLMoE); null is off."""
    scale: float | None = None
    """Multiplies the attention logits; null is head_dim ** -0.5."""
    query_multiplier: float = 1.0
    """Multiplies the queries, on top of scale (Grug)."""
    window: int | None = None
    """Tokens that a query sees, itself included; null is all before it."""
    global_layers: tuple[int, ...] = ()
    """Layers, from 0, that ignore the window."""
    global_every: int | None = None
    """Every n-th layer and the last one also ignore the window (Grug); null is off."""
    sinks: bool = False
    """Give each head a trained logit that absorbs attention (gpt-oss)."""
    exclusive: bool = False
    """Remove each token's own value direction from a head's output (Grug)."""
    head_gate: bool = False
    """Gate each head's output by the layer's input (Grug)."""
    kv_rank: int | None = None
    """Use latent attention (DeepSeek), with keys and values compressed to this width; null is off."""
    q_rank: int | None = None
    """Latent attention: compress the queries to this width; null is off."""
    value_dim: int | None = None
    """Latent attention: width of a value head; null is head_dim."""
    rope: RopeConfig = RopeConfig()

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    def validate(self) -> None:
        self.require_positive("num_heads", "num_kv_heads", "head_dim", "clip_qkv", "scale", "query_multiplier")
        self.require_positive("window", "global_every", "kv_rank", "q_rank", "value_dim")
        self.require(
            self.num_heads % self.kv_heads == 0, "num_kv_heads", f"set it to a divisor of num_heads ({self.num_heads})"
        )
        if self.kv_rank is None:
            for name in ("q_rank", "value_dim"):
                self.require(getattr(self, name) is None, name, "it belongs to latent attention, so set kv_rank too")
        else:
            self.require(self.kv_heads == self.num_heads, "num_kv_heads", "latent attention needs null")
            self.require(self.qk_norm is QKNorm.NONE, "qk_norm", "latent attention has its own norms, so set none")
