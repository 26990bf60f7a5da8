"""The token cache: each source is tokenised once, into a folder named by its content and its tokenizer."""

import hashlib
import json
import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from jaxtyping import UInt

from zoo.data.encoding import Frame, encode, flags, token_dtype
from zoo.data.passages import PassageCutter
from zoo.data.sources import file_format, find_files, read_documents
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.files import cache_dir

FORMAT = 1
"""Raise it whenever the same files would be stored differently."""

log = logging.getLogger("zoo")


class Tokenized(NamedTuple):
    """One source in the cache."""

    tokens: UInt[np.ndarray, " N"]
    """Memory-mapped, with `encoding.flags` in the high bits."""
    passages: Path
    digest: str
    """A hash of the tokens alone. Run folders store it, so it must not follow what else the cache keeps."""
    largest_id: int
    text_bytes: int
    chat_length: int
    """The mean tokens in a chat; 0 without any."""


def tokenize(source: str | None, field: str, tokenizer: Tokenizer, frame: Frame) -> Tokenized:
    """The tokens of a source, from the cache if they are there and intact."""
    files = find_files(source)
    root = cache_dir()
    try:
        stamps = _stamps(files)
        recipe = [tokenizer.fingerprint, field, frame, [(file_format(path), _digest(path)) for path in files]]
    except OSError as error:
        raise ZooError(f"cannot read {error.filename} ({error.strerror}): make it readable, or leave it out") from error
    entry = root / f"tokens-v{FORMAT}" / xxhash.xxh3_128_hexdigest(json.dumps(recipe).encode())
    if cached := _open(entry, tokenizer):
        return cached

    import filelock  # slow to import, and a warm start takes no lock

    name, partial = source or "the built-in corpus", entry.with_suffix(".partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry.with_suffix(".lock")):
            if cached := _open(entry, tokenizer):  # another process built it while this one waited
                return cached
            if entry.exists():
                log.warning("The token cache %s is damaged: tokenising %s again.", entry, name)
                shutil.rmtree(entry)
            try:
                _write(partial, name, files, field, tokenizer, frame)
                if _stamps(files) != stamps:
                    raise ZooError(f"{name} changed while it was being read: run again once it is complete")
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return _map(entry, tokenizer)
    except OSError as error:
        raise ZooError(
            f"cannot write the token cache in {root} ({error.strerror}): make room there, or set ZOO_CACHE_DIR"
        ) from error


def _write(folder: Path, name: str, files: list[Path], field: str, tokenizer: Tokenizer, frame: Frame) -> None:
    from tqdm import tqdm  # slow to import

    folder.mkdir(exist_ok=True)
    cutter, hasher = PassageCutter(token_dtype(tokenizer)), xxhash.xxh3_128()
    length = largest_id = text_bytes = chats = chat_tokens = 0
    size = sum(path.stat().st_size for path in files)
    with (
        tqdm(desc="Tokenising", total=size, unit="B", unit_scale=True, delay=1, mininterval=1, leave=False) as progress,
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "passages.bin").open("wb") as passages,
    ):
        for block in encode(read_documents(files, field, progress.update), tokenizer, frame):
            tokens.write(block.tokens.data)
            hasher.update(block.tokens.data)
            passages.write(cutter.add(block).tobytes())
            length += len(block.tokens)
            largest_id, text_bytes = max(largest_id, block.largest_id), text_bytes + block.text_bytes
            if block.is_chat:
                chats += int((block.tokens >= flags(block.tokens.dtype)[0]).sum())
                chat_tokens += len(block.tokens)
        passages.write(cutter.finish().tobytes())
    if length < 2:
        raise ZooError(f"{name} is empty: give a file, folder or glob that holds text")
    # No fsync: whatever a power cut loses fails the checksum, and is made again.
    summary = {"digest": hasher.hexdigest(), "largest_id": largest_id, "text_bytes": text_bytes}
    summary["chat_length"] = chat_tokens // max(chats, 1)
    (folder / "summary.json").write_text(json.dumps(summary | {"checksum": _checksum(folder, summary)}))


def _open(entry: Path, tokenizer: Tokenizer) -> Tokenized | None:
    """The entry, unless it is absent or damaged."""
    try:
        cached = _map(entry, tokenizer)
        return cached if cached.digest == _digest(entry / "tokens.bin") else None
    except (OSError, ValueError, TypeError):
        return None


def _map(entry: Path, tokenizer: Tokenizer) -> Tokenized:
    summary = dict(json.loads((entry / "summary.json").read_bytes()))
    if summary.pop("checksum", None) != _checksum(entry, summary):
        raise ValueError(f"{entry} fails its checksum")
    tokens = np.asarray(np.memmap(entry / "tokens.bin", token_dtype(tokenizer), mode="r"))
    return Tokenized(tokens, entry / "passages.bin", **summary)


def _checksum(folder: Path, summary: dict) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([_digest(folder / "passages.bin"), summary]).encode())


def _digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # pyright: ignore[reportArgumentType]


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
