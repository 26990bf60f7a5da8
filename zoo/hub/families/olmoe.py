"""OLMoE: queries and keys normalised over all heads."""

from zoo.hub.family import Family

OLMOE = Family(
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    defaults={
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "attention_bias": False,
        "clip_qkv": None,
        "norm_topk_prob": False,
        "router_aux_loss_coef": 0.01,
    },
    keys={
        "num_experts": "moe.num_experts",
        "num_experts_per_tok": "moe.top_k",
        "intermediate_size": "moe.expert_dim",
        "norm_topk_prob": "moe.router.renormalize",
        "attention_bias": ("attention.qkv_bias", "attention.out_bias"),
        "clip_qkv": "attention.clip_qkv",
    },
    fixed={"attention.qk_norm": "whole"},
    aliases={"num_local_experts": "num_experts"},
    # transformers sizes the norms for this head width and no other.
    write=lambda config, _: {"head_dim": config.hidden_dim // config.attention.num_heads},
)
