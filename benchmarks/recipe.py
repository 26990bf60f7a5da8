"""Wall time to a validation loss: the default recipe beside transformers' Qwen3-MoE with tuned AdamW."""

import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from training import run_transformers, run_zoo, save_batches

from zoo.config import RunConfig
from zoo.config_file import load_config
from zoo.data.corpus import open_corpus
from zoo.data.tokenizer import load_tokenizer
from zoo.hub.export import export
from zoo.model import Transformer

PEER_SECONDS, TRIAL_SECONDS = 300, 45
RATES = (0.00075, 0.0015, 0.003)
# More than transformers can take in its time on a few cores. It stops at the deadline.
MOST_STEPS = 20_000


def time_zoo(run_dir: Path, settings: dict[str, Any]) -> dict[str, Any]:
    with mock.patch.dict(os.environ, ZOO_CACHE_DIR=f"{run_dir}-empty-cache"):
        start = time.time()
        lines = run_zoo(run_dir, settings)
        seconds = time.time() - start
    row = {"seconds": seconds, "steps": lines[-1]["step"], "val_loss": lines[-1]["val_loss"]}
    row |= {"step_s": statistics.mean(line["step_s"] for line in lines), "imbalance": max(lines[-1]["imbalance"])}
    print("zoo", row, flush=True)
    return row | {"least_load": min(map(min, lines[-1]["expert_load"]))}


def compare_recipes(python: str, text: str | None) -> dict[str, Any]:
    """Both sides get the same architecture, batches and held-out text. Both clocks start with the process."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        first = time_zoo(folder / "run", {"data.train": text or "null"})
        steps = first["steps"] + int((PEER_SECONDS / 2 - first["seconds"]) / first["step_s"])
        ours = [first, time_zoo(folder / "longer", {"data.train": text or "null", "trainer.steps": steps})]

        config, tokenizer = load_config(RunConfig, folder / "run" / "config.yaml"), load_tokenizer("bytes")
        export(Transformer.init(config.model, jax.random.key(0)), folder / "model", tokenizer)
        corpus = open_corpus(config.data, tokenizer, tokenizer.vocab_size, config.trainer.batch_size)
        batches = itertools.islice(corpus.train_batches(config.trainer.seed, 0, slice(None)), MOST_STEPS)
        job = {
            "model": str(folder / "model"),
            "fresh": True,
            "experts": "grouped_mm",
            "balance_weight": 0.001,
            "batches": save_batches(folder / "batches.npy", batches),
            "validation": save_batches(
                folder / "held-out.npy", corpus.validation_batches(config.trainer.eval_batches, slice(None))
            ),
        }

        def peer(rate: float, seconds: float) -> dict[str, Any]:
            result = run_transformers(python, job | {"rate": rate, "deadline": time.time() + seconds})
            row = {"rate": rate, "seconds": seconds, "steps": len(result["losses"]), "val_loss": result["val_loss"]}
            print("transformers", row, flush=True)
            return row

        trials = [peer(rate, TRIAL_SECONDS) for rate in RATES]
        theirs = peer(min(trials, key=lambda trial: trial["val_loss"])["rate"], PEER_SECONDS)
    return {"text": Path(text).name if text else "built-in", "zoo": ours, "transformers": theirs, "trials": trials}
