import json
import logging
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.training.runs import TEXT, assert_same_run, curve, lines, tiny
from zoo import ZooError
from zoo.config import RunConfig
from zoo.config_file import load_config
from zoo.training import loop, train
from zoo.training.folder import RunFolder

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(scope="module")
def run(text):
    return lambda run_dir, **settings: train(tiny(**{"run_dir": str(run_dir), "data.train": text} | settings))


@pytest.fixture(scope="module")
def whole(one_device, run, tmp_path_factory):
    """The folder and the result of a run that nothing disturbed."""
    run_dir = tmp_path_factory.mktemp("whole") / "run"
    return run_dir, run(run_dir)


@pytest.fixture
def copy(whole, tmp_path):
    return Path(shutil.copytree(whole[0], tmp_path / "copy"))


def test_a_run_learns_and_fills_its_folder(whole):
    run_dir, result = whole
    log = lines(run_dir)
    assert [line["step"] for line in log] == list(range(1, 25))
    assert all(line.keys() >= {"loss", "grad_norm", "step_s", "tokens_per_s", "expert_load"} for line in log)
    assert log[0]["loss"] == pytest.approx(np.log(257), abs=0.5)
    assert log[-1]["val_loss"] < 4
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == ["16", "24"]
    assert (run_dir / "report.html").stat().st_size
    tokens = np.array([zoo.load_tokenizer(run_dir).encode("7 times 7")])
    np.testing.assert_array_equal(zoo.load(run_dir)(tokens), result.model(tokens))


def test_tensorboard_reads_the_same_scalars(whole):
    events = EventAccumulator(str(whole[0] / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [step[:2] for step in curve(whole[0])]


def test_a_signal_saves_and_the_run_resumes_in_its_third_epoch_whatever_was_evaluated(
    run, whole, tmp_path, monkeypatch
):
    def rate_and_signal(config, step, rate=loop.learning_rate):
        if step == 19:
            os.kill(os.getpid(), signal.SIGTERM)
        return rate(config, step)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", rate_and_signal)
        stopped = run(tmp_path / "run", **{"trainer.eval_every": 3})
    assert stopped.signal == signal.SIGTERM and 18 <= stopped.step < 24
    assert stopped.step * 8 * 16 > 2 * len(TEXT)
    assert (tmp_path / "run" / "checkpoints" / str(stopped.step)).is_dir()
    assert run(tmp_path / "run").signal is None
    assert_same_run(tmp_path / "run", whole[0])


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_continues(run, whole, copy, damage, caplog):
    largest = max((path for path in (copy / "checkpoints/24").rglob("*") if path.is_file()), key=os.path.getsize)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.unlink() if damage == "missing" else largest.write_bytes(content[: None if damage == "flipped" else 100])
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 25, "lo')
    run(copy)
    assert "checkpoint 24 is damaged" in caplog.text
    assert_same_run(copy, whole[0])


def test_another_backend_continues_the_run(run, whole, copy):
    shutil.rmtree(copy / "checkpoints/24")
    run(copy, **{"model.moe.backend": "sonic_xla_interleaved_w13"})
    np.testing.assert_allclose(curve(copy), curve(whole[0]), rtol=1e-4)


def test_more_steps_extend_the_run_and_its_config_reproduces_it(run, whole, copy, tmp_path, caplog):
    caplog.set_level(logging.INFO, "zoo")
    run(copy, **{"trainer.steps": 30})
    assert "after step 24 the learning rate" in caplog.text
    assert curve(copy)[:24] == curve(whole[0]) and len(curve(copy)) == 30
    train(load_config(RunConfig, copy / "config.yaml").updated({"run_dir": str(tmp_path / "again")}))
    assert_same_run(tmp_path / "again", copy)


def test_a_finished_run_trains_no_further(run, whole, copy):
    assert run(copy).metrics == lines(whole[0])[-1]
    assert lines(copy) == lines(whole[0])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("optimizer.learning_rate", 0.5),
        ("trainer.seed", 1),
        ("trainer.steps", 20),
        ("model.moe.top_k", 1),
        ("data.train", None),
    ],
)
def test_any_other_change_is_refused_by_name_and_touches_nothing(run, copy, tmp_path, key, value):
    (tmp_path / "other.txt").write_text(TEXT.replace("is", "IS"))
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    with pytest.raises(ZooError, match=key):
        run(copy, **{key: value or str(tmp_path / "other.txt")})
    assert {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()} == before


def test_two_runs_cannot_hold_one_folder(run, copy):
    with RunFolder(copy).locked(), pytest.raises(ZooError, match="another run is using"):
        run(copy)


def test_a_folder_of_other_files_is_left_alone(run, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(ZooError, match="has other files"):
        run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_a_newer_format_is_refused(copy):
    (copy / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ZooError, match=r"format 99.*upgrade zoo"):
        zoo.load(copy)


@pytest.mark.parametrize(("content", "cause"), [(None, "text.txt"), ("", "text.txt"), ("too short", "too small")])
def test_bad_data_leaves_no_run_folder(run, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "text.txt").write_text(content)
    with pytest.raises(ZooError, match=cause):
        run(tmp_path / "run", **{"data.train": str(tmp_path / "text.txt")})
    assert not (tmp_path / "run").exists()


def test_a_loss_that_is_not_finite_stops_the_run_at_its_step(run, tmp_path):
    with pytest.raises(ZooError, match=r"is (nan|inf) at step [23]\b"):
        run(tmp_path / "run", **{"optimizer.learning_rate": 1e30})
    assert not any((tmp_path / "run").glob("checkpoints/*"))


def test_a_run_that_fails_before_its_first_step_does_not_hold_the_folder(run, whole, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(loop, "compile_step", out_of_memory)
        run(tmp_path / "run", **{"trainer.batch_size": 16})
    run(tmp_path / "run")
    assert_same_run(tmp_path / "run", whole[0])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model.moe.matmul": "mosaic", "model.dtype": "bfloat16"}, "needs a Hopper GPU"),
        ({"run_dir": "gs://bucket/run"}, "on a file system"),
        ({"trainer.extended_at": [30], "trainer.extended_from": [30]}, "rising steps below 24"),
        ({"trainer.step": 3}, "trainer.steps"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_writes(text, tmp_path, monkeypatch, settings, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZooError, match=cause):
        train(tiny(**{"data.train": text}), settings)
    assert not any(tmp_path.iterdir())


def test_text_may_move_and_the_run_may_lie_beside_it(run, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.txt").write_text(TEXT)
    (tmp_path / "held.txt").write_text("61 times 61 is 3721.\n")
    settings = {"data.train": str(tmp_path / "data"), "trainer.steps": 2}
    run(tmp_path / "data/run", **settings, **{"data.validation": str(tmp_path / "held.txt")})
    moved = (tmp_path / "held.txt").rename(tmp_path / "moved.txt")
    assert run(tmp_path / "data/run", **settings, **{"data.validation": str(moved)}).step == 2


def test_an_evaluation_without_a_reply_to_score_loses_nothing(run, tmp_path, caplog):
    def chat(n):
        return {"messages": [{"role": "user", "content": f"{n} " * 900}, {"role": "assistant", "content": "yes"}]}

    (tmp_path / "chats.jsonl").write_text(json.dumps(chat(1)))
    (tmp_path / "held.jsonl").write_text(json.dumps(chat(2)))
    files = {"data.train": str(tmp_path / "chats.jsonl"), "data.validation": str(tmp_path / "held.jsonl")}
    assert "val_loss" not in run(tmp_path / "run", **files, **{"trainer.steps": 2}).metrics
    assert (tmp_path / "run/checkpoints/2").is_dir()
    assert "raise data.seq_len" in caplog.text


def test_a_fine_tune_is_the_same_run_only_with_the_same_settings_and_source_weights(copy, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"init": "copy", "data.train": text, "trainer.steps": 2, "trainer.batch_size": 8}
    settings |= {"trainer.eval_batches": 1, "model.moe.router.balance_weight": 0.5}
    train(RunConfig(run_dir="tuned"), settings | {"init_revision": "16"})
    recorded = load_config(RunConfig, "tuned/config.yaml")
    assert recorded.data.seq_len == 16  # the default is past the source's context
    train(recorded, {"run_dir": "again"})
    assert_same_run("again", "tuned")
    train(recorded, {"run_dir": "newest", "init_revision": None})
    assert load_config(RunConfig, "newest/config.yaml").init_revision == "24"
    assert curve("newest") != curve("tuned")

    shutil.rmtree(copy)
    assert train(RunConfig(run_dir="tuned"), settings).step == 2
    del settings["model.moe.router.balance_weight"]
    with pytest.raises(ZooError, match=r"balance_weight 0\.5, not 0\.03"):
        train(RunConfig(run_dir="tuned"), settings)
