# GraniteMoE at a size for a laptop: tied embeddings and four multipliers.
run_dir: runs/granitemoe
model:
  hidden_dim: 128
  num_layers: 4
  tie_embeddings: true
  embedding_multiplier: 12.0
  residual_multiplier: 0.5
  logit_multiplier: 0.5
  attention: {num_heads: 4, num_kv_heads: 2, qk_norm: none, scale: 0.125}
  moe: {num_experts: 16, top_k: 4, expert_dim: 64}
