"""The batches of a run, and of a text to be scored."""

import hashlib
import itertools
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zoo.config import DataConfig
from zoo.data import passages
from zoo.data.batch import Batch
from zoo.data.cache import Tokenized, tokenize
from zoo.data.encoding import Frame
from zoo.data.rows import Rows, Stream
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError

MOST_HELD_OUT = 2**20

log = logging.getLogger("zoo")


@dataclass(frozen=True)
class Corpus:
    """Training and validation rows. Open one with `open_corpus`."""

    train: Rows
    validation: Rows
    weights: tuple[float, ...]
    batch_size: int
    fingerprint: str
    """A hash of the tokens and the tokenizer. Renaming or compressing a file does not change it."""

    def train_batches(self, seed: int, start_step: int, rows: slice) -> Iterator[Batch]:
        """`rows` of every batch from `start_step` (the first is 0) on. A batch depends on the seed and step alone."""
        from zoo.data.order import training_order  # Grain is slow to import, and only training shuffles

        parts = self.train.numbers if self.weights else [range(self.train.count)]
        order: Any = training_order(parts, self.weights or (1,), seed)
        places = range(self.batch_size)[rows]
        # No prefetching: a batch costs less than a thread would take from XLA.
        return (
            self.train.batch([order[step * self.batch_size + place] for place in places])
            for step in itertools.count(start_step)
        )

    def validation_batches(self, limit: int, rows: slice) -> Iterator[Batch]:
        """`rows` of at most `limit` batches, spread evenly over the held-out text."""
        return _spread(self.validation, min(self.validation.count, limit * self.batch_size), self.batch_size, rows)


class Text(NamedTuple):
    """A text to be scored."""

    batches: Iterator[Batch]
    num_batches: int
    num_bytes: int
    """The length in UTF-8 of what the counted targets stand for."""


def open_corpus(config: DataConfig, tokenizer: Tokenizer, vocab_size: int, batch_size: int) -> Corpus:
    """Tokenise what `config` names, unless it is cached, and set the validation text apart."""
    frame = Frame(tokenizer.opening_ids, [tokenizer.eos_id])
    sources = config.mixture or (config.train,)
    parts = [_tokenize(source, config.text_field, tokenizer, frame, vocab_size) for source in sources]
    if 2 * (chat_length := max(part.chat_length for part in parts)) > config.seq_len:
        log.warning(
            f"Chats average {chat_length} tokens, so rows of {config.seq_len} part many replies from their prompts: "
            f"raise data.seq_len to {4 * chat_length} or more."
        )
    if config.validation is None:
        held_parts, held = parts, _hold_out(parts, config)
        validation = [
            Stream(part.tokens, own["start"], own["start"] + own["length"])
            for part, own in zip(parts, held, strict=True)
        ]
    else:
        held_parts = [_tokenize(config.validation, config.text_field, tokenizer, frame, vocab_size)]
        held, validation = list(passages.read_passages(held_parts[0].passages)), [_whole(held_parts[0])]
    all_held = np.concatenate(held)
    train = [Stream(part.tokens, *passages.spans_without(part.passages, len(part.tokens), all_held)) for part in parts]

    removed = sum(len(part.tokens) - stream.length for part, stream in zip(parts, train, strict=True))
    if config.validation is not None and removed:
        log.warning("%s tokens of the training text are also in %s: not training on them.", removed, config.validation)
    rows = Rows(train, config.seq_len, pad_last=False)
    _require_a_batch(rows, train, [source or "the built-in corpus" for source in sources], config.seq_len, batch_size)
    identity = [tokenizer.fingerprint, [part.digest for part in (*parts, *held_parts)]]
    fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
    return Corpus(rows, Rows(validation, config.seq_len, pad_last=True), config.weights, batch_size, fingerprint)


def read_batches(
    path: str, tokenizer: Tokenizer, seq_len: int, batch_size: int, vocab_size: int, text_field: str = "text"
) -> Text:
    """Batches in which each token of the text at `path` is a counted target once, in order.

    A document's first token is predicted from BOS, or from the end token where the tokenizer adds no BOS.
    """
    part = _tokenize(path, text_field, tokenizer, Frame(tokenizer.opening_ids or [tokenizer.eos_id], []), vocab_size)
    rows = Rows([_whole(part)], seq_len, pad_last=True)
    return Text(_spread(rows, rows.count, batch_size, slice(None)), math.ceil(rows.count / batch_size), part.text_bytes)


def _tokenize(source: str | None, field: str, tokenizer: Tokenizer, frame: Frame, vocab_size: int) -> Tokenized:
    part = tokenize(source, field, tokenizer, frame)
    if part.largest_id >= vocab_size:
        raise ZooError(
            f"{source or 'the built-in corpus'} has the token id {part.largest_id}, past the model's vocabulary of "
            f"{vocab_size}: use the model's own tokenizer, or a vocabulary of {tokenizer.vocab_size}"
        )
    return part


def _hold_out(parts: list[Tokenized], config: DataConfig) -> list[passages.Passages]:
    """Each part's validation passages. One that several parts share goes to the first."""
    weights = config.weights or [len(part.tokens) for part in parts]
    held, taken = [], np.zeros(0, np.uint64)
    for part, weight in zip(parts, weights, strict=True):
        budget = min(config.validation_fraction * len(part.tokens), MOST_HELD_OUT * weight / sum(weights))
        chosen = passages.choose(part.passages, len(part.tokens), math.ceil(budget))
        held.append(chosen[~np.isin(chosen["hash"], taken)])
        taken = np.concatenate([taken, chosen["hash"]])
    return held


def _require_a_batch(rows: Rows, streams: list[Stream], names: list[str], seq_len: int, batch_size: int) -> None:
    remedy = "add text, or lower data.seq_len or trainer.batch_size"
    if rows.count < batch_size:
        raise ZooError(
            f"{', '.join(names)} is too small: {sum(stream.length for stream in streams):,} tokens are left beside the "
            f"validation text, and one batch of {batch_size} x {seq_len} takes {batch_size * seq_len + 1:,}: {remedy}"
        )
    for name, numbers in zip(names, rows.numbers, strict=True):
        if not numbers:
            raise ZooError(f"{name} is too small for one sequence of {seq_len} tokens: add text, or lower data.seq_len")


def _whole(part: Tokenized) -> Stream:
    return Stream(part.tokens, np.array([0]), np.array([len(part.tokens)]))


def _spread(source: Rows, count: int, batch_size: int, rows: slice) -> Iterator[Batch]:
    """`count` evenly spaced rows of `source`, then padding to the end of the batch."""
    for first in range(0, count, batch_size):
        yield source.batch([n * source.count // count for n in range(first, first + batch_size)[rows]])
