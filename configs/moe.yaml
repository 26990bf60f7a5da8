# The first run: a small byte-level model on Python's own standard library. About two minutes on two cores.
run_dir: runs/moe
model:
  hidden_dim: 128
  num_layers: 4
  moe: {backend: auto, num_experts: 8, top_k: 2, expert_dim: 128}
data:
  seq_len: 128
optimizer: {name: muon}
trainer: {steps: 1000, batch_size: 16}
