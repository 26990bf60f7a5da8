"""Text to token ids and back, by the `tokenizers` library."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import tokenizers
from jaxtyping import Bool, Integer

from zoo.data import chat
from zoo.data.tokenizer_files import TokenizerFiles, byte_files, read_files
from zoo.errors import ZooError

Messages = Sequence[Mapping[str, Any]]

# transformers 5 requires tokenizers 0.x, and an install without it gets 1.x, whose interface differs.
_VERSION_0 = tokenizers.__version__.startswith("0.")
# Some templates print today's date; a corpus must tokenise alike on every day.
_TRAINING_DATE = datetime(2025, 1, 1)


class Tokenizer:
    """A vocabulary, its end-of-document token and its chat template. Open one with `load_tokenizer`."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self._json = json.dumps(files.definition, ensure_ascii=False)
        library: Any = tokenizers.Tokenizer.from_str(self._json)
        self._library = library if _VERSION_0 else library.compile()
        self._is_bytes = files.definition == byte_files().definition
        self.vocab_size: int = max(self._library.get_vocab().values()) + 1
        self.eos_id: int = self._library.token_to_id(files.special_tokens["eos_token"])
        self.special_ids = frozenset(token["id"] for token in files.definition["added_tokens"] if token["special"])
        self.chat_template = files.chat_template
        """The model's own template; None where `encode_chat` uses the plain default."""
        framed, bare = self.encode("a"), self.encode_batch(["a"])[0].tolist()
        self.opening_ids = next((framed[:n] for n in range(len(framed)) if framed[n : n + len(bare)] == bare), [])
        """What `encode` puts before every text: a BOS token, or nothing."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the ids, wherever the files came from."""
        rest = json.dumps([self._files.special_tokens, self.chat_template], sort_keys=True)
        return hashlib.sha256((self._json + rest).encode()).hexdigest()[:32]

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with the special tokens that the tokenizer adds to every text."""
        data = _utf8(text)
        return list(data) if self._is_bytes else self._library.encode(text).ids

    def encode_batch(self, texts: list[str]) -> list[Integer[np.ndarray, "_"]]:
        """The ids of each text, with nothing added, on all cores."""
        if self._is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return self._encode_marked_up(texts)

    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """The ids of a conversation, as its chat template lays it out."""
        return self._encode_chats([(messages, add_generation_prompt)], datetime.now())[0].tolist()

    def encode_replies(self, messages: Messages) -> tuple[Integer[np.ndarray, " N"], Bool[np.ndarray, " N"]]:
        """The ids of a conversation to train on, and which of them the assistant wrote."""
        turns = [turn for turn, message in enumerate(messages) if turn and message["role"] == "assistant"]
        if not turns:
            raise ZooError("the conversation has no reply from the role 'assistant': add one, or remove the record")
        chats = [each for turn in turns for each in ((messages[:turn], True), (messages[: turn + 1], False))]
        encoded = self._encode_chats(chats, _TRAINING_DATE)
        ids = encoded[-1]
        written = np.zeros(len(ids), bool)
        for prompt, answered in zip(encoded[::2], encoded[1::2], strict=True):
            start, end = _shared_length(prompt, ids), _shared_length(answered, ids)
            # Some templates write a reply differently once another follows. It then runs to its closing token.
            if end < len(answered) and self.special_ids.isdisjoint(ids[start:end].tolist()):
                end = next((n + 1 for n in range(start, len(ids)) if ids[n] in self.special_ids), end)
            written[start:end] = True
        return ids, written

    def decode(self, ids: Iterable[SupportsIndex]) -> str:
        """The text of `ids`, special tokens included. Ids past the vocabulary have none."""
        return self._library.decode([n for n in map(int, ids) if n < self.vocab_size], skip_special_tokens=False)

    def stream(self, prompt_ids: Iterable[SupportsIndex] = ()) -> Callable[[int | None], str]:
        """A function from each next id to the text that it completes. None gives up what is still held back."""
        context, held = list(prompt_ids), []

        def step(token: int | None) -> str:
            nonlocal context, held
            held += [] if token is None else [token]
            # The ids before decide whether a token's leading space is kept.
            before, after = self.decode(context), self.decode(context + held)
            if after == before or (token is not None and after.endswith("\N{REPLACEMENT CHARACTER}")):
                return ""
            context, held = held, []
            return after[len(os.path.commonprefix([before, after])) :]  # noqa: RUF071

        return step

    def save(self, folder: str | os.PathLike) -> None:
        """Write the files that `load_tokenizer` and transformers' `AutoTokenizer` open."""
        settings = self._files.special_tokens | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "split_special_tokens": self._is_bytes,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "tokenizer.json").write_bytes(self._json.encode())
        Path(folder, "tokenizer_config.json").write_bytes(json.dumps(settings, indent=2).encode())
        Path(folder, "chat_template.jinja").unlink(missing_ok=True)
        if self.chat_template is not None:
            Path(folder, "chat_template.jinja").write_bytes(self.chat_template.encode())

    def _encode_marked_up(self, texts: list[str]) -> list[Integer[np.ndarray, "_"]]:
        """As `encode_batch`, but a special token's name always stands for the token."""
        encode = self._library.encode_batch_fast if _VERSION_0 else self._library.encode_batch
        try:
            encodings = encode(texts, add_special_tokens=False)
        except Exception as error:  # tokenizers 0.x raises nothing narrower
            raise ZooError(f"the tokenizer cannot encode the text ({error}): use another tokenizer") from error
        return [np.array(each.ids, np.uint32) if _VERSION_0 else np.from_dlpack(each.ids_dlpack) for each in encodings]

    def _encode_chats(self, chats: list[tuple[Messages, bool]], now: datetime) -> list[Integer[np.ndarray, "_"]]:
        template = self.chat_template or self.decode(self.opening_ids) + chat.DEFAULT_TEMPLATE
        variables = self._files.special_tokens | {"tools": None, "documents": None, "strftime_now": now.strftime}
        texts = [
            chat.render(template, variables | {"messages": messages, "add_generation_prompt": prompt})
            for messages, prompt in chats
        ]
        _utf8(texts[-1])
        return self._encode_marked_up(texts)


def load_tokenizer(spec: str) -> Tokenizer:
    """Open "bytes", a tokenizer.json, a folder that holds one, or a hub id."""
    try:
        return Tokenizer(byte_files() if spec == "bytes" else read_files(spec))
    except ZooError:
        raise
    except Exception as error:  # tokenizers 0.x raises nothing narrower
        cause = " ".join(str(error).split())[:200]
        raise ZooError(f"{spec} is not a readable tokenizer ({cause}): give a Hugging Face tokenizer.json") from error


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ZooError(f"the text is not valid Unicode at {text[error.start]!r}: give it as UTF-8") from error


def _shared_length(first: Integer[np.ndarray, "_"], second: Integer[np.ndarray, "_"]) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
