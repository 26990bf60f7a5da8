"""Load and upcycle real checkpoints beside transformers, and write docs/results/pretrained.json.

    python benchmarks/pretrained.py load upcycle

It needs the `peers` extra and about 10 GB of memory. Each model is opened in a process of its own.
"""

import argparse
import json
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
GRANITE, SMOL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M"
PROMPT = "A mixture of experts sends each token to a few of its many small networks, so that"
UPCYCLE = (
    f"--init {SMOL} --model.moe.num_experts 4 --model.moe.top_k 2 --model.moe.expert_dim 768 --optimizer.name adamw "
    "--optimizer.learning_rate 1e-4 --trainer.steps 8 --trainer.batch_size 2 --trainer.eval_batches 4"
)


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def open_model(side: str, source: str, dtype: str) -> tuple[dict[str, Any], np.ndarray]:
    """CPU seconds to load, imports aside; peak memory through one forward pass; and that pass's logits."""
    if side == "zoo":
        import jax

        from zoo import load, load_tokenizer

        start, model = time.process_time(), load(source, dtype)
        seconds, weights = time.process_time() - start, sum(array.nbytes for array in jax.tree.leaves(model))
        logits = np.asarray(model(np.array([load_tokenizer(source).encode(PROMPT)])))
    else:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        start, model = time.process_time(), AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        seconds, weights = time.process_time() - start, model.get_memory_footprint()
        inputs = AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt")
        logits = model.requires_grad_(False)(**inputs).logits.float().numpy()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row = {"side": side, "dtype": dtype, "load_cpu_s": seconds, "weight_bytes": weights, "peak_bytes": peak}
    return row, logits


def relative_error(logits: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(logits - expected).max() / np.abs(expected).max())


def measure_load() -> dict[str, Any]:
    """Errors are against transformers in float32."""
    cases = [(side, GRANITE, dtype) for side in ("transformers", "zoo") for dtype in ("float32", "bfloat16")]
    results = [apart(open_model, *case) for case in cases]
    rows = [row | {"logit_error": relative_error(logits, results[0][1])} for row, logits in results]
    return {"model": GRANITE, "rows": rows}


def starting_losses(argv: list[str]) -> dict[str, float]:
    """The validation loss of the dense model, and of the run's weights before its first step."""
    import zoo
    from zoo.cli.parse import parse
    from zoo.config import RunConfig
    from zoo.data.corpus import open_corpus
    from zoo.inference import score
    from zoo.training.resolve import resolve

    run = resolve(*parse(RunConfig, argv, default_config="moe"))
    trainer = run.config.trainer
    corpus = open_corpus(run.config.data, run.tokenizer, run.config.model.vocab_size or 0, trainer.batch_size)
    batches = list(corpus.validation_batches(trainer.eval_batches, slice(trainer.batch_size)))
    return {"dense_loss": score(zoo.load(SMOL), batches).loss, "upcycled_loss": score(run.first_model(), batches).loss}


def measure_upcycle() -> dict[str, Any]:
    """The text is this package's source, which the model has not seen."""
    with tempfile.TemporaryDirectory() as scratch:
        run, out = f"{scratch}/run", f"{scratch}/out"
        argv = [*UPCYCLE.split(), "--run_dir", run, "--data.train", f"{scratch}/text.txt"]
        Path(argv[-1]).write_bytes(b"\n".join(path.read_bytes() for path in sorted(ROOT.glob("zoo/**/*.py"))))
        results = {"flags": UPCYCLE} | apart(starting_losses, argv)
        subprocess.run([sys.executable, "-m", "zoo.train", *argv], check=True)
        subprocess.run([sys.executable, "-m", "zoo.export", "--model", run, "--out", out], check=True)
        ours, theirs = (apart(open_model, *case, "float32")[1] for case in (("zoo", run), ("transformers", out)))
        return results | {
            "trained_loss": json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])["val_loss"],
            "exported_as": json.loads(Path(out, "config.json").read_text())["model_type"],
            "export_logit_error": relative_error(ours, theirs),
        }


def main() -> None:
    from zoo.benchmarking.layer import describe_machine

    measures = {"load": measure_load, "upcycle": measure_upcycle}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=measures)
    parser.add_argument("--out", type=Path, default=ROOT / "docs/results/pretrained.json")
    args = parser.parse_args()
    results = {part: measures[part]() for part in args.parts}
    earlier = json.loads(args.out.read_text()) if args.out.exists() else {}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(earlier | {"machine": describe_machine()} | results, indent=1) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
