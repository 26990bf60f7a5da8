import json
import math
import shutil
import sys

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import zoo.evaluate
import zoo.generate
from tests.inference.cases import CONTEXT, VOCAB, full_logits, greedy, random_model, small
from zoo.data.tokenizer import load_tokenizer
from zoo.hub.export import export
from zoo.inference import stream_text

BYTES = load_tokenizer("bytes")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "model"
    unbiased = eqx.tree_at(
        lambda m: m.runs[0].mlp.router.selection_bias, random_model(small()), replace_fn=jnp.zeros_like
    )
    export(unbiased, folder, BYTES)
    return folder


@pytest.fixture(scope="module")
def model(exported):
    return zoo.load(exported)


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model")


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def run(command, **options):
        words = [word for key, value in ({"model": folder} | options).items() for word in (f"--{key}", str(value))]
        monkeypatch.setattr(command, "prepare_process", lambda: None)
        monkeypatch.setattr(sys, "argv", ["zoo", *words])
        try:
            command.main()
        except SystemExit as stop:
            out, error = capsys.readouterr()
            assert (stop.code, out, error.count("\n")) == (1, "", 1)
            return error
        return capsys.readouterr().out

    return run


def test_generate_prints_only_the_greedy_continuation(run, model):
    assert run(zoo.generate, prompt="007", max_new_tokens=9) == BYTES.decode(greedy(model, b"007", 9)) + "\n"


def test_generate_samples_as_the_function_does(run, model):
    options = {"max_new_tokens": 9, "temperature": 2.0, "top_k": 20, "top_p": 0.7, "seed": 5}
    assert run(zoo.generate, prompt="é", **options) == "".join(stream_text(model, BYTES, "é", **options)) + "\n"


@pytest.mark.parametrize("spelling", [lambda stop: stop, lambda stop: [256, stop]], ids=["one", "list"])
def test_generate_stops_at_the_models_own_stop_tokens(run, model, folder, spelling):
    tokens = greedy(model, b"abc", 9)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": spelling(tokens[4])}))
    assert run(zoo.generate, prompt="abc") == BYTES.decode(tokens[: tokens.index(tokens[4])]) + "\n"


def test_the_chat_template_applies_only_when_asked(run, model, folder):
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}{{ eos_token if add_generation_prompt }}")
    chat, plain = (BYTES.decode(greedy(model, ids, 6)) + "\n" for ids in ([*b"<hi", 256], b"hi"))
    assert chat != plain
    assert run(zoo.generate, prompt="hi", max_new_tokens=6, chat="true") == chat
    assert run(zoo.generate, prompt="hi", max_new_tokens=6) == plain


def test_a_chat_template_cannot_reach_python(run, folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}")
    assert "the chat template failed" in run(zoo.generate, prompt="hi", chat="true")


def test_bad_input_is_one_line_before_any_weight_is_read(run, folder, tmp_path):
    (folder / "model.safetensors").unlink()
    assert "33 tokens, past the model's context of 32" in run(zoo.generate, prompt="a" * 33)
    assert "top_p is 2" in run(zoo.generate, prompt="a", top_p=2)
    assert "seq_len is 33" in run(zoo.evaluate, data=__file__, seq_len=33)
    assert "absent.txt" in run(zoo.evaluate, data=tmp_path / "absent.txt")
    (tmp_path / "empty.txt").touch()
    assert "empty.txt" in run(zoo.evaluate, data=tmp_path / "empty.txt")


def test_a_model_without_a_tokenizer_needs_one_named(run, model, folder):
    (folder / "tokenizer.json").unlink()
    assert "--tokenizer" in run(zoo.generate, prompt="a")
    assert "--tokenizer" in run(zoo.evaluate, data=__file__)
    expected = BYTES.decode(greedy(model, b"a", 3)) + "\n"
    assert run(zoo.generate, prompt="a", max_new_tokens=3, tokenizer="bytes") == expected


def test_evaluate_scores_every_token_once_and_no_padding(run, model, tmp_path):
    text = "Grüße aus 東京.\n\n".encode() * 4
    (tmp_path / "text.txt").write_bytes(text)
    ids, nats = [VOCAB - 1, *text], 0.0
    for start in range(0, len(text), CONTEXT):
        *inputs, last = ids[start : start + CONTEXT + 1]
        logits = full_logits(model, [inputs], len(inputs) - 1)[0]
        nats -= (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[
            np.arange(len(inputs)), [*inputs[1:], last]
        ].sum()

    figures, table = run(zoo.evaluate, data=tmp_path / "text.txt", batch_size=2).split("\n\n")
    figures = {name: float(value) for name, value in (line.rsplit(None, 1) for line in figures.splitlines())}
    loss = nats / len(text)
    expected = {"tokens": len(text), "loss": loss, "perplexity": math.exp(loss), "bits per byte": loss / math.log(2)}
    assert figures == pytest.approx(expected, rel=1e-4)
    loads = np.loadtxt(table.splitlines()[1:])
    assert loads[:, 0].tolist() == [0, 1]
    assert loads[:, 3:].shape == (2, model.config.moe.num_experts)
    np.testing.assert_allclose(loads[:, 3:].sum(1), 100, atol=0.05 * model.config.moe.num_experts)
