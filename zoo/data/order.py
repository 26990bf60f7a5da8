"""The order in which training reads its rows: an endless sequence, any element of which can be looked up."""

import functools
import sys
from collections.abc import Sequence

import grain
import numpy as np

_FEW_ROWS = 2**11


def training_order(parts: Sequence[range], weights: Sequence[float], seed: int) -> grain.MapDataset:
    """Row numbers from `parts`, interleaved by weight. Each part is shuffled afresh for each of its own epochs."""
    # Grain adds the epoch to the seed, so neighbouring seeds would share their epochs.
    seeds = np.random.SeedSequence(seed % 2**64).generate_state(len(parts)).tolist()
    return grain.MapDataset.mix([_epochs(*each) for each in zip(parts, seeds, strict=True)], weights)


def _epochs(rows: range, seed: int) -> grain.MapDataset:
    if len(rows) >= _FEW_ROWS:
        return grain.MapDataset.range(rows.start, rows.stop).shuffle(seed).repeat()
    # Grain's shuffle tries 65,536 / len(rows) indices for each that it gives: 15 ms a batch on a tiny corpus.
    epoch = functools.lru_cache(1)(lambda number: np.random.default_rng([seed, number]).permutation(len(rows)))
    return grain.MapDataset.range(sys.maxsize).map(lambda n: rows[epoch(n // len(rows))[n % len(rows)]])
