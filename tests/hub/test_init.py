"""`--init`: fine-tuning, and upcycling."""

import json
import shutil

import numpy as np
import pytest

import zoo
from tests.hub.cases import FIXTURES, TOKENS, assert_close, assert_same_weights
from zoo.cli.parse import parse
from zoo.config import RunConfig
from zoo.config_file import dump_config
from zoo.errors import ZooError
from zoo.hub.checkpoint import HubCheckpoint
from zoo.hub.export import export
from zoo.training.resolve import resolve


def arguments(family, flags):
    argv = ["--init", str(FIXTURES / family), "--data.tokenizer", "bytes", "--data.seq_len", "16", *flags.split()]
    return parse(RunConfig, argv, default_config="moe")


def resolved(family, flags=""):
    return resolve(*arguments(family, flags))


@pytest.mark.parametrize("family", ["mixtral", "llama"])
def test_a_run_takes_the_sources_architecture_and_weights_over_the_default_presets(family):
    run = resolved(family)
    assert run.config.model == HubCheckpoint(str(FIXTURES / family)).config
    assert_same_weights(run.first_model(), zoo.load(FIXTURES / family))


def test_training_settings_stay_the_users():
    model = resolved(
        "mixtral", "--model.moe.backend scatter --model.remat --model.moe.router.balancing none"
    ).config.model
    assert (model.moe.backend, model.remat, model.moe.router.balancing) == ("scatter", True, "none")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("mixtral", "--model.hidden_dim 16 --model.vocab_size null --model.attention.value_dim 8"),
        ("deepseek_v3", "--model.dense_layers [0] --model.attention.q_rank 10 --model.moe.router.top_groups 2"),
    ],
)
def test_settings_that_agree_with_the_source_pass_even_if_the_defaults_would_refuse_them(family, flags):
    assert resolved(family, flags).config == resolved(family).config


def test_top_k_may_change_within_the_sources_experts(caplog):
    assert resolved("mixtral", "--model.moe.top_k 10").config.model.moe.top_k == 10
    assert "has top_k 2" in caplog.text


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("mixtral", "--model.hidden_dim 128", "model.hidden_dim is 128, but init .* has 16: leave it out"),
        ("mixtral", "--model.moe.num_experts 8", "model.moe.num_experts is 8, but init .* has 12"),
        ("mixtral", "--model.attention.window null", "model.attention.window is null, but init .* has 5"),
        ("mixtral", "--model.moe.top_k 13", r"set it to num_experts \(12\) or less"),
        ("mixtral", "--config moe", "but init .* has"),
        ("llama", "--model.moe.num_experts 4 --model.num_layers 4", "model.num_layers is 4, but init .* has 2"),
        ("llama", "--model.moe.expert_dim 5", r"expert_dim is 5: .* divisor of the MLP's width \(12\)"),
        ("llama", "--model.moe.expert_dim 6 --model.moe.top_k 3", "top_k is 3: .* multiple of 2"),
        ("llama", "--model.moe.expert_dim 4 --model.moe.top_k 3", "num_experts is 8: .* multiple of 3"),
        ("llama", "--model.moe.expert_dim 6 --model.moe.router.num_groups 8 --model.moe.router.top_groups 4", "group"),
        ("llama", "--model.moe.router.renormalize false", "renormalize is false: upcycling"),
        ("llama", "--model.moe.swiglu_limit 7", "swiglu_limit is 7.0: upcycling"),
    ],
)
def test_a_setting_that_contradicts_the_weights_is_refused(family, flags, message):
    with pytest.raises(ZooError, match=message):
        resolved(family, flags)


def test_a_source_without_a_tokenizer_asks_for_one():
    with pytest.raises(ZooError, match=r"has no tokenizer: set data\.tokenizer"):
        resolve(*parse(RunConfig, ["--init", str(FIXTURES / "mixtral")]))


@pytest.mark.parametrize("flags", ["", "--model.moe.num_experts 4"])
def test_the_recorded_config_reproduces_a_dense_or_upcycled_run(flags, tmp_path):
    config = resolved("llama", flags).config
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert resolve(*parse(RunConfig, ["--config", str(tmp_path / "config.yaml")])).config == config


@pytest.mark.parametrize(
    "flags",
    [
        "--model.moe.num_experts 4",
        "--model.moe.expert_dim 4 --model.moe.num_experts 12 --model.moe.top_k 6 --model.dense_layers [0] "
        "--model.moe.shared_dim 4 --model.moe.router.scoring sigmoid --model.moe.router.scale 2.5 "
        "--model.moe.backend sonic_xla_interleaved_w13",
    ],
    ids=["copies", "slices"],
)
def test_an_upcycled_model_starts_as_the_dense_function(flags):
    model = resolved("llama", flags).first_model()
    assert np.ptp(np.asarray(model.runs[-1].mlp.router.weight), axis=-1).all()
    assert_close(model(TOKENS), np.load(FIXTURES / "llama/logits.npy"))


@pytest.mark.slow
def test_an_upcycled_run_learns_resumes_without_its_source_and_exports(tmp_path):
    from zoo.training import train

    (tmp_path / "text.txt").write_text("".join(f"{n} squared is {n * n}\n" for n in range(2000)))
    source = shutil.copytree(FIXTURES / "llama", tmp_path / "dense")
    flags = f"--model.moe.num_experts 4 --run_dir {tmp_path}/run --data.train {tmp_path}/text.txt --trainer.log_every 1"
    flags += " --trainer.batch_size 6 --optimizer.learning_rate 0.02"
    train(*arguments(source, f"{flags} --trainer.steps 10"))
    (source / "model.safetensors").unlink()
    train(*arguments(source, f"{flags} --trainer.steps 20"))
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 20
    assert losses[-1] < 0.8 * losses[0]

    trained = zoo.load(tmp_path / "run")
    assert np.ptp(np.asarray(trained.runs[0].mlp.experts.w_down), axis=1).any()
    assert export(trained, tmp_path / "out") == "mixtral"
    assert_same_weights(zoo.load(tmp_path / "out"), trained)


def test_in_python_the_config_and_the_overrides_both_count():
    config = RunConfig(init=str(FIXTURES / "mixtral")).updated({"model.remat": True, "data.tokenizer": "bytes"})
    config = resolve(config, {"model.moe.top_k": 10, "trainer.steps": 7}).config
    assert (config.model.remat, config.model.moe.top_k, config.trainer.steps) == (True, 10, 7)


def test_the_end_token_of_a_tokenizer_that_the_source_lacks_stops_generation():
    assert 256 in resolved("mixtral").generation["eos_token_id"]
