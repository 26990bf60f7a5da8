"""Settings of the transformer."""

from dataclasses import dataclass
from enum import StrEnum

from zoo.config.attention import AttentionConfig
from zoo.config.moe import MoEConfig
from zoo.config.section import Section


class DType(StrEnum):
    """A floating-point format to compute in."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


@dataclass(frozen=True)
class ModelConfig(Section):
    """A decoder-only transformer. Every model family is a setting of these switches."""

    prefix = "model."

    vocab_size: int | None = None
    """Rows of the embedding; null is the tokenizer's size."""
    hidden_dim: int = 128
    """Width of the residual stream."""
    num_layers: int = 4
    """Transformer layers."""
    max_seq_len: int | None = None
    """The longest sequence that the model is meant for; null is data.seq_len."""
    dense_layers: tuple[int, ...] = ()
    """Layers, from 0, that have a plain MLP in place of experts."""
    dense_dim: int | None = None
    """Width of that MLP."""
    norm_eps: float = 1e-6
    """The epsilon of RMSNorm."""
    norm_gate_rank: int | None = None
    """Gate each norm's output through a bottleneck of this width (Grug); null is off."""
    embedding_norm: bool = False
    """Normalise the embeddings (Grug)."""
    tie_embeddings: bool = False
    """Use the embedding as the output projection."""
    embedding_multiplier: float = 1.0
    """Multiplies the embeddings (Granite)."""
    residual_multiplier: float = 1.0
    """Multiplies each sublayer's output (Granite)."""
    logit_multiplier: float = 1.0
    """Multiplies the logits (Granite)."""
    z_loss_weight: float = 0.0
    """Weight of the mean squared log-sum-exp of the output logits."""
    dtype: DType = DType.FLOAT32
    """The format of products and activations. Training keeps float32 weights either way."""
    remat: bool = False
    """Recompute each layer in the backward pass: less memory, about a third more work."""
    attention: AttentionConfig = AttentionConfig()
    moe: MoEConfig = MoEConfig()

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim or self.hidden_dim // self.attention.num_heads

    @property
    def value_dim(self) -> int:
        return self.attention.value_dim or self.head_dim

    @property
    def rope_dim(self) -> int:
        """The rotating width of a head."""
        return int(self.head_dim * self.attention.rope.fraction + 1e-6)

    @property
    def moe_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.num_layers) if layer not in self.dense_layers)

    def window(self, layer: int) -> int | None:
        """The window of one layer, or None where it attends globally."""
        every = self.attention.global_every
        periodic = every is not None and ((layer + 1) % every == 0 or layer == self.num_layers - 1)
        return None if periodic or layer in self.attention.global_layers else self.attention.window

    def validate(self) -> None:
        self.require_positive("vocab_size", "hidden_dim", "num_layers", "max_seq_len", "dense_dim", "norm_eps")
        self.require_positive("norm_gate_rank", "embedding_multiplier", "residual_multiplier", "logit_multiplier")
        self.require_non_negative("z_loss_weight")
        attention = self.attention
        for section, name in ((self, "dense_layers"), (attention, "global_layers")):
            known = all(0 <= layer < self.num_layers for layer in getattr(section, name))
            section.require(known, name, f"name layers from 0 to {self.num_layers - 1}")
        self.require(self.dense_dim is not None or not self.dense_layers, "dense_dim", "dense_layers needs a width")
        self.require(
            attention.head_dim is not None or self.hidden_dim % attention.num_heads == 0,
            "hidden_dim",
            f"make it a multiple of model.attention.num_heads ({attention.num_heads}) or set model.attention.head_dim",
        )
        attention.rope.require(
            self.rope_dim % 2 == 0,
            "fraction",
            f"it rotates {self.rope_dim} of a head's {self.head_dim} dimensions, and RoPE needs an even number, "
            "so change it or model.attention.head_dim",
        )
