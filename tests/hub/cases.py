"""Tiny transformers configs that between them set every switch, and what the tests of checkpoints share."""

import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from zoo.hub.names import arrays_by_path
from zoo.moe import unpack_experts

FIXTURES = Path(__file__).parent / "fixtures"
TOKENS = np.array([[3, 17, 5, 5, 29, 0, 11, 23, 8, 31, 2, 19], [7, 1, 30, 14, 9, 22, 4, 27, 13, 6, 18, 25]])

_SHAPE = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 12,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,  # large enough to show in the logits
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
_LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
_SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 4, "first_k_dense_replace": 1}
_GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 5}
_SLIDING = {"use_sliding_window": True, "sliding_window": 4}

# A bare model type also has a stored fixture. What follows a dash flips the switches that the fixture does not.
_CASES = {
    "mixtral": _LOCAL | {"num_local_experts": 12, "intermediate_size": 4, "sliding_window": 5, "vocab_size": 257},
    "mixtral-tied": _LOCAL | {"tie_word_embeddings": True, "head_dim": 6},
    "qwen2_moe": _QWEN | _SLIDING | {"shared_expert_intermediate_size": 10},
    "qwen2_moe-sparse": _QWEN
    | {"shared_expert_intermediate_size": 10, "decoder_sparse_step": 2, "norm_topk_prob": True, "qkv_bias": False},
    "qwen3_moe": _QWEN | {"head_dim": 12, "norm_topk_prob": True, "mlp_only_layers": [1], "rope_parameters": _YARN},
    "qwen3_moe-biased": _QWEN | _SLIDING | {"attention_bias": True, "tie_word_embeddings": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 0.8},
    "olmoe-biased": {"num_experts": 4, "num_experts_per_tok": 3, "attention_bias": True, "norm_topk_prob": True},
    "granitemoe": _LOCAL
    | {"intermediate_size": 8, "tie_word_embeddings": True, "attention_multiplier": 0.2}  # 2·I = H
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 6.0},
    "granitemoe-biased": _LOCAL | {"attention_bias": True},
    "glm4_moe": _SIGMOID | _GROUPS | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe-plain": _SIGMOID
    | {"partial_rotary_factor": 0.25, "norm_topk_prob": False, "routed_scaling_factor": 1.5, "n_shared_experts": 2},
    "deepseek_v3": _SIGMOID
    | _GROUPS
    | _LATENT
    | {"q_lora_rank": 10, "rope_parameters": _YARN | {"mscale": 1.3, "mscale_all_dim": 0.8}},
    "deepseek_v3-direct": _SIGMOID
    | _GROUPS
    | _LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "first_k_dense_replace": 0},
    "gpt_oss": _LOCAL
    | {"intermediate_size": 16, "head_dim": 8, "sliding_window": 4, "swiglu_limit": 0.9}  # square experts
    | {"rope_parameters": _YARN | {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.5}},
    "gpt_oss-global": _LOCAL | {"head_dim": 8, "layer_types": ["full_attention"] * 2, "attention_bias": False},
    "llama": {"vocab_size": 257, "tie_word_embeddings": True, "rope_parameters": _LLAMA3},
    "llama-biased": {"attention_bias": True, "head_dim": 4, "rope_parameters": _YARN | {"attention_factor": 1.4}},
}
CASES = {name: _SHAPE | switches for name, switches in _CASES.items()}
STORED = [name for name in CASES if "-" not in name]


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest expected value, so that small or all-zero results cannot pass by their size."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_same_weights(model, other):
    first, second = (dict(arrays_by_path(jax.jit(unpack_experts)(each))) for each in (model, other))
    assert first.keys() == second.keys()
    for path, array in first.items():
        np.testing.assert_array_equal(array, second[path], err_msg=path, strict=True)


def read_checkpoint(folder):
    """config.json and the tensors of a folder, or of the fixture of that name."""
    folder = FIXTURES / folder
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= safetensors.numpy.load_file(file)
    return json.loads((folder / "config.json").read_text()), tensors


def write_checkpoint(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file({n: np.ascontiguousarray(t) for n, t in tensors.items()}, folder / "model.safetensors")
    return folder
