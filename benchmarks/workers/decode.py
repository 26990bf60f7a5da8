"""One side of the decoding comparison: `decode.py LIBRARY MODEL DTYPE`.

A line of stdin is a prompt and a count, in JSON. A line of stdout holds the greedy tokens, and when they came.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

# It continues a prompt for so many tokens, and hands each one over as it comes.
Generate = Callable[[list[int], int, Callable[[Any], None]], None]


def load_zoo(source: str, dtype: str) -> Generate:
    from zoo.cli.process import prepare_process

    prepare_process()  # as zoo.generate does
    import zoo
    from zoo.inference import stream

    zoo.load_tokenizer(source)
    model = zoo.load(source, dtype)

    def generate(prompt: list[int], count: int, take: Callable[[Any], None]) -> None:
        for (token,) in stream(model, [prompt], max_new_tokens=count):
            take(token)

    return generate


def load_transformers(source: str, dtype: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging
    from transformers.generation.streamers import BaseStreamer

    logging.disable_progress_bar()
    AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)

    def generate(prompt: list[int], count: int, take: Callable[[Any], None]) -> None:
        class Streamer(BaseStreamer):
            def put(self, value: Any) -> None:
                if value.ndim == 1:  # the prompt comes first, as a matrix
                    take(value.item())

            def end(self) -> None:
                pass

        ids = torch.tensor([prompt])
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=Streamer(), **options)

    return generate


def timed(generate: Generate, prompt: list[int], count: int) -> dict[str, Any]:
    start, tokens, times = time.time(), [], []

    def take(token: int) -> None:
        tokens.append(token)
        times.append(time.time())

    generate(prompt, count, take)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"start": start, "tokens": tokens, "times": times, "peak_bytes": peak}


def main(library: str, source: str, dtype: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    generate = {"zoo": load_zoo, "transformers": load_transformers}[library](source, dtype)
    versions = {name: version(name) for name in (["jax"] if library == "zoo" else ["transformers", "torch"])}
    for line in sys.stdin:
        print(json.dumps(timed(generate, *json.loads(line)) | {"versions": versions}), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
