import errno
import json
import subprocess
import sys

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import zoo
import zoo.export
import zoo.hub.export
from tests.hub.cases import FIXTURES, STORED, assert_same_weights, read_checkpoint
from zoo.cli.parse import parse
from zoo.config import ModelConfig, RunConfig
from zoo.data.tokenizer import load_tokenizer
from zoo.errors import ZooError
from zoo.hub.architecture import architecture
from zoo.hub.checkpoint import HubCheckpoint
from zoo.hub.choice import choose_family
from zoo.hub.export import export
from zoo.hub.families import FAMILIES


@pytest.fixture(scope="module")
def model():
    return zoo.load(FIXTURES / "mixtral")


def run_command(monkeypatch, *argv):
    monkeypatch.setattr(zoo.export, "prepare_process", lambda: None)
    monkeypatch.setattr(sys, "argv", ["export", *map(str, argv)])
    zoo.export.main()


@pytest.mark.parametrize("family", STORED)
def test_the_command_gives_back_the_tensors_that_transformers_saved(family, tmp_path, monkeypatch, capsys):
    run_command(monkeypatch, "--model", FIXTURES / family, "--out", tmp_path)
    assert f"{family} in bfloat16, without a tokenizer" in capsys.readouterr().out
    (before, saved), (after, written) = read_checkpoint(family), read_checkpoint(tmp_path)
    assert written.keys() == saved.keys()
    for name, tensor in saved.items():
        np.testing.assert_array_equal(written[name].astype(np.float32), tensor.astype(np.float32), err_msg=name)
    for key in ("architectures", "eos_token_id", "max_position_embeddings", "router_aux_loss_coef"):
        assert after.get(key) == before.get(key)
    ours, theirs = (architecture(HubCheckpoint(str(folder)).config) for folder in (tmp_path, FIXTURES / family))
    assert ours == theirs


def test_rope_is_written_for_transformers_4_and_5(tmp_path):
    export(zoo.load(FIXTURES / "qwen3_moe"), tmp_path)
    config, _ = read_checkpoint(tmp_path)
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 50
    for rope in (config["rope_scaling"], config["rope_parameters"]):
        assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("yarn", 4, 16)


def test_the_tokenizer_and_generation_config_come_back(model, tmp_path):
    export(model, tmp_path / "a/b", load_tokenizer("bytes"), {"eos_token_id": [256, 10], "temperature": 0.5})
    opened = HubCheckpoint(str(tmp_path / "a/b"))
    assert opened.generation == {"eos_token_id": [256, 10], "temperature": 0.5}
    assert opened.tokenizer().encode("é") == [195, 169]


def test_a_large_model_is_split_into_indexed_files(model, tmp_path, monkeypatch):
    monkeypatch.setattr(zoo.hub.export, "FILE_BYTES", 20_000)
    export(model, tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    assert_same_weights(zoo.load(tmp_path), model)


def test_the_backend_leaves_no_trace(model, tmp_path):
    export(zoo.load(FIXTURES / "mixtral", backend="sonic_xla_interleaved_w13"), tmp_path)
    assert_same_weights(zoo.load(tmp_path), model)


@pytest.mark.parametrize("preset", sorted({*FAMILIES, "moe"} - {"llama"}))
def test_each_preset_exports_as_its_family(preset):
    config = parse(RunConfig, ["--config", preset])[0].model.updated({"vocab_size": 257})
    moved = config.moe.router.balancing in ("bias", "quantile")
    assert choose_family(config, moved).model_type == ("qwen3_moe" if preset == "moe" else preset)


@pytest.mark.parametrize(
    ("settings", "lacking"),
    [
        ({"embedding_norm": True}, "model.embedding_norm true"),
        ({"attention.exclusive": True}, "model.attention.exclusive true"),
        ({"attention.query_multiplier": 1.3}, "model.attention.query_multiplier 1.3"),
        ({"attention.window": 8, "attention.global_every": 2}, "model.attention.window 8"),
        ({"attention.rope.global_layers": False}, "model.attention.rope.global_layers false"),
        ({"attention.rope.interleaved": True}, "model.attention.rope.interleaved true"),
        ({"attention.scale": 0.5}, "model.attention.scale 0.5"),
        ({"moe.router.scale": 2.5}, "model.moe.router.scale 2.5"),
        ({"moe.shared_dim": 64}, "model.moe.shared_dim 64"),
    ],
)
def test_an_architecture_of_no_family_is_refused_by_its_setting(settings, lacking):
    with pytest.raises(ZooError, match=f"the nearest, qwen3_moe, lacks {lacking}: "):
        choose_family(ModelConfig(vocab_size=257).updated(settings))


def test_settings_that_change_nothing_do_not_stand_in_the_way():
    idle = {"dense_dim": 7, "attention.global_every": 2, "attention.rope.yarn_beta_fast": 3, "attention.head_dim": 32}
    idle |= {"moe.router.num_groups": 2, "moe.router.top_groups": 2, "z_loss_weight": 0.1, "moe.backend": "ring"}
    assert choose_family(ModelConfig(vocab_size=257).updated(idle)).model_type == "qwen3_moe"


def test_a_selection_bias_is_never_dropped(model, tmp_path):
    biased = eqx.tree_at(lambda m: m.runs[0].mlp.router.selection_bias, model, jnp.eye(2, 12))
    with pytest.raises(ZooError, match="mixtral, lacks the selection bias"):
        export(biased, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("out", ["", ".hidden"])
def test_nothing_is_overwritten(out, tmp_path, monkeypatch, capsys):
    (tmp_path / ".hidden").write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        run_command(monkeypatch, "--model", FIXTURES / "mixtral", "--out", tmp_path / out)
    assert capsys.readouterr().err.endswith("overwrites nothing: name a new or empty folder\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("error", "raised"), [(OSError(errno.ENOSPC, "No space left"), ZooError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failed_export_leaves_nothing(error, raised, model, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises(raised):
        export(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_help_does_not_import_jax():
    script = "import sys; sys.modules['jax'] = None; import zoo.export; zoo.export.main()"
    assert "--out" in subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True).stdout


def test_a_buckets_address_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZooError, match="on a file system"):
        export(zoo.load(FIXTURES / "mixtral"), "gs://bucket/model")
    assert not any(tmp_path.iterdir())
