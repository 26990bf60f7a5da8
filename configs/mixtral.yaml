# Mixtral at a size for a laptop: a few wide experts, two to a token.
run_dir: runs/mixtral
model:
  hidden_dim: 128
  num_layers: 4
  norm_eps: 1.0e-5
  attention: {num_heads: 4, num_kv_heads: 2, qk_norm: none}
  moe: {num_experts: 8, top_k: 2, expert_dim: 128}
