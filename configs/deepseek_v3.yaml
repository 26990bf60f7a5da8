# DeepSeek-V3 at a size for a laptop: latent attention, expert groups and bias balancing.
run_dir: runs/deepseek_v3
model:
  hidden_dim: 128
  num_layers: 4
  dense_layers: [0]
  dense_dim: 320
  attention:
    num_heads: 4
    head_dim: 32
    value_dim: 32
    kv_rank: 32
    q_rank: 64
    qk_norm: none
    rope: {fraction: 0.5, interleaved: true}
  moe:
    num_experts: 16
    top_k: 4
    expert_dim: 64
    shared_dim: 64
    router: {scoring: sigmoid, scale: 2.5, num_groups: 4, top_groups: 2, balancing: bias}
