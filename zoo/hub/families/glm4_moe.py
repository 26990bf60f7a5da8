"""GLM-4.5: DeepSeek-V3's feed-forward layers, and ordinary attention with RoPE on part of each head."""

from zoo.config import ModelConfig, QKNorm
from zoo.hub.families.deepseek_v3 import MLP_FIXED, MLP_KEYS, MLP_NAMES, MLP_REQUIRED, read_mlp, write_mlp
from zoo.hub.family import Family, Json, Settings


def _read(hf: Json) -> Settings:
    return read_mlp(hf) | {"attention.qk_norm": "head" if hf["use_qk_norm"] else "none"}


def _write(config: ModelConfig, _: Json) -> Json:
    return write_mlp(config) | {"use_qk_norm": config.attention.qk_norm is QKNorm.HEAD}


GLM4_MOE = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "use_qk_norm": False,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    },
    keys=MLP_KEYS | {"attention_bias": "attention.qkv_bias", "partial_rotary_factor": "attention.rope.fraction"},
    fixed=MLP_FIXED,
    required=MLP_REQUIRED,
    aliases={"num_local_experts": "n_routed_experts"},
    read=_read,
    write=_write,
    names=lambda _: MLP_NAMES,
)
