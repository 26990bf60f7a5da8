# DeepSeek-V3's architecture without its multi-token prediction layer, from scratch, on 512 accelerators.
# It has not been run on them: try --dry_run true.
run_dir: runs/deepseek_v3_671b
model:
  vocab_size: 129280
  hidden_dim: 7168
  num_layers: 61
  dense_layers: [0, 1, 2]
  dense_dim: 18432
  dtype: bfloat16
  remat: true
  attention:
    num_heads: 128
    head_dim: 192
    value_dim: 128
    q_rank: 1536
    kv_rank: 512
    qk_norm: none
    rope: {fraction: 0.3333333333333333, interleaved: true}
  moe:
    num_experts: 256
    top_k: 8
    expert_dim: 2048
    shared_dim: 2048
    router: {scoring: sigmoid, renormalize: true, scale: 2.5, num_groups: 8, top_groups: 4, balancing: bias}
data:
  tokenizer: deepseek-ai/DeepSeek-V3
  seq_len: 4096
optimizer: {name: adamw, learning_rate: 2.2e-4}
trainer: {steps: 100000, batch_size: 1024}
mesh: {data: 8, expert: 64}
