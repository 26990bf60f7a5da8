# The first run: a small byte-level model on Python's own standard library. About two minutes on two cores.
run_dir: runs/moe
model:
  hidden_dim: 128
  num_layers: 3
  attention: {num_heads: 2, num_kv_heads: 1}
  moe: {backend: auto, num_experts: 16, top_k: 2, expert_dim: 64}
data:
  seq_len: 128
optimizer: {name: muon}
trainer: {steps: 750, batch_size: 16}
