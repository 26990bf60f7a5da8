"""DeepSeek-V3: latent attention, and a sigmoid router with expert groups and a selection bias."""

import math

from zoo.config import ModelConfig
from zoo.hub.family import Family, Json, Settings, tidy
from zoo.hub.names import SELECTION_BIAS, Names, Stored, dense_mlp, linear
from zoo.hub.rope import yarn_gain

# GLM-4.5 has the same feed-forward layers.
MLP_KEYS = {
    "n_routed_experts": "moe.num_experts",
    "num_experts_per_tok": "moe.top_k",
    "moe_intermediate_size": "moe.expert_dim",
    "norm_topk_prob": "moe.router.renormalize",
    "routed_scaling_factor": "moe.router.scale",
    "n_group": "moe.router.num_groups",
    "topk_group": "moe.router.top_groups",
    "intermediate_size": "dense_dim",
}
MLP_FIXED = {"moe.router.scoring": "sigmoid", "moe.router.balancing": "bias"}
MLP_REQUIRED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
MLP_NAMES = dense_mlp("mlp.shared", "mlp.shared_experts") | {SELECTION_BIAS: Stored("mlp.gate.e_score_correction_bias")}


def read_mlp(hf: Json) -> Settings:
    return {
        "dense_layers": tuple(range(min(hf["first_k_dense_replace"], hf["num_hidden_layers"]))),
        "moe.shared_dim": hf["n_shared_experts"] * hf["moe_intermediate_size"],
    }


def write_mlp(config: ModelConfig) -> Json:
    moe = config.moe
    # transformers ranks a group by its best two experts, so it cannot run groups of one.
    groups = {"n_group": 1, "topk_group": 1} if moe.router.num_groups == moe.num_experts else {}
    return groups | {
        "first_k_dense_replace": min(config.moe_layers, default=config.num_layers),
        "intermediate_size": config.dense_dim or moe.expert_dim,
        "n_shared_experts": moe.shared_dim // moe.expert_dim,
        "num_nextn_predict_layers": 0,
    }


def _read(hf: Json) -> Settings:
    rope, width = hf["rope_parameters"], hf["qk_nope_head_dim"] + hf["qk_rope_head_dim"]
    gain = yarn_gain(rope["factor"], rope.get("mscale_all_dim") or 0) if rope["rope_type"] != "default" else 1
    return read_mlp(hf) | {
        "attention.head_dim": width,
        "attention.value_dim": hf["v_head_dim"],
        "attention.rope.fraction": hf["qk_rope_head_dim"] / width,
        "attention.scale": None if gain == 1 else gain**2 * width**-0.5,
    }


def _write(config: ModelConfig, hf: Json) -> Json:
    attention, rope = config.attention, hf["rope_parameters"]
    if attention.scale and (slope := yarn_gain(attention.rope.yarn_factor or 1) - 1):
        gain = math.sqrt(attention.scale * config.head_dim**0.5)
        own = gain * attention.rope.amplitude
        rope = rope | {"mscale_all_dim": tidy((gain - 1) / slope), "mscale": tidy((own - 1) / slope)}
    return write_mlp(config) | {
        "rope_parameters": rope,
        "head_dim": config.rope_dim,
        "qk_rope_head_dim": config.rope_dim,
        "qk_nope_head_dim": config.head_dim - config.rope_dim,
        "v_head_dim": config.value_dim,
    }


def _names(config: ModelConfig) -> Names:
    return {
        **MLP_NAMES,
        **linear("attention.qkv.q", "self_attn.q_b_proj" if config.attention.q_rank else "self_attn.q_proj"),
        **linear("attention.qkv.q_down", "self_attn.q_a_proj"),
        **linear("attention.qkv.kv_down", "self_attn.kv_a_proj_with_mqa"),
        **linear("attention.qkv.kv_up", "self_attn.kv_b_proj"),
        "attention.qkv.q_gain": Stored("self_attn.q_a_layernorm.weight"),
        "attention.qkv.kv_gain": Stored("self_attn.kv_a_layernorm.weight"),
    }


DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "attention_bias": False,
        "rope_interleave": True,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
    },
    keys=MLP_KEYS
    | {
        "kv_lora_rank": "attention.kv_rank",
        "q_lora_rank": "attention.q_rank",
        "rope_interleave": "attention.rope.interleaved",
        "attention_bias": ("attention.qkv_bias", "attention.out_bias"),
    },
    fixed=MLP_FIXED | {"attention.qk_norm": "none"},
    required=MLP_REQUIRED,
    aliases={"num_local_experts": "n_routed_experts"},
    read=_read,
    write=_write,
    names=_names,
)
