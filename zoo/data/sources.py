"""Finding a source's files, and reading their documents as a stream."""

import functools
import glob
import io
import json
import os
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from zoo.errors import ZooError

RECORD_LIMIT = 64 * 2**20
"""The most characters in one line of JSONL."""

_BLOCK = 2**20
_CODECS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_LAYOUTS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet", ".pq": "parquet"}
_NOT_LIBRARY = ("test", "idle_test", "site-packages", "dist-packages", "config-", "_sysconfigdata")


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    place: str
    """The file and line, for an error."""


Document = str | Iterator[str] | Conversation
"""A record's text, a plain file's text in blocks, or a chat."""


def find_files(source: str | None) -> list[Path]:
    """The files of a file, folder or glob, in order of name. None is this Python's standard library."""
    if source is None:
        files = _walk(Path(sysconfig.get_path("stdlib")), skip=_NOT_LIBRARY)
        return [path for path in files if path.suffix == ".py"]
    pattern = os.path.expanduser(source)
    # A name that exists is no pattern, whatever brackets it holds.
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    files = {file for path in map(Path, matches) for file in (_walk(path) if path.is_dir() else [path])}
    if broken := [file for file in files if not file.exists()]:
        raise ZooError(f"{min(broken)} is a link to nothing: restore what it points to, or delete it")
    if not (files := sorted(filter(Path.is_file, files))):
        raise ZooError(f"there is no file at {source!r}: give a text, JSONL or Parquet file, a folder or a glob")
    return files


def file_format(path: Path) -> tuple[str, str | None]:
    """The layout and the compression that a file's name declares."""
    codec = _CODECS.get(path.suffix.lower())
    return _LAYOUTS.get(Path(path.stem if codec else path).suffix.lower(), "text"), codec


def read_documents(files: list[Path], field: str, advance: Callable[[int], object]) -> Iterator[Document]:
    """Every document of `files`. `advance` is told the number of bytes of each read from the disk."""
    for path in files:
        if file_format(path)[0] == "text":
            yield _read(path, field, advance)
        else:
            yield from _read(path, field, advance)


def _walk(folder: Path, skip: tuple[str, ...] = ()) -> list[Path]:
    skip = (".", "__pycache__", *skip)
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        if "run.json" in names and "tokenizer" in folders:  # a run folder, which may well lie beside the text
            folders.clear()
            continue
        # A link back up the tree would repeat every file.
        seen.add(Path(parent).resolve())
        folders[:] = sorted(n for n in folders if not n.startswith(skip) and Path(parent, n).resolve() not in seen)
        files += [os.path.join(parent, name) for name in names if not name.startswith(skip)]
    return [Path(file) for file in sorted(files)]


def _refuse_folder(error: OSError) -> None:
    raise ZooError(f"cannot list {error.filename} ({error.strerror}): make it readable, or leave it out with a glob")


def _read(path: Path, field: str, advance: Callable[[int], object]) -> Iterator[Any]:
    """A plain file's blocks of text, or a record file's documents."""
    layout, codec = file_format(path)
    try:
        with path.open("rb") as file:
            if layout == "parquet":
                items = _documents(_parquet_records(path, field, advance), field, f"{path}, row")
            else:
                text = io.TextIOWrapper(_decompressed(file, codec) if codec else file, encoding="utf-8-sig")
                blocks = iter(functools.partial(text.read, _BLOCK), "")
                items = blocks if layout == "text" else _documents(_jsonl_records(text, path), field, f"{path}, line")
            position = 0
            for item in items:
                previous, position = position, file.tell()
                advance(position - previous)
                yield item
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 5]
        raise ZooError(f"{path} is not UTF-8 (near {near!r}): convert it with iconv, or leave it out") from error
    except ZooError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:  # pyarrow's errors derive from these
        cause = " ".join(str(error).split())
        raise ZooError(f"cannot read {path} as {codec or layout} ({cause}): replace it, or leave it out") from error


def _decompressed(file: io.BufferedReader, codec: str) -> Any:
    import pyarrow  # slow to import

    return pyarrow.CompressedInputStream(file, codec)


def _jsonl_records(text: io.TextIOWrapper, path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(functools.partial(text.readline, RECORD_LIMIT + 1), ""), 1):
        if len(line) > RECORD_LIMIT and not line.endswith("\n"):
            raise ZooError(
                f"{path}, line {number} is over the limit of {RECORD_LIMIT:,} characters: "
                "split the record, or store it as a plain-text file"
            )
        if line.isspace():
            continue
        try:
            # Files joined by `cat` keep a BOM at the start of each.
            record = json.loads(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise ZooError(f"{path}, line {number} is not JSON ({cause}): write one whole object per line") from error
        yield number, record


def _parquet_records(path: Path, field: str, advance: Callable[[int], object]) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet  # slow to import

    with path.open("rb") as file, pyarrow.parquet.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False) as table:
        names = table.schema_arrow.names
        # With neither column, reading them all lets the first row's error list them.
        columns = [name for name in (field, "messages") if name in names] or names
        row_bytes = path.stat().st_size / max(table.metadata.num_rows, 1)
        number = 1
        for batch in table.iter_batches(256, columns=columns, use_threads=False):
            yield from enumerate(batch.to_pylist(), number)
            number += len(batch)
            advance(int(len(batch) * row_bytes))


def _documents(records: Iterator[tuple[int, Any]], field: str, unit: str) -> Iterator[str | Conversation]:
    for number, record in records:
        if not isinstance(record, dict):
            raise ZooError(f'{unit} {number} is not an object: write each record as {{"{field}": "..."}}')
        name = "messages" if record.get(field) is None and "messages" in record else field
        if name not in record:
            fields = ", ".join(map(repr, record)) or "none"
            raise ZooError(f"{unit} {number} has no field {field!r}: set data.text_field to one of its own ({fields})")
        value = record[name]
        if isinstance(value, list):
            yield _conversation(value, f"{unit} {number}")
        elif not isinstance(value, str):
            raise ZooError(f"{unit} {number}: {name!r} is {value!r:.40}: give a string or a list of chat messages")
        elif value:
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise ZooError(f"{unit} {number} holds half a character, {value[error.start]!r}: remove it") from error
            yield value


def _conversation(given: list[Any], place: str) -> Conversation:
    messages = []
    for each in given:
        # Parquet gives every message every key, and templates print a null as "None".
        message = {key: value for key, value in each.items() if value is not None} if isinstance(each, dict) else {}
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if "role" not in message or not isinstance(content, str):
            raise ZooError(f"{place} has the message {each!r:.60}: give each message a 'role' and a text 'content'")
        messages.append(message | {"content": content})
    return Conversation(messages, place)
