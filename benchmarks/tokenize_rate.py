"""Time the token cache against the `tokenizers` library's own batch rate, and report its peak memory.

    python benchmarks/tokenize_rate.py --megabytes 1000 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct

The corpus is this Python's standard library, repeated to size. The library is given its documents already in memory,
and is timed twice: encoding alone, and encoding and reading the ids out. `zoo` is timed from files on disk to an open
corpus. Each measurement has a process of its own.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from zoo.config import DataConfig
from zoo.data.corpus import open_corpus
from zoo.data.sources import find_files
from zoo.data.tokenizer import load_tokenizer

DOCUMENT_CHARS = 4000
LIBRARY_BATCH = 1000


def documents(megabytes: int) -> Iterator[str]:
    text = "".join(path.read_text("utf-8") for path in find_files(None))
    starts = itertools.cycle(range(0, len(text) - DOCUMENT_CHARS, DOCUMENT_CHARS))
    for start in itertools.islice(starts, megabytes * 10**6 // DOCUMENT_CHARS):
        yield text[start : start + DOCUMENT_CHARS]


def write_corpus(path: Path, megabytes: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        for text in documents(megabytes):
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)


def time_library(folder: Path, megabytes: int) -> tuple[float, float]:
    """Seconds to encode, and seconds to encode and take the ids, each by the version's fastest call."""
    library: Any = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    version_0 = tokenizers.__version__.startswith("0.")
    encode = library.encode_batch_fast if version_0 else library.compile().encode_batch
    texts, encoding_s, ids_s = documents(megabytes), 0.0, 0.0
    while batch := list(itertools.islice(texts, LIBRARY_BATCH)):
        start = time.perf_counter()
        encodings = encode(batch, add_special_tokens=False)
        encoded = time.perf_counter()
        ids = [each.ids if version_0 else np.from_dlpack(each.ids_dlpack) for each in encodings]
        del encodings, ids
        encoding_s, ids_s = encoding_s + encoded - start, ids_s + time.perf_counter() - start
    return encoding_s, ids_s


def time_zoo(folder: Path, path: Path) -> tuple[float, float, float]:
    """Seconds to tokenise, seconds to open the cache again, and the peak resident megabytes."""
    os.environ["ZOO_CACHE_DIR"] = str(folder / "cache")
    tokenizer = load_tokenizer(str(folder))
    times = [time.perf_counter()]
    for _ in range(2):
        open_corpus(DataConfig(train=str(path)), tokenizer, tokenizer.vocab_size, batch_size=16)
        times.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return times[1] - times[0], times[2] - times[1], peak / 1e6


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", choices=["txt", "jsonl"], default="jsonl")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name), Path(name, f"corpus.{args.format}")
        load_tokenizer(args.tokenizer).save(folder)
        # A child's peak memory starts from its parent's, so the parent stays small.
        alone(write_corpus, path, args.megabytes)
        encoding_s, ids_s = alone(time_library, folder, args.megabytes)
        cold_s, warm_s, peak = alone(time_zoo, folder, path)
    result = {
        "library_encode_mb_per_s": args.megabytes / encoding_s,
        "library_with_ids_mb_per_s": args.megabytes / ids_s,
        "zoo_mb_per_s": args.megabytes / cold_s,
        "share_of_encode": encoding_s / cold_s,
        "share_of_with_ids": ids_s / cold_s,
        "reopen_s": warm_s,
        "peak_mb": peak,
    }
    setting = vars(args) | {"tokenizers": tokenizers.__version__, "cores": os.cpu_count()}
    print(json.dumps(setting | {name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
