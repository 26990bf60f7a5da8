"""Documents to a stream of tokens, in parallel and in bounded memory."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt

from zoo.data.sources import Conversation, Document
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError

PIECE = 2**16
"""A long text is tokenised in pieces of about this many characters."""

_OVERLAP = 48
_WORD_END = re.compile(r"(?<=\w)\W")
_GROUP = 2**19 * min(os.cpu_count() or 1, 32)


class Frame(NamedTuple):
    """The ids that go before and after the text of each document."""

    opening: list[int]
    closing: list[int]


class Block(NamedTuple):
    """A stretch of the stream. A token's two highest bits are its `flags`."""

    tokens: UInt[np.ndarray, " N"]
    largest_id: int
    text_bytes: int
    is_chat: bool


class _Piece(NamedTuple):
    text: str
    first: bool
    last: bool
    overlap_chars: int = 0
    overlap_tokens: int = 0


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**14 else "<u4")


def flags(dtype: np.dtype) -> tuple[int, int]:
    """The bit of a token that starts a document, and the bit of one that the loss leaves out."""
    return 1 << (8 * dtype.itemsize - 1), 1 << (8 * dtype.itemsize - 2)


def encode(documents: Iterator[Document], tokenizer: Tokenizer, frame: Frame) -> Iterator[Block]:
    """The tokens of `documents`, in order."""
    # The library releases the GIL, so reading and writing overlap with it; a second group fills its idle cores.
    with ThreadPoolExecutor(2) as pool:
        running = deque()
        for group in _groups(_pieces(documents, tokenizer)):
            if isinstance(group[0], Conversation):
                running.append(pool.submit(_encode_chats, group, tokenizer))
            else:
                running.append(pool.submit(_encode_texts, group, tokenizer, frame))
            if len(running) > 2:
                yield running.popleft().result()
        for future in running:
            yield future.result()


def _pieces(documents: Iterator[Document], tokenizer: Tokenizer) -> Iterator[_Piece | Conversation]:
    for document in documents:
        if isinstance(document, Conversation):
            yield document
        elif isinstance(document, str) and len(document) < 2 * PIECE:
            yield _Piece(document, True, True)
        else:
            yield from _split(iter([document]) if isinstance(document, str) else document, tokenizer)


def _split(blocks: Iterator[str], tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Pieces that tokenise as the whole does. Each repeats the end of the last, so that it is not taken for a start."""
    text, first, overlap = "", True, (0, 0)
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start >= 2 * PIECE:
            cut, overlap_tokens = _cut(text, start + PIECE, tokenizer)
            yield _Piece(text[start:cut], first, False, *overlap)
            first, overlap = False, (_OVERLAP if overlap_tokens else 0, overlap_tokens)
            start = cut - overlap[0]
        text = text[start:]
    if text:
        yield _Piece(text, first, True, *overlap)


def _cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """A place just after `near` that no token crosses, and the number of tokens in the overlap before it."""
    word_ends = (match.start() for match in _WORD_END.finditer(text, near, near + PIECE // 2))
    for cut in itertools.chain(itertools.islice(word_ends, 32), range(near, near + 32)):
        [before] = tokenizer.encode_batch([text[cut - _OVERLAP : cut]])
        [across] = tokenizer.encode_batch([text[cut - _OVERLAP : cut + _OVERLAP]])
        if np.array_equal(before, across[: len(before)]):
            return cut, len(before)
    return near, 0


def _groups(pieces: Iterator[_Piece | Conversation]) -> Iterator[list[Any]]:
    """Lists of one kind of piece, each enough to occupy every core."""
    for _, run in itertools.groupby(pieces, type):
        group, size = [], 0
        for piece in run:
            group.append(piece)
            size += len(piece.text) + 64 if isinstance(piece, _Piece) else 4096 * len(piece.messages)
            if size >= _GROUP:
                yield group
                group, size = [], 0
        if group:
            yield group


def _encode_texts(pieces: list[_Piece], tokenizer: Tokenizer, frame: Frame) -> Block:
    dtype = token_dtype(tokenizer)
    opening, closing = np.array(frame.opening, dtype), np.array(frame.closing, dtype)
    parts, starts, length, text_bytes = [], [], 0, 0
    for piece, ids in zip(pieces, tokenizer.encode_batch([piece.text for piece in pieces]), strict=True):
        if piece.first:
            starts.append(length)
            parts.append(opening)
        parts.append(ids[piece.overlap_tokens :])
        if piece.last:
            parts.append(closing)
        length += piece.first * len(opening) + len(ids) - piece.overlap_tokens + piece.last * len(closing)
        text = piece.text
        text_bytes += len(text) - piece.overlap_chars if text.isascii() else len(text[piece.overlap_chars :].encode())
    tokens = np.concatenate(parts, dtype=dtype, casting="unsafe")
    largest_id = int(tokens.max(initial=0))
    tokens[[start for start in starts if start < length]] |= flags(dtype)[0]
    return Block(tokens, largest_id, text_bytes, is_chat=False)


def _encode_chats(conversations: list[Conversation], tokenizer: Tokenizer) -> Block:
    dtype = token_dtype(tokenizer)
    starts_document, uncounted = flags(dtype)
    parts, largest_id, text_bytes = [], 0, 0
    for messages, place in conversations:
        try:
            ids, written = tokenizer.encode_replies(messages)
        except ZooError as error:
            raise ZooError(f"{place}: {error}") from error
        largest_id = max(largest_id, int(ids.max(initial=0)))
        text_bytes += len(tokenizer.decode(n for n in ids[written].tolist() if n not in tokenizer.special_ids).encode())
        tokens = ids.astype(dtype)
        tokens[~written] |= uncounted
        tokens[:1] |= starts_document
        parts.append(tokens)
    return Block(np.concatenate(parts), largest_id, text_bytes, is_chat=True)
