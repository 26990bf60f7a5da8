# Grug, from Marin's MoE experiments, at a size for a laptop.
run_dir: runs/grug
model:
  hidden_dim: 128
  num_layers: 4
  norm_gate_rank: 128
  embedding_norm: true
  z_loss_weight: 1.0e-4
  attention:
    qk_norm: gainless
    query_multiplier: 1.3
    window: 2048
    global_every: 4
    exclusive: true
    head_gate: true
    rope: {fraction: 0.5, global_layers: false}
  moe:
    num_experts: 16
    top_k: 2
    expert_dim: 64
    shared_dim: 128
    router: {scoring: sigmoid, selection: logits, scale: 2.5, balancing: quantile}
