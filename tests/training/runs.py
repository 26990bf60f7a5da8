"""A tiny run, in this process or as a command, and what it leaves behind."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import zoo
from zoo.config import RunConfig
from zoo.moe import unpack_experts

TINY = {
    "model.hidden_dim": 16,
    "model.num_layers": 2,
    "model.attention.num_heads": 2,
    "model.moe.num_experts": 4,
    "model.moe.top_k": 2,
    "model.moe.expert_dim": 8,
    "data.seq_len": 16,
    "optimizer.learning_rate": 0.02,
    "trainer.steps": 24,
    "trainer.batch_size": 8,
    "trainer.log_every": 1,
    "trainer.eval_batches": 1,
    "trainer.checkpoint_every": 8,
}
# About eight batches, so that the run goes into its third epoch.
TEXT = "".join(f"{n} times {n} is {n * n}.\n" for n in range(60))


def tiny(**settings):
    return RunConfig().updated(TINY | settings)


def start(settings):
    flags = [f"--{key}={value}" for key, value in (TINY | settings).items()]
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-m", "zoo.train", *flags], env=env, **pipes)


def finish(process):
    out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def lines(run_dir):
    return [json.loads(line) for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]


def curve(run_dir):
    return [(line["step"], line["loss"], line["grad_norm"]) for line in lines(run_dir)]


def weights(run_dir):
    return jax.device_get(jax.tree.leaves(unpack_experts(zoo.load(run_dir))))


def assert_same_run(run_dir, other):
    assert curve(run_dir) == curve(other)
    jax.tree.map(np.testing.assert_array_equal, weights(run_dir), weights(other))
