"""The command in a process of its own, which can be killed, or starved of disk."""

import random
import shutil
import signal
import time

import psutil
import pytest

from tests.training.runs import assert_same_run, finish, start, weights


@pytest.fixture(scope="module")
def settings(text):
    return {"data.train": text, "trainer.steps": 120, "trainer.checkpoint_every": 10}


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("whole") / "run"
    done = finish(start(settings | {"run_dir": run_dir}))
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("Step 120: validation loss")
    assert "Backend fused" in done.stderr
    return run_dir


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, finish(process).stderr
        time.sleep(0.001)


def logged(run_dir):
    return (run_dir / "metrics.jsonl").read_text().count("\n") if (run_dir / "metrics.jsonl").exists() else 0


@pytest.mark.parametrize("kills", [2, pytest.param(7, marks=pytest.mark.slow)])
def test_killed_at_any_moment_a_run_ends_bit_identical(settings, whole, tmp_path, kills):
    run_dir, draw = tmp_path / "run", random.Random(kills)
    for number, step in enumerate(sorted(draw.sample(range(1, 90), kills))):
        process = start(settings | {"run_dir": run_dir})
        wait_for(lambda: logged(run_dir) >= step, process)  # noqa: B023
        if number % 2:
            wait_for(lambda: any(run_dir.glob("checkpoints/*tmp*")), process)
        time.sleep(0.02 * draw.random())
        process.kill()
        assert finish(process).returncode == -signal.SIGKILL
    assert finish(start(settings | {"run_dir": run_dir})).returncode == 0
    assert_same_run(run_dir, whole)


@pytest.mark.slow
def test_ctrl_c_saves_and_exits(settings, whole, tmp_path):
    process = start(settings | {"run_dir": tmp_path})
    wait_for(lambda: logged(tmp_path), process)
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert done.returncode == 130 and f"saved after step {logged(tmp_path)}." in done.stderr
    assert "Traceback" not in done.stderr
    assert finish(start(settings | {"run_dir": tmp_path})).returncode == 0
    assert_same_run(tmp_path, whole)


@pytest.mark.skipif(not psutil.LINUX, reason="it limits another process's file size")
def test_a_save_that_the_disk_refuses_is_one_line_and_loses_nothing(settings, whole, tmp_path):
    run_dir = shutil.copytree(whole, tmp_path / "run")
    (run_dir / "metrics.jsonl").write_text("")  # so that only the checkpoint is too large

    process = start(settings | {"run_dir": run_dir, "trainer.steps": 125})
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
    done = finish(process)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: saving step 125"), done.stderr
    assert "Traceback" not in done.stderr
    assert sorted(path.name for path in (run_dir / "checkpoints").iterdir()) == ["110", "120"]
    assert all((one == other).all() for one, other in zip(weights(run_dir), weights(whole), strict=True))
