"""gpt-oss: attention sinks, biases everywhere and a clamped activation."""

from zoo.config import ModelConfig
from zoo.hub.family import Family, Json, Settings, read_layer_types, write_layer_types
from zoo.hub.names import Part, Stored, linear

_NAMES = linear("mlp.router", "mlp.router") | {
    "attention.sinks": Stored("self_attn.sinks"),
    "mlp.experts.w_gate": Stored("mlp.experts.gate_up_proj", part=Part.EVEN),
    "mlp.experts.w_up": Stored("mlp.experts.gate_up_proj", part=Part.ODD),
    "mlp.experts.w_down": Stored("mlp.experts.down_proj"),
    "mlp.experts.b_gate": Stored("mlp.experts.gate_up_proj_bias", part=Part.EVEN),
    "mlp.experts.b_up": Stored("mlp.experts.gate_up_proj_bias", part=Part.ODD),
    "mlp.experts.b_down": Stored("mlp.experts.down_proj_bias"),
}


def _read(hf: Json) -> Settings:
    layers = hf["num_hidden_layers"]
    kinds = hf["layer_types"] or ["full_attention" if layer % 2 else "sliding_attention" for layer in range(layers)]
    return read_layer_types(kinds, layers, hf["sliding_window"])


def _write(config: ModelConfig, _: Json) -> Json:
    return {
        "layer_types": write_layer_types(config),
        # transformers builds the window's mask even where no layer uses it.
        "sliding_window": config.attention.window or 128,
        "swiglu_limit": config.moe.swiglu_limit or 7.0,
    }


GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "swiglu_limit": 7.0,
        "router_aux_loss_coef": 0.001,
    },
    keys={
        "num_local_experts": "moe.num_experts",
        "num_experts_per_tok": "moe.top_k",
        "intermediate_size": "moe.expert_dim",
        "swiglu_limit": "moe.swiglu_limit",
        "attention_bias": ("attention.qkv_bias", "attention.out_bias"),
    },
    fixed={
        "attention.qk_norm": "none",
        "attention.sinks": True,
        "moe.expert_bias": True,
        "moe.router.linear_bias": True,
    },
    required={"swiglu_alpha": 1.702},
    read=_read,
    write=_write,
    names=lambda _: _NAMES,
    fused_names={},
)
