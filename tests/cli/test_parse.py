import subprocess
import sys
from dataclasses import dataclass, field

import pytest

from zoo.cli import presets
from zoo.cli.parse import field_docs, parse
from zoo.config import DType, ModelConfig, MoEBackend, RunConfig, TrainerConfig
from zoo.config.section import Section
from zoo.errors import ZooError


@dataclass(frozen=True)
class Ask(Section):
    """Ask something."""

    prompt: str
    """The text, 100% as typed."""
    files: tuple[str, ...] = ()
    """Files to read."""
    chat: bool = False
    """Use the chat template."""
    dtypes: tuple[DType, ...] = ()
    """Formats to try."""
    trainer: TrainerConfig = field(default_factory=lambda: TrainerConfig(steps=7, seed=3))


@pytest.fixture
def tiny_preset(tmp_path, monkeypatch):
    (tmp_path / "zoo/presets").mkdir(parents=True)
    (tmp_path / "zoo/presets/tiny.yaml").write_text("model: {hidden_dim: 64}\ndata: {tokenizer: bytes, seq_len: 9}")
    monkeypatch.setattr(presets, "PACKAGE", tmp_path / "zoo")


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("--trainer.steps 1e3", 1000),
        ("--trainer.steps=010", 10),
        ("--trainer.log-every 1_000", 1000),
        ("--mesh.data -1", -1),
        ("--optimizer.learning_rate 3e-4", 0.0003),
        ("--optimizer.clip_norm None", None),
        ("--data.train null", None),
        ("--data.train 1.10", "1.10"),
        ("--dry_run", True),
        ("--model.moe.router.renormalize False", False),
        ("--model.moe.backend SONIC_xla", MoEBackend.SONIC_XLA),
        ("--model.moe.router.balancing None", "none"),
        ("--model.attention.global_layers [0, 2]", (0, 2)),
        ("--model.attention.global_layers 0,2", (0, 2)),
        ("--model.attention.global_layers 0 2", (0, 2)),
        ("--model.attention.global_layers []", ()),
    ],
)
def test_an_override_changes_its_key_and_no_other(argv, expected):
    config, (key,) = parse(RunConfig, argv.split())
    assert config.flat() == RunConfig().flat() | {key: expected}
    assert argv.replace("-", "_")[2:].startswith(key)


@pytest.mark.parametrize("text", ["007", "no", "1.10", "a: b", "null", "", " x\n", "[a", "include me", "-h", "'q'"])
def test_text_arrives_as_typed(text):
    assert parse(Ask, ["--prompt", text])[0].prompt == text
    assert parse(Ask, [f"--prompt=--{text}"])[0].prompt == f"--{text}"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--model.moe.topk 2", "did you mean model.moe.top_k"),
        ("--steps 2", "did you mean trainer.steps"),
        ("--model.top_k 2", "did you mean model.moe.top_k"),
        ("--config_path x", "unknown key 'config_path'"),
        ("--model.moe 2", "model.moe is a section"),
        ("--model.moe.backend sonic_xl", r"did you mean sonic_xla\? .* scatter"),
        ("--trainer.steps true", "trainer.steps is 'true': give a whole number"),
        ("--trainer.steps 1.5", "whole number"),
        ("--trainer.steps 1e999999999", "whole number"),
        ("--trainer.steps nan", "whole number"),
        ("--trainer.steps null", "trainer.steps cannot be null"),
        ("--optimizer.learning_rate nan", "finite"),
        ("--optimizer.learning_rate inf", "finite"),
        ("--optimizer.learning_rate -1e-3", "optimizer.learning_rate is -0.001: set it to 0 or more"),
        ("--model.moe.top_k 99", "model.moe.top_k is 99: set it to num_experts"),
        ("--model.dense_layers [0", "write a list"),
        ("--dry_run maybe", "true or false"),
        ("--trainer.steps 1 --trainer.steps=2", "given twice"),
        ("--trainer.steps --dry_run", "has no value"),
        ("--run_dir my run", "'run' belongs to no key"),
        ("--config tini", "did you mean tiny"),
    ],
)
def test_bad_arguments_get_one_line_with_the_remedy(argv, message, tiny_preset):
    with pytest.raises(ZooError, match=message) as caught:
        parse(RunConfig, argv.split())
    assert "\n" not in str(caught.value)


def test_a_missing_required_field_is_named():
    with pytest.raises(ZooError, match="prompt is required"):
        parse(Ask, [])


def test_an_override_keeps_the_parents_defaults_for_its_siblings():
    config, _ = parse(Ask, ["--prompt", "x", "--trainer.steps", "9"])
    assert config.trainer == TrainerConfig(steps=9, seed=3)


def test_bare_arguments_fill_the_positional_field():
    argv = ["[a]", "--chat", "null", "--dtypes", "float32", "c,d", "--prompt", "x", "--", "--e"]
    config, _ = parse(Ask, argv, positional="files")
    assert (config.files, config.chat, config.dtypes) == (("[a]", "null", "c,d", "--e"), True, ("float32",))


def test_the_command_line_wins_over_the_file_and_both_count_as_set(tmp_path, tiny_preset):
    (tmp_path / "my.yaml").write_text("trainer: {steps: 5, seed: 2}")
    config, keys = parse(RunConfig, ["--trainer.steps=6", f"--config={tmp_path}/my.yaml"], default_config="tiny")
    assert config == RunConfig(trainer=TrainerConfig(steps=6, seed=2))
    assert keys == {"trainer.steps": 6, "trainer.seed": 2}


def test_the_default_preset_applies_but_does_not_count_as_set(tiny_preset):
    config, keys = parse(RunConfig, [], default_config="tiny")
    assert (config.model.hidden_dim, keys) == (64, {})
    chosen = {"model.hidden_dim": 64, "data.tokenizer": "bytes", "data.seq_len": 9}
    assert parse(RunConfig, ["--config", "tiny"]) == (config, chosen)


def test_init_sets_aside_the_default_presets_model_and_tokenizer(tiny_preset):
    config, _ = parse(RunConfig, ["--init", "source"], default_config="tiny")
    assert (config.model, config.data.tokenizer, config.data.seq_len) == (ModelConfig(), None, 9)


def test_every_setting_has_a_meaning():
    assert [doc.key for doc in field_docs(RunConfig) if doc.meaning] == list(RunConfig().flat())


def test_help_shows_meanings_choices_and_the_default_presets_values(tiny_preset, capsys):
    for cls, preset in ((Ask, None), (RunConfig, "tiny")):
        with pytest.raises(SystemExit, match="0"):
            parse(cls, ["--help"], default_config=preset)
    shown = capsys.readouterr().out
    for part in ("--prompt  (required)", "100% as typed", "one of float32, bfloat16", "hidden_dim  (default: 64)"):
        assert part in shown


def test_help_does_not_import_jax():
    script = "import sys; sys.modules['jax'] = None; import zoo.cli.errors, zoo.cli.parse as p, zoo.config as c\n"
    done = subprocess.run([sys.executable, "-c", script + "p.parse(c.RunConfig)", "-h"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "--model.moe.backend" in done.stdout
