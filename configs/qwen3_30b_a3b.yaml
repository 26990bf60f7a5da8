# Qwen3-30B-A3B's architecture, from scratch, on 32 accelerators. It has not been run on them: try --dry_run true.
run_dir: runs/qwen3_30b_a3b
model:
  vocab_size: 151936
  hidden_dim: 2048
  num_layers: 48
  dtype: bfloat16
  remat: true
  attention:
    num_heads: 32
    num_kv_heads: 4
    head_dim: 128
    qk_norm: head
    rope: {base: 1000000.0}
  moe:
    num_experts: 128
    top_k: 8
    expert_dim: 768
    router: {scoring: softmax, renormalize: true, balancing: aux_loss, balance_weight: 0.008}
data:
  tokenizer: Qwen/Qwen3-30B-A3B
  seq_len: 4096
optimizer: {name: adamw, learning_rate: 3.0e-4}
trainer: {steps: 100000, batch_size: 128}
mesh: {data: 4, expert: 8}
