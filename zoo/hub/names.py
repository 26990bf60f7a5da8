"""Where each of the model's arrays lies in a checkpoint. One table serves reading and writing."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import numpy as np


class Part(Enum):
    """Which of a tensor's outputs an array is, where gate and up share one tensor."""

    ALL = auto()
    FIRST_HALF = auto()
    SECOND_HALF = auto()
    EVEN = auto()
    ODD = auto()


class Stored(NamedTuple):
    """A tensor's name, and how one array sits in it. Experts are its first axis, unless the name has `{expert}`."""

    name: str
    transposed: bool = False
    part: Part = Part.ALL

    @property
    def per_expert(self) -> bool:
        return "{expert}" in self.name

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the tensor that holds an array of this shape."""
        shape = (*ours[self.per_expert : -1], ours[-1] * (1 if self.part is Part.ALL else 2))
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def view(self, tensor: np.ndarray) -> np.ndarray:
        """Our array within `tensor`, without a copy, so that it can be read or assigned to."""
        tensor = tensor.swapaxes(-1, -2) if self.transposed else tensor
        half = tensor.shape[-1] // 2
        match self.part:
            case Part.ALL:
                return tensor
            case Part.FIRST_HALF:
                return tensor[..., :half]
            case Part.SECOND_HALF:
                return tensor[..., half:]
            case Part.EVEN:
                return tensor[..., 0::2]
            case Part.ODD:
                return tensor[..., 1::2]

    def tensor_name(self, layer: int | None, expert: int | None = None) -> str:
        return self.name if layer is None else f"model.layers.{layer}.{self.name.format(expert=expert)}"


Names = Mapping[str, Stored]
"""By the array's dotted path in the `Transformer` or, for a layer's, in its `Block` with the experts unpacked."""

SELECTION_BIAS = "mlp.router.selection_bias"


def dotted(keys: Any) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def arrays_by_path(tree: Any) -> list[tuple[str, Any]]:
    return [(dotted(keys), array) for keys, array in jax.tree.leaves_with_path(tree)]


def linear(ours: str, theirs: str) -> dict[str, Stored]:
    """A torch `Linear`, whose weight is [outputs, inputs]."""
    return {f"{ours}.weight": Stored(f"{theirs}.weight", transposed=True), f"{ours}.bias": Stored(f"{theirs}.bias")}


def dense_mlp(ours: str, theirs: str) -> dict[str, Stored]:
    return {
        f"{ours}.{part}.weight": Stored(f"{theirs}.{part}_proj.weight", transposed=True)
        for part in ("gate", "up", "down")
    }


def separate_experts(
    prefix: str = "mlp.experts", gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, Stored]:
    """Three `Linear`s for each expert."""
    return {
        f"mlp.experts.{ours}": Stored(f"{prefix}.{{expert}}.{theirs}.weight", transposed=True)
        for ours, theirs in (("w_gate", gate), ("w_up", up), ("w_down", down))
    }


def fused_experts(gate_up: str = "mlp.experts.gate_up_proj", down: str = "mlp.experts.down_proj") -> dict[str, Stored]:
    """[E, 2I, H] with the gate first, and [E, H, I]. The default names are those of transformers 5."""
    return {
        "mlp.experts.w_gate": Stored(gate_up, transposed=True, part=Part.FIRST_HALF),
        "mlp.experts.w_up": Stored(gate_up, transposed=True, part=Part.SECOND_HALF),
        "mlp.experts.w_down": Stored(down, transposed=True),
    }


USUAL: Names = {
    "embedding": Stored("model.embed_tokens.weight"),
    "final_norm.gain": Stored("model.norm.weight"),
    "unembedding": Stored("lm_head.weight"),
    "attention_norm.gain": Stored("input_layernorm.weight"),
    "mlp_norm.gain": Stored("post_attention_layernorm.weight"),
    "attention.qkv.q_gain": Stored("self_attn.q_norm.weight"),
    "attention.qkv.k_gain": Stored("self_attn.k_norm.weight"),
    **linear("attention.qkv.q", "self_attn.q_proj"),
    **linear("attention.qkv.k", "self_attn.k_proj"),
    **linear("attention.qkv.v", "self_attn.v_proj"),
    **linear("attention.out", "self_attn.o_proj"),
    **linear("mlp.router", "mlp.gate"),
    **dense_mlp("mlp", "mlp"),
    **separate_experts(),
}
