"""How long the commands take to start, and how a step grows with ten times the tokens, experts or sequence length."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.benchmarking.layer import median_seconds
from zoo.config import RunConfig
from zoo.data.batch import Batch
from zoo.model import Transformer
from zoo.training.cost import count_parameters, flops_per_token
from zoo.training.step import compile_step, init_state

COMMANDS = ("train", "generate", "evaluate", "export", "bench", "report")
BASE = {"model.vocab_size": 257, "optimizer.name": "adamw", "trainer.batch_size": 8, "data.seq_len": 128}
BASE |= {"model.num_layers": 4, "model.moe.num_experts": 8}
CHANGES = {
    "base": {},
    "10× the tokens": {"trainer.batch_size": 80},
    "10× the experts": {"model.moe.num_experts": 80},
    "10× the sequence": {"data.seq_len": 1280},
    "6× the layers": {"model.num_layers": 24},
}


def help_seconds(command: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", f"zoo.{command}", "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def first_step_seconds(cache: Path, run_dir: Path) -> float:
    """From starting the default run until its first step is in `metrics.jsonl`."""
    flags = ["--run_dir", str(run_dir), "--trainer.log_every", "1"]
    env, metrics = os.environ | {"ZOO_CACHE_DIR": str(cache)}, run_dir / "metrics.jsonl"
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "zoo.train", *flags], env=env, stderr=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                raise SystemExit("the default run failed")
            time.sleep(0.02)
        process.kill()
    return time.perf_counter() - start


def measure_step(config: RunConfig) -> dict[str, float]:
    shape = config.trainer.batch_size, config.data.seq_len
    tokens = np.random.default_rng(0).integers(0, 256, shape, np.int32)
    batch = Batch(tokens, np.roll(tokens, -1, 1), np.ones(shape, bool), np.ones(shape, np.int32))
    args = jax.device_put((batch, np.float32(0), np.zeros(shape[0], bool)))
    state = jax.jit(partial(init_state, config))(Transformer.init(config.model, jax.random.key(0)))
    start = time.perf_counter()
    step = compile_step(config, state, *args)
    compile_s = time.perf_counter() - start

    def once() -> Any:
        nonlocal state
        state, metrics = step(state, *args)
        return metrics

    return {
        "flops": flops_per_token(state.model, shape[1]) * tokens.size,
        "parameters": count_parameters(state.model)[0],
        "compile_s": compile_s,
        "step_s": median_seconds(once, 2.0),
        "scratch_bytes": step.memory_analysis().temp_size_in_bytes,
    }


def measure_growth() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        cold, *warm = (first_step_seconds(Path(scratch, "cache"), Path(scratch, f"run{n}")) for n in range(3))
    return {
        "help_s": {command: help_seconds(command) for command in COMMANDS},
        "first_step_s": cold,
        "second_start_s": max(warm),
        "rows": [{"change": name} | measure_step(RunConfig().updated(BASE | more)) for name, more in CHANGES.items()],
    }
