# Qwen3-MoE at a size for a laptop: narrow experts, and queries and keys normalised per head.
run_dir: runs/qwen3_moe
model:
  hidden_dim: 128
  num_layers: 4
  attention: {num_heads: 4, num_kv_heads: 2, qk_norm: head}
  moe: {num_experts: 16, top_k: 4, expert_dim: 64}
