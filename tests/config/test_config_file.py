from dataclasses import dataclass

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from zoo.config import RunConfig, TrainerConfig
from zoo.config.section import Section
from zoo.config_file import dump_config, load_config
from zoo.errors import ZooError


@dataclass(frozen=True)
class Part(Section):
    name: str
    note: str | None = None
    weight: float = 1.0


@dataclass(frozen=True)
class Whole(Section):
    parts: tuple[Part, ...] = (Part("a"),)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "my.yaml"

    def load(content, cls=RunConfig):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(cls, path)

    return load


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(), st.floats(allow_nan=False, allow_infinity=False))
@example("None", 1e-6)
@example("007", 0.1)
@example("odd\udcff\x85name", 1e300)
def test_any_text_and_number_survive_the_round_trip(load, text, number):
    config = Whole((Part(text, text, number), Part("b")))
    assert load(dump_config(config), Whole) == config


def test_a_dumped_run_is_plain_yaml_and_loads_again(load):
    config = RunConfig().updated({"model.moe.router.balancing": "none", "model.attention.global_layers": (1, 3)})
    assert load(dump_config(config)) == config
    assert yaml.safe_load(dump_config(config))["model"]["moe"]["backend"] == "auto"


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "model:\n", "\ufeff"])
def test_an_empty_file_is_the_defaults(load, content):
    assert load(content) == RunConfig()


@pytest.mark.parametrize(
    "content",
    ["\ufefftrainer:\r\n  steps: 10\r\n", "trainer: {steps: 010}", "trainer.steps: 1e1", '{"trainer": {"steps": 10}}'],
)
def test_ordinary_spellings_mean_the_same(load, content):
    assert load(content) == RunConfig(trainer=TrainerConfig(steps=10))


@pytest.mark.parametrize("text", ["007", "no", "1.10", "2027-01-01", "12:30"])
def test_text_is_not_guessed_at(load, text):
    assert load(f"run_dir: {text}").run_dir == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trainer:\n  steps: 1\n  steps: 2", "trainer.steps is set twice, again at line 3"),
        ("trainer: {steps: 1}\ntrainer: {seed: 2}", "trainer is set twice"),
        ("trainer: {steps: 1}\ntrainer.steps: 2", "trainer.steps is set twice"),
        ("trainer:\n\tsteps: 1", "broken YAML at line 2"),
        ("run_dir: a\n---\nrun_dir: b", "broken YAML at line 2"),
        (b"run_dir: \xff", "not YAML text"),
        ("- a", "no config"),
        ("trainer: 5", "trainer is a section"),
        ("traner: {steps: 1}", r"did you mean trainer\?"),
        ("run_dir: null", "run_dir cannot be null"),
        ("trainer: {steps: true}", "whole number"),
        ("trainer: {steps: [1]}", "whole number"),
        ("optimizer: {learning_rate: .nan}", "finite"),
        ("model: !include other.yaml", "tags are not read"),
        ("<<: !include other.yaml", "tags are not read"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(load, content, message):
    with pytest.raises(ZooError, match=rf"my\.yaml: .*{message}") as caught:
        load(content)
    assert "\n" not in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ZooError, match=r"cannot read .*gone\.yaml"):
        load_config(RunConfig, tmp_path / "gone.yaml")
