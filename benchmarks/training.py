"""Whole training steps, and time to a validation loss, through `zoo.train` beside transformers' Qwen3-MoE."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo.config import DataConfig, ModelConfig
from zoo.data.batch import Batch
from zoo.data.corpus import open_corpus
from zoo.data.sources import find_files
from zoo.data.tokenizer import load_tokenizer
from zoo.hub.export import export
from zoo.model import Transformer

WORKER = Path(__file__).parent / "workers" / "qwen3.py"


class Size(NamedTuple):
    batch_size: int
    seq_len: int
    vocab_size: int
    hidden_dim: int
    num_layers: int
    expert_dim: int
    num_experts: int
    top_k: int


# Size, steps in a round, and whether the size was kept out of tuning.
SIZES = [
    (Size(16, 128, 257, 128, 4, 64, 16, 2), 30, False),
    (Size(8, 256, 4096, 256, 4, 128, 32, 4), 10, False),
    (Size(2, 1024, 32768, 512, 4, 256, 64, 8), 4, False),
    (Size(6, 200, 1000, 192, 6, 96, 12, 3), 16, True),
]


def export_qwen3(size: Size, folder: Path) -> None:
    """Seeded weights that both sides start from."""
    settings = {"vocab_size": size.vocab_size, "hidden_dim": size.hidden_dim, "num_layers": size.num_layers}
    settings |= {"moe.expert_dim": size.expert_dim, "moe.num_experts": size.num_experts, "moe.top_k": size.top_k}
    settings |= {"max_seq_len": size.seq_len, "attention.num_heads": 4, "attention.num_kv_heads": 2}
    export(Transformer.init(ModelConfig().updated(settings), jax.random.key(0)), folder, load_tokenizer("bytes"))


def save_batches(path: Path, batches: Iterable[Batch]) -> str:
    np.save(
        path, np.array([(batch.tokens, np.where(batch.counted, batch.targets, -100)) for batch in batches], np.int16)
    )
    return str(path)


def run_zoo(run_dir: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    flags = [f"--{key}={value}" for key, value in ({"run_dir": run_dir} | settings).items()]
    done = subprocess.run([sys.executable, "-m", "zoo.train", *flags], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def run_transformers(python: str, job: dict[str, Any]) -> dict[str, Any]:
    done = subprocess.run([python, WORKER, json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def compare_steps(python: str, rounds: int) -> dict[str, Any]:
    """Median seconds per step, from the same weights and batches. The two loss curves must agree."""
    rows = []
    for size, steps, held_out in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            folder, rate = Path(scratch), 3e-4
            export_qwen3(size, folder / "model")
            # One document, because transformers' attention is fastest without a mask for packed ones.
            (folder / "text.txt").write_bytes(b"".join(path.read_bytes() for path in find_files(None)[:40]))
            data = DataConfig(train=str(folder / "text.txt"), seq_len=size.seq_len)
            corpus = open_corpus(data, load_tokenizer("bytes"), size.vocab_size, size.batch_size)
            batches = save_batches(
                folder / "batches.npy", itertools.islice(corpus.train_batches(0, 0, slice(None)), steps)
            )
            job = {
                "model": str(folder / "model"),
                "fresh": False,
                "batches": batches,
                "rate": rate,
                "balance_weight": 0,
            }
            settings = {"init": folder / "model", "data.train": data.train, "data.seq_len": size.seq_len}
            settings |= {
                "optimizer.name": "adamw",
                "optimizer.learning_rate": rate,
                "optimizer.warmup": 0,
                "optimizer.decay": 0,
            }
            settings |= {"optimizer.beta1": 0.9, "optimizer.beta2": 0.95, "optimizer.weight_decay": 0.1}
            settings |= {"trainer.steps": steps, "trainer.batch_size": size.batch_size, "trainer.log_every": 1}
            settings |= {"trainer.eval_batches": 1, "model.moe.router.balancing": "none"}
            times: dict[str, list[float]] = {"zoo auto": [], "transformers grouped_mm": [], "transformers eager": []}
            for round_ in range(rounds):
                lines = run_zoo(folder / f"run{round_}", settings)
                times["zoo auto"] += [line["step_s"] for line in lines[1:]]
                # eager is several times slower at the larger sizes, so it gets one round at the smallest.
                for variant in ("grouped_mm", "eager") if round_ == 0 and size.num_experts <= 16 else ("grouped_mm",):
                    result = run_transformers(python, job | {"experts": variant})
                    times[f"transformers {variant}"] += result["step_s"][1:]
                    np.testing.assert_allclose([line["loss"] for line in lines], result["losses"], rtol=2e-3)
        seconds = {name: statistics.median(values) for name, values in times.items() if values}
        rows.append({"shape": size._asdict(), "held_out": held_out, "seconds": seconds})
        print(tuple(size), {name: round(value * 1e3, 1) for name, value in seconds.items()}, flush=True)
    return {"rows": rows}
