"""Packing: spans of cached tokens, laid end to end and cut into rows."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt

from zoo.data.batch import Batch
from zoo.data.encoding import flags


class Stream:
    """Spans of `tokens`, read as one sequence in which each span starts a document."""

    def __init__(
        self, tokens: UInt[np.ndarray, " N"], starts: Int[np.ndarray, " spans"], ends: Int[np.ndarray, " spans"]
    ) -> None:
        starts, ends = starts[starts < ends], ends[starts < ends]
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        self.tokens, self.length = tokens, int(offsets[-1])
        self.offsets, self.shifts = offsets[:-1], starts - offsets[:-1]


class Rows:
    """The rows of several streams, numbered through. A row's last target is the next row's first token."""

    def __init__(self, streams: Sequence[Stream], seq_len: int, pad_last: bool) -> None:
        self._streams, self._seq_len = streams, seq_len
        counts = [max(stream.length - 1 + pad_last * (seq_len - 1), 0) // seq_len for stream in streams]
        ends = np.cumsum(counts).tolist()
        self.numbers = [range(end - count, end) for end, count in zip(ends, counts, strict=True)]
        """The row numbers of each stream."""
        self.count: int = ends[-1]

    def batch(self, numbers: Sequence[int]) -> Batch:
        """These rows. A number that no row has gives a row of padding."""
        dtype = self._streams[0].tokens.dtype
        starts_document, uncounted = flags(dtype)
        stored = np.zeros((len(numbers), self._seq_len + 1), dtype)
        real, span_starts = np.zeros(stored.shape, bool), np.zeros(stored.shape, bool)
        for stream, own in zip(self._streams, self.numbers, strict=True):
            if places := [place for place, number in enumerate(numbers) if number in own]:
                rows = np.array([numbers[place] - own.start for place in places])
                positions = rows[:, None] * self._seq_len + np.arange(self._seq_len + 1)
                spans = stream.offsets.searchsorted(positions, "right") - 1
                stored[places] = stream.tokens.take(positions + stream.shifts[spans], mode="clip")
                real[places] = positions < stream.length
                span_starts[places] = positions == stream.offsets[spans]
        starts = span_starts | (stored >= starts_document)
        starts[:, 0] = True
        ids = (stored & (uncounted - 1)).astype(np.int32) * real
        counted = real & ~starts & (stored & uncounted == 0)
        segments = starts.cumsum(axis=1, dtype=np.int32) * real
        return Batch(ids[:, :-1].copy(), ids[:, 1:].copy(), counted[:, 1:].copy(), segments[:, :-1].copy())
