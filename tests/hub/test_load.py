"""Loading, against logits that transformers gave for the stored fixtures."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import huggingface_hub.errors
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import zoo
from tests.hub.cases import (
    FIXTURES,
    STORED,
    TOKENS,
    assert_close,
    assert_same_weights,
    read_checkpoint,
    write_checkpoint,
)
from zoo.config import MeshConfig
from zoo.errors import ZooError
from zoo.hub.checkpoint import HubCheckpoint
from zoo.hub.families import FAMILIES
from zoo.mesh import make_mesh

UP = "model.layers.1.block_sparse_moe.experts.10.w3.weight"


def refusal(source):
    with pytest.raises(ZooError) as caught:
        zoo.load(source)
    assert "\n" not in str(caught.value)
    assert str(caught.value).startswith(str(source))
    return str(caught.value)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_the_stored_ones_of_transformers(family):
    assert family in STORED
    assert_close(zoo.load(FIXTURES / family)(TOKENS), np.load(FIXTURES / family / "logits.npy"))


def test_twelve_experts_are_in_numerical_order():
    _, tensors = read_checkpoint("mixtral")
    w_up = np.asarray(zoo.load(FIXTURES / "mixtral").runs[0].mlp.experts.weights()[1])
    for expert in range(12):
        np.testing.assert_array_equal(w_up[1, expert], tensors[UP.replace("10", str(expert))].T.astype(np.float32))


def test_square_gate_and_up_are_not_transposed():
    config, tensors = read_checkpoint("granitemoe")
    assert 2 * config["intermediate_size"] == config["hidden_size"]
    gate, up, _ = map(np.asarray, zoo.load(FIXTURES / "granitemoe").runs[0].mlp.experts.weights())
    stored = tensors["model.layers.0.block_sparse_moe.input_linear.weight"].astype(np.float32)
    np.testing.assert_array_equal(np.concatenate([gate[0, 3].T, up[0, 3].T]), stored[3])


@pytest.mark.parametrize("family", STORED)
def test_rope_in_the_spelling_of_transformers_4_reads_the_same(family, tmp_path):
    config, _ = read_checkpoint(family)
    rope = config.pop("rope_parameters")
    config["rope_theta"], rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    config["rope_scaling"] = None if rope["type"] == "default" else rope
    older = HubCheckpoint(str(write_checkpoint(tmp_path, config, {}))).config
    assert older == HubCheckpoint(str(FIXTURES / family)).config
    assert older.attention.rope.base == 50


def test_the_balance_coefficient_is_converted_to_a_loss_of_one_at_balance():
    config, _ = read_checkpoint("mixtral")
    assert (config["router_aux_loss_coef"], config["num_experts_per_tok"]) == (0.001, 2)
    assert HubCheckpoint(str(FIXTURES / "mixtral")).config.moe.router.balance_weight == 0.002


def test_an_interleaved_backend_holds_the_same_weights_and_biases():
    folder = FIXTURES / "gpt_oss"
    assert_same_weights(zoo.load(folder, backend="sonic_xla_interleaved_w13"), zoo.load(folder))


def test_under_a_mesh_each_device_gets_only_its_part():
    with jax.set_mesh(make_mesh(MeshConfig(data=2, expert=3))):
        model = zoo.load(FIXTURES / "mixtral", backend="ring")
        logits = model(TOKENS)
    experts = model.runs[0].mlp.experts
    assert {shard.data.size for shard in experts.w13.addressable_shards} == {experts.w13.size // 6}
    assert_close(logits, np.load(FIXTURES / "mixtral/logits.npy"))


def test_bfloat16_leaves_only_the_selection_bias_in_float32():
    leaves = jax.tree.leaves_with_path(zoo.load(FIXTURES / "glm4_moe", "bfloat16"))
    assert [path[-1].name for path, array in leaves if array.dtype != jnp.bfloat16] == ["selection_bias"]


def test_a_bfloat16_model_gives_the_same_logits_inside_and_outside_jit():
    model = zoo.load(FIXTURES / "olmoe", "bfloat16")
    np.testing.assert_array_equal(model(TOKENS), jax.jit(lambda model: model(TOKENS))(model))


def test_fp8_blocks_are_multiplied_by_their_scales(tmp_path):
    config, tensors = read_checkpoint("mixtral")
    values, scales = tensors[UP].astype(jnp.float8_e4m3fn), np.arange(1, 9, dtype=np.float32).reshape(2, 4) / 3
    plain = np.array([[float(values[i, j]) * scales[i // 3, j // 5] for j in range(16)] for i in range(4)], np.float32)
    quantised = config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [3, 5]}}
    write_checkpoint(tmp_path / "fp8", quantised, tensors | {UP: values, f"{UP}_scale_inv": scales})
    write_checkpoint(tmp_path / "plain", config, tensors | {UP: plain})
    assert_same_weights(zoo.load(tmp_path / "fp8"), zoo.load(tmp_path / "plain"))


def test_mxfp4_nibbles_are_multiplied_by_their_powers_of_two(tmp_path):
    config, tensors = read_checkpoint("gpt_oss")
    rng, levels = np.random.default_rng(0), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    codes, scales = rng.integers(0, 16, (4, 16, 1, 32), np.uint8), rng.integers(124, 130, (4, 16, 1), np.uint8)
    values = np.take(levels, codes % 8) * np.where(codes > 7, -1, 1) * 2.0 ** (scales[..., None] - 127.0)
    for layer in range(2):
        experts = f"model.layers.{layer}.mlp.experts"
        del tensors[f"{experts}.down_proj"]
        tensors[f"{experts}.down_proj_blocks"] = codes[..., ::2] + 16 * codes[..., 1::2]
        tensors[f"{experts}.down_proj_scales"] = scales
        tensors[f"{experts}.gate_up_proj"] = np.zeros((4, 16, 64), np.float32)
        tensors[f"{experts}.gate_up_proj_bias"] = np.zeros((4, 64), np.float32)
    config |= {"intermediate_size": 32, "quantization_config": {"quant_method": "mxfp4"}}
    w_down = zoo.load(write_checkpoint(tmp_path, config, tensors)).runs[0].mlp.experts.w_down
    np.testing.assert_array_equal(np.asarray(w_down)[1], values[:, :, 0].swapaxes(1, 2))


def test_a_multi_token_prediction_layer_is_passed_over(tmp_path):
    config, tensors = read_checkpoint("glm4_moe")
    write_checkpoint(tmp_path, config, tensors | {"model.layers.2.eh_proj.weight": np.ones((16, 32), np.float32)})
    assert_same_weights(zoo.load(tmp_path), zoo.load(FIXTURES / "glm4_moe"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "jamba"}, "model_type 'jamba' is not implemented: use one of llama, qwen3_moe"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu", which is not implemented'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5, which is not implemented"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type 'dynamic' is not implemented"),
        ({"quantization_config": {"quant_method": "gptq"}}, "the quantisation 'gptq' is not implemented"),
        ({"quantization_config": {"quant_method": "fp8"}}, "the quantisation 'fp8' is not implemented"),
        ({"num_attention_heads": "two"}, "a value is impossible"),
        ({"num_experts_per_tok": 13}, "top_k is 13"),
        ({"num_hidden_layers": 3}, "the tensor model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "is left over"),
        ({"tie_word_embeddings": True}, "the tensor lm_head.weight is left over"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(change, message, tmp_path):
    config, tensors = read_checkpoint("mixtral")
    assert message in refusal(write_checkpoint(tmp_path, config | change, tensors))


def test_a_key_that_acts_only_in_training_is_reported(tmp_path, caplog):
    HubCheckpoint(str(FIXTURES / "mixtral"))
    assert not caplog.text
    HubCheckpoint(str(write_checkpoint(tmp_path, read_checkpoint("mixtral")[0] | {"attention_dropout": 0.1}, {})))
    assert "attention_dropout" in caplog.text


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (UP, None, "is missing (1 in all)"),
        (UP, np.zeros((16, 4), np.float32), "has shape [16, 4], not [4, 16]"),
        (UP, np.zeros((4, 16), np.int8), "is I8, with no scales"),
        (UP, np.zeros((4, 16), jnp.float8_e4m3fn), "is F8_E4M3, with no scales"),
        ("model.layers.0.self_attn.q_proj.bias", np.zeros(16, np.float32), "is left over (1 in all)"),
    ],
)
def test_a_wrong_tensor_is_named(name, tensor, message, tmp_path):
    config, tensors = read_checkpoint("mixtral")
    tensors = {key: value for key, value in (tensors | {name: tensor}).items() if value is not None}
    assert f"the tensor {name} {message}" in refusal(write_checkpoint(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.safetensors": slice(-1)}, "model.safetensors is truncated or damaged"),
        ({"model.safetensors": slice(0)}, "model.safetensors is truncated or damaged"),
        ({"model.safetensors": None, "pytorch_model.bin": "x"}, "pickled weights (.bin, .pt) are never read"),
        ({"model.safetensors": None, "model.safetensors.index.json": '{"weight_map": {"a": "b"}}'}, "b is missing"),
        ({"model.safetensors": None, "model.safetensors.index.json": '{"weight_map": {"a": "../b"}}'}, "beside it"),
        ({"config.json": None}, "found no config.json"),
        ({"config.json": slice(-9)}, "config.json is not valid JSON"),
        ({"config.json": json.dumps({"model_type": "mixtral"})}, "the key 'vocab_size' is missing"),
    ],
)
def test_a_damaged_folder_is_refused(files, message, tmp_path):
    shutil.copytree(FIXTURES / "mixtral", tmp_path, dirs_exist_ok=True)
    for name, change in files.items():
        if change is None:
            (tmp_path / name).unlink()
        else:
            content = (tmp_path / name).read_bytes()[change] if isinstance(change, slice) else change.encode()
            (tmp_path / name).write_bytes(content)
    assert message in refusal(tmp_path)


def test_a_model_too_large_for_memory_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9))
    write_checkpoint(tmp_path, read_checkpoint("mixtral")[0] | {"vocab_size": 10**8}, {})
    assert "need 12.8 GB of memory, and 8 GB are free: load it in bfloat16" in refusal(tmp_path)


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """The hub's cache, holding the model `owner/tiny`."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repo, commit = tmp_path / "models--owner--tiny", "a" * 40
    shutil.copytree(FIXTURES / "mixtral", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    return repo / "snapshots" / commit


def test_a_cached_hub_id_loads_offline(offline_cache):
    assert_same_weights(zoo.load("owner/tiny"), zoo.load(FIXTURES / "mixtral"))


def test_offline_a_model_that_is_not_cached_in_full_is_refused(offline_cache):
    assert "is not cached in full" in refusal("owner/other")
    (offline_cache / "model.safetensors").unlink()
    assert "is not cached in full" in refusal("owner/tiny")


@pytest.mark.parametrize(
    ("error", "message"), [("GatedRepoError", "accept its terms"), ("RepositoryNotFoundError", "no such folder or hub")]
)
def test_a_model_that_the_hub_withholds_gets_the_remedy(error, message, monkeypatch):
    def withhold(*_, **__):
        response = SimpleNamespace(headers={}, request=None, status_code=403)
        raise getattr(huggingface_hub.errors, error)("withheld", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", withhold)
    assert message in refusal("owner/tiny")
