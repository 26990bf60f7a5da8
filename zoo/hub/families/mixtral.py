"""Mixtral."""

from zoo.hub.family import Family
from zoo.hub.names import fused_experts, linear, separate_experts

MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
    },
    keys={
        "num_local_experts": "moe.num_experts",
        "num_experts_per_tok": "moe.top_k",
        "intermediate_size": "moe.expert_dim",
    },
    fixed={"attention.qk_norm": "none"},
    aliases={"num_experts": "num_local_experts"},
    read=lambda hf: {"attention.window": hf["sliding_window"]},
    write=lambda config, _: {"sliding_window": config.window(0)},
    names=lambda _: (
        linear("mlp.router", "block_sparse_moe.gate")
        | separate_experts("block_sparse_moe.experts", gate="w1", up="w3", down="w2")
    ),
    fused_names=linear("mlp.router", "mlp.gate") | fused_experts(),
)
