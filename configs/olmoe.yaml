# OLMoE at a size for a laptop: queries and keys normalised over all heads, and a router z-loss.
run_dir: runs/olmoe
model:
  hidden_dim: 128
  num_layers: 4
  norm_eps: 1.0e-5
  attention: {num_heads: 4, qk_norm: whole}
  moe:
    num_experts: 16
    top_k: 4
    expert_dim: 64
    router: {renormalize: false, z_loss_weight: 0.001}
