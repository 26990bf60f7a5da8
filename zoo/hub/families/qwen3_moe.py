"""Qwen3-MoE: queries and keys normalised per head."""

from zoo.config import ModelConfig
from zoo.hub.families.qwen2_moe import QWEN_DEFAULTS, QWEN_KEYS, read_dense_layers, write_dense_layers
from zoo.hub.family import Family, Json, Settings


def _read(hf: Json) -> Settings:
    return read_dense_layers(hf) | {"attention.window": hf["sliding_window"] if hf["use_sliding_window"] else None}


def _write(config: ModelConfig, _: Json) -> Json:
    window = config.window(0)
    return write_dense_layers(config) | {"use_sliding_window": window is not None, "sliding_window": window}


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults=QWEN_DEFAULTS | {"num_key_value_heads": 4, "attention_bias": False},
    keys=QWEN_KEYS | {"attention_bias": ("attention.qkv_bias", "attention.out_bias")},
    fixed={"attention.qk_norm": "head"},
    aliases={"num_local_experts": "num_experts"},
    read=_read,
    write=_write,
)
