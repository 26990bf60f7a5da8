"""Greedy generation with a pretrained model, beside transformers: decoding, prefill, memory and the first token.

    python benchmarks/decode.py --transformers PEERS/bin/python

Every side runs in its own process on all the cores, and they take turns. For Granite, they need 18 GB together.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from compare import RESULTS
from layer import Worker

from zoo.benchmarking.layer import describe_machine
from zoo.hub.weights import abstract_model
from zoo.training.source import open_source

WORKER = Path(__file__).parent / "workers" / "decode.py"
QUESTION = "Mixture-of-experts models are fast because"
PREFILL_TOKENS, NEW_TOKENS = 512, 16


class Side(Worker):
    """A library that holds the model in one dtype, and what has been measured of it."""

    def __init__(self, python: str, library: str, source: str, dtype: str, question: list[int]) -> None:
        began = time.time()
        self._process = subprocess.Popen(
            [python, WORKER, library, source, dtype], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.library, self.dtype, self.last = library, dtype, self.ask(question, 1)
        self.first_token_s = self.last["times"][0] - began
        self.rates: dict[str, list[float]] = {"decode": [], "prefill": [], "decode_after_prefill": []}

    def run(self, prompt: list[int], rate: str) -> list[int]:
        self.last = self.ask(prompt, NEW_TOKENS)
        times = self.last["times"]
        self.rates[rate].append((len(times) - 1) / (times[-1] - times[0]))
        if rate == "decode_after_prefill":
            self.rates["prefill"].append(len(prompt) / (times[0] - self.last["start"]))
        print(self.library, self.dtype, {name: round(rates[-1], 1) for name, rates in self.rates.items() if rates})
        return self.last["tokens"]


def race(sides: list[Side], question: list[int], text: list[int], rounds: int) -> dict[str, dict[str, list[int]]]:
    """Time the sides in turn, and return what each wrote after each prompt."""
    written: dict[str, dict[str, list[int]]] = {f"{side.library} {side.dtype}": {} for side in sides}
    for side in sides:
        if side.library == "zoo":
            side.ask(text, 1)  # compiles the prefill
    for _ in range(rounds):
        for side, own in zip(sides, written.values(), strict=True):
            own["question"] = side.run(question, "decode")
            # A dtype whose prefill has lost to its own library's best by half is not timed at it again.
            best = max(max(other.rates["prefill"], default=0) for other in sides if other.library == side.library)
            if max(side.rates["prefill"], default=best) >= best / 2:
                own["text"] = side.run(text, "decode_after_prefill")
    return written


def compare(source: str, transformers: str, rounds: int) -> dict[str, Any]:
    opened = open_source(source)
    tokenizer = opened.tokenizer()
    assert tokenizer is not None
    question, text = tokenizer.encode(QUESTION), tokenizer.encode(argparse.__doc__ or "")[:PREFILL_TOKENS]
    assert len(text) == PREFILL_TOKENS

    # Only with float32 against float32 must the text be equal. That side runs alone, to leave memory for the others.
    with Side(sys.executable, "zoo", source, "float32", question) as exact:
        written = race([exact], question, text, 1)
    with Side(sys.executable, "zoo", source, "bfloat16", question) as uncached:
        pass
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(Side(sys.executable, "zoo", source, "bfloat16", question))
        peers = [
            stack.enter_context(Side(transformers, "transformers", source, dtype, question))
            for dtype in ("bfloat16", "float32")
        ]
        written |= race([ours, *peers], question, text, rounds)

    def row(side: Side) -> dict[str, Any]:
        weights = jax.tree.leaves(abstract_model(opened.config, side.dtype))
        return {
            "library": side.library,
            "dtype": side.dtype,
            **{f"{name}_tokens_per_s": statistics.median(rates) for name, rates in side.rates.items()},
            "first_token_s": side.first_token_s,
            "peak_bytes": side.last["peak_bytes"],
            "weight_bytes": sum(leaf.size * leaf.dtype.itemsize for leaf in weights),
            "rounds": side.rates,
            "continuation": tokenizer.decode(written[f"{side.library} {side.dtype}"]["question"]),
        }

    return {
        "versions": {side.library: side.last["versions"] for side in (ours, *peers)},
        "model": source,
        "prompt": QUESTION,
        "prefill_tokens": PREFILL_TOKENS,
        "new_tokens": NEW_TOKENS,
        "same_float32_text": written["zoo float32"] == written["transformers float32"],
        "speedup": {
            name: statistics.median(rates) / max(statistics.median(peer.rates[name]) for peer in peers)
            for name, rates in ours.rates.items()
        },
        "rows": [
            row(ours) | {"first_token_without_compile_cache_s": uncached.first_token_s},
            row(exact) | {"first_token_s": None, "first_token_without_compile_cache_s": exact.first_token_s},
            *map(row, peers),
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="already downloaded")
    parser.add_argument("--transformers", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON file")
    args = parser.parse_args()
    machine = describe_machine()
    with tempfile.TemporaryDirectory() as compiled:
        os.environ.update(JAX_COMPILATION_CACHE_DIR=compiled, HF_HUB_OFFLINE="1")
        results = {"machine": machine, "rounds": args.rounds} | compare(args.model, args.transformers, args.rounds)
    path = args.out / f"decode-jax{machine['jax']}.json"
    args.out.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {path}: {results['speedup']}")


if __name__ == "__main__":
    main()
