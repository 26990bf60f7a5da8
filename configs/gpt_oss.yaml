# gpt-oss at a size for a laptop: attention sinks, a window in every other layer, biases and a clamped activation.
run_dir: runs/gpt_oss
model:
  hidden_dim: 128
  num_layers: 4
  norm_eps: 1.0e-5
  attention:
    num_heads: 4
    num_kv_heads: 2
    qk_norm: none
    qkv_bias: true
    out_bias: true
    sinks: true
    window: 64
    global_layers: [1, 3]
  moe:
    num_experts: 16
    top_k: 4
    expert_dim: 64
    expert_bias: true
    swiglu_limit: 7.0
    router: {linear_bias: true}
