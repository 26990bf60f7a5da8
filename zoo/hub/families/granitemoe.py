"""GraniteMoE: Mixtral with four multipliers."""

from zoo.hub.family import Family, tidy
from zoo.hub.names import fused_experts, linear

GRANITEMOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    defaults={
        "max_position_embeddings": 2048,
        "attention_bias": False,
        "attention_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
        "router_aux_loss_coef": 0.001,
    },
    keys={
        "num_local_experts": "moe.num_experts",
        "num_experts_per_tok": "moe.top_k",
        "intermediate_size": "moe.expert_dim",
        "attention_bias": ("attention.qkv_bias", "attention.out_bias"),
        "embedding_multiplier": "embedding_multiplier",
        "residual_multiplier": "residual_multiplier",
    },
    fixed={"attention.qk_norm": "none"},
    read=lambda hf: {"attention.scale": hf["attention_multiplier"], "logit_multiplier": 1 / hf["logits_scaling"]},
    write=lambda config, _: {
        "attention_multiplier": config.attention.scale or config.head_dim**-0.5,
        "logits_scaling": tidy(1 / config.logit_multiplier),
    },
    names=lambda _: (
        linear("mlp.router", "block_sparse_moe.router.layer")
        | fused_experts("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight")
    ),
    fused_names=linear("mlp.router", "block_sparse_moe.router")
    | fused_experts("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
)
