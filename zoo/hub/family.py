"""What a family is: how its config.json maps to a `ModelConfig`, and what it calls its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zoo.config import ModelConfig
from zoo.hub.names import Names, fused_experts

Json = dict[str, Any]
Settings = dict[str, Any]
"""Values by dotted key below `model.`."""


@dataclass(frozen=True)
class Family:
    """One architecture of transformers. A setting that it does not mention has `ModelConfig`'s default."""

    model_type: str
    architecture: str
    defaults: Mapping[str, Any]
    """The keys of config.json that the family reads, with the value that transformers takes when one is absent."""
    keys: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    """Keys whose value is a setting's, as it stands."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that no key changes."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Keys that change the maths, with the one value that is implemented."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings of keys."""
    read: Callable[[Json], Settings] = lambda _: {}
    """The settings that take arithmetic."""
    write: Callable[[ModelConfig, Json], Json] = lambda _config, _json: {}
    """The inverse of `read`. It sees the keys written so far, and may replace them."""
    names: Callable[[ModelConfig], Names] = lambda _: {}
    """Tensor names that differ from `names.USUAL` in the published checkpoints. Export writes these."""
    fused_names: Names = field(default_factory=fused_experts)
    """What differs again when transformers 5 saves its own layout."""


def read_layer_types(layer_types: list[str], num_layers: int, window: int | None) -> Settings:
    if len(layer_types) != num_layers or not set(layer_types) <= {"full_attention", "sliding_attention"}:
        raise ValueError("layer_types must give full_attention or sliding_attention for each layer")
    if "sliding_attention" not in layer_types:
        return {}
    full = [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
    return {"attention.window": window, "attention.global_layers": full}


def write_layer_types(config: ModelConfig) -> list[str]:
    return ["sliding_attention" if config.window(layer) else "full_attention" for layer in range(config.num_layers)]


def tidy(value: float) -> float:
    """Without the last bits that a division leaves, so that 6.0 is written back as 6.0."""
    return float(f"{value:.14g}")
