"""Qwen2-MoE and Qwen1.5-MoE: a gated shared expert."""

from zoo.config import ModelConfig
from zoo.hub.family import Family, Json, Settings, read_layer_types, write_layer_types
from zoo.hub.names import dense_mlp, linear

# Qwen3-MoE shares these.
QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "intermediate_size": None,
    "norm_topk_prob": False,
    "router_aux_loss_coef": 0.001,
}
QWEN_KEYS = {
    "num_experts": "moe.num_experts",
    "num_experts_per_tok": "moe.top_k",
    "moe_intermediate_size": "moe.expert_dim",
    "norm_topk_prob": "moe.router.renormalize",
}


def read_dense_layers(hf: Json) -> Settings:
    listed, step = hf["mlp_only_layers"] or [], hf["decoder_sparse_step"]
    dense = [layer for layer in range(hf["num_hidden_layers"]) if layer in listed or (layer + 1) % step]
    return {"dense_layers": dense, "dense_dim": hf["intermediate_size"]}


def write_dense_layers(config: ModelConfig) -> Json:
    width = config.dense_dim or config.moe.expert_dim
    return {"mlp_only_layers": list(config.dense_layers), "decoder_sparse_step": 1, "intermediate_size": width}


def _read(hf: Json) -> Settings:
    layers, sliding = hf["num_hidden_layers"], hf["max_window_layers"] if hf["use_sliding_window"] else 0
    kinds = ["sliding_attention" if n % 2 == 0 and n < sliding else "full_attention" for n in range(layers)]
    window = hf["sliding_window"] if hf["use_sliding_window"] else 0
    return read_dense_layers(hf) | read_layer_types(hf["layer_types"] or kinds, layers, window)


def _write(config: ModelConfig, _: Json) -> Json:
    kinds = write_layer_types(config)
    return write_dense_layers(config) | {
        "layer_types": kinds,
        "use_sliding_window": "sliding_attention" in kinds,
        "sliding_window": config.attention.window,
    }


QWEN2_MOE = Family(
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    defaults=QWEN_DEFAULTS
    | {"num_key_value_heads": 16, "qkv_bias": True, "layer_types": None, "max_window_layers": 28},
    keys=QWEN_KEYS | {"qkv_bias": "attention.qkv_bias", "shared_expert_intermediate_size": "moe.shared_dim"},
    fixed={"attention.qk_norm": "none", "moe.shared_gate": True},
    read=_read,
    write=_write,
    names=lambda _: dense_mlp("mlp.shared", "mlp.shared_expert") | linear("mlp.shared_gate", "mlp.shared_expert_gate"),
)
