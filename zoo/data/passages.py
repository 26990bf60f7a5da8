"""Passages, the unit that is held out for validation.

A passage is a short document, a chat, or a stretch of a long document. Its ends and its hash follow from its tokens
alone, so every copy of it, in any file and at any offset, is recognised and falls on the same side of the split.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash
from jaxtyping import Int, Shaped, UInt64

from zoo.data.encoding import Block, flags

PASSAGE = np.dtype([("start", "<i8"), ("length", "<i8"), ("hash", "<u8")])
Passages = Shaped[np.ndarray, "_"]

_SHORTEST = 512
_WINDOW_BYTES = 16
_ONE_IN = 1024


class PassageCutter:
    """Cuts a stream into passages as its blocks go by. Where the blocks end makes no difference."""

    def __init__(self, dtype: np.dtype) -> None:
        self._recent = np.zeros(_WINDOW_BYTES // dtype.itemsize - 1, dtype)
        self._hasher = xxhash.xxh3_64()
        self._start = self._length = self._last_mark = 0

    def add(self, block: Block) -> Passages:
        """The passages that end within `block`."""
        tokens = block.tokens
        starts_document = tokens >= flags(tokens.dtype)[0]
        marks = np.flatnonzero(starts_document if block.is_chat else starts_document | self._landmarks(block))
        gaps = np.diff(marks, prepend=self._last_mark - self._length)
        passages, done = [], 0
        for cut in marks[starts_document[marks] | (gaps >= _SHORTEST)].tolist():
            self._hasher.update(tokens[done:cut].data)
            if (end := self._length + cut) > self._start:
                passages.append((self._start, end - self._start, self._hasher.intdigest()))
            self._hasher.reset()
            self._start, done = end, cut
        self._hasher.update(tokens[done:].data)
        self._last_mark = self._length + int(marks[-1]) if len(marks) else self._last_mark
        self._length += len(tokens)
        return np.array(passages, PASSAGE)

    def finish(self) -> Passages:
        """The last passage."""
        return np.array([(self._start, self._length - self._start, self._hasher.intdigest())], PASSAGE)

    def _landmarks(self, block: Block) -> Shaped[np.ndarray, " N"]:
        """About one token in `_ONE_IN`, picked by a hash of the few tokens that end with it."""
        tokens = np.concatenate([self._recent, block.tokens])
        self._recent = tokens[len(block.tokens) :].copy()
        # Overlapping 64-bit words, a token apart: two of them cover the window.
        step = tokens.itemsize
        words = np.ndarray(len(block.tokens) + 8 // step, "<u8", tokens.data, strides=(step,))
        hashes = words[: len(block.tokens)] * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= words[8 // step :]
        hashes *= np.uint64(0xD6E8FEB86659FD93)
        return hashes < 2**64 // _ONE_IN


def read_passages(table: Path) -> Iterator[Passages]:
    """A table of passages, a part at a time."""
    with table.open("rb") as file:
        while len(passages := np.fromfile(file, PASSAGE, 2**16)):
            yield passages


def choose(table: Path, total: int, budget: int) -> Passages:
    """One each of the passages with the lowest hashes that, with all their copies, take `budget` of `total` tokens.

    The last is cut down to its end, so that even a corpus of one short passage can be split.
    """
    # Hashes are uniform, so those wanted lie under this bound, and only they need be in memory.
    bound = 4 * budget / total + 64 * PASSAGE.itemsize / table.stat().st_size
    while (low := _lowest(table, bound))["length"].sum() < budget and bound < 1:
        bound *= 4  # a corpus of many copies has few hashes, which may all lie high
    _, firsts, copies = np.unique(low["hash"], return_index=True, return_counts=True)
    chosen = low[firsts]
    excess = np.cumsum(chosen["length"] * copies) - budget
    if (last := int(np.searchsorted(excess, 0))) < len(chosen):
        # Two tokens are the fewest that hold a target.
        trim = max(min(math.floor(excess[last] / copies[last]), chosen["length"][last] - 2), 0)
        chosen["start"][last] += trim
        chosen["length"][last] -= trim
    return chosen[: last + 1]


def _lowest(table: Path, bound: float) -> Passages:
    return np.concatenate([each[each["hash"] / 2.0**64 <= bound] for each in read_passages(table)])


def spans_without(table: Path, total: int, held: Passages) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """The starts and ends of what is left of `total` tokens once every copy of the `held` passages is taken out."""
    hashes, lengths = _longest_by_hash(held)
    starts, ends = [np.zeros(1, np.int64)], []
    for passages in read_passages(table):
        nearest = np.searchsorted(hashes, passages["hash"]).clip(max=len(hashes) - 1)
        found = hashes[nearest] == passages["hash"]
        passage_ends = (passages["start"] + passages["length"])[found]
        ends.append(passage_ends - lengths[nearest[found]])
        starts.append(passage_ends)
    return np.concatenate(starts), np.concatenate([*ends, [total]])


def _longest_by_hash(passages: Passages) -> tuple[UInt64[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    longest_first = passages[np.argsort(-passages["length"])]
    hashes, firsts = np.unique(longest_first["hash"], return_index=True)
    return hashes, longest_first["length"][firsts]
