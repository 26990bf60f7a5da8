# GLM-4.5 at a size for a laptop: a dense first layer, a sigmoid router and RoPE on half of each head.
run_dir: runs/glm4_moe
model:
  hidden_dim: 128
  num_layers: 4
  norm_eps: 1.0e-5
  dense_layers: [0]
  dense_dim: 320
  attention:
    num_heads: 4
    num_kv_heads: 2
    qk_norm: head
    qkv_bias: true
    rope: {fraction: 0.5}
  moe:
    num_experts: 16
    top_k: 4
    expert_dim: 64
    shared_dim: 64
    router: {scoring: sigmoid, scale: 2.5, balancing: bias}
