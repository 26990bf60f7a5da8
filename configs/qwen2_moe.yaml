# Qwen2-MoE at a size for a laptop: narrow experts beside a gated shared one.
run_dir: runs/qwen2_moe
model:
  hidden_dim: 128
  num_layers: 4
  attention: {num_heads: 4, qk_norm: none, qkv_bias: true}
  moe:
    num_experts: 16
    top_k: 4
    expert_dim: 32
    shared_dim: 128
    shared_gate: true
    router: {renormalize: false}
