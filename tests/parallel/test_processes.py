"""Two real processes, on loopback."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import zoo
from tests.parallel.runs import curve, on_one_device, tiny, whole_run
from zoo.config import DistributedConfig
from zoo.config_file import dump_config
from zoo.training.processes import join_cluster

TIMEOUT_S = 15
# The train command, but it sends itself a signal on reaching for batch 14, once checkpoint 10 is complete.
INTERRUPTED = """
import itertools, os, pathlib, time
import zoo.train
from zoo.data.corpus import Corpus

def train_batches(*args, batches=Corpus.train_batches):
    assert args[-1] == slice(6, 12), "this process reads only its own rows"
    stream = batches(*args)
    yield from itertools.islice(stream, 13)
    while not pathlib.Path("run/checkpoints/10").exists():
        time.sleep(0.05)
    os.kill(os.getpid(), {signal})
    yield from stream

Corpus.train_batches = train_batches
zoo.train.main()
"""


@contextlib.contextmanager
def launch(folder, second=("-m", "zoo.train"), devices=1):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = f"--config tiny.yaml --distributed.coordinator 127.0.0.1:{port} --distributed.num_processes 2"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    env |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    with contextlib.ExitStack() as stack:
        processes = []
        for number, program in enumerate([("-m", "zoo.train"), second]):
            log = stack.enter_context((folder / f"{number}.log").open("w"))
            command = [sys.executable, *program, *options.split(), "--distributed.process_id", str(number)]
            processes.append(
                stack.enter_context(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
            )
            stack.callback(processes[-1].kill)
        yield processes


def logs(folder):
    return [(folder / f"{number}.log").read_text() for number in range(2)]


def logged_curve(folder):
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return np.array([(line["loss"], line["grad_norm"]) for line in lines])


def prepare(folder):
    """Write the config, and return the one-device curve."""
    config = tiny({"run_dir": "run", "mesh.expert": 2, "distributed.timeout_s": TIMEOUT_S})
    (folder / "tiny.yaml").write_text(dump_config(config))
    return curve(whole_run(on_one_device(tiny()), 1, 1)[1])


def test_sigterm_to_one_process_stops_both_after_a_checkpoint_of_the_one_device_run(tmp_path):
    expected = prepare(tmp_path)
    with launch(tmp_path, ("-c", INTERRUPTED.format(signal=int(signal.SIGTERM)))) as processes:
        assert [process.wait(300) for process in processes] == [128 + signal.SIGTERM] * 2, logs(tmp_path)
    actual = logged_curve(tmp_path)
    assert 14 <= len(actual) < 20 and (tmp_path / f"run/checkpoints/{len(actual)}").is_dir()
    np.testing.assert_allclose(actual, expected[: len(actual)], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_when_a_process_dies_the_other_exits_and_both_resume_on_the_one_device_curve(tmp_path):
    expected = prepare(tmp_path)
    with launch(tmp_path, ("-c", INTERRUPTED.format(signal=int(signal.SIGKILL))), devices=2) as (survivor, victim):
        assert victim.wait(300) == -signal.SIGKILL, logs(tmp_path)
        assert survivor.wait(2 * TIMEOUT_S) != 0
    # Either a collective fails, or one that waits is ended by JAX's heartbeat.
    assert re.search("error: lost touch with another process|stopped sending heartbeats", logs(tmp_path)[0])
    assert np.isfinite(zoo.load(tmp_path / "run").embedding).all()

    with launch(tmp_path, devices=2) as processes:
        assert [process.wait(300) for process in processes] == [0, 0], logs(tmp_path)
    first, second = logs(tmp_path)
    assert "after step 10" in first and "validation loss" in first and "validation loss" not in second
    np.testing.assert_allclose(logged_curve(tmp_path), expected, atol=1e-3, rtol=0)


def test_the_cluster_is_looked_for_only_when_asked_and_its_absence_is_one_line(monkeypatch):
    methods = []

    def initialize(coordinator, *_, cluster_detection_method, **__):
        methods.append(cluster_detection_method)
        if coordinator is None:
            raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    join_cluster(DistributedConfig())
    join_cluster(DistributedConfig("127.0.0.1:1", 2, 0))
    with pytest.raises(zoo.ZooError, match=r"found no cluster .* set distributed\.coordinator"):
        join_cluster(DistributedConfig(detect=True))
    assert methods == ["deactivate", None]
