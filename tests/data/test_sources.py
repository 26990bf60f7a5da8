import bz2
import gzip
import json
import sysconfig
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.samples import jsonl, noise, write_text
from zoo.data import sources
from zoo.errors import ZooError

TEXTS = ["first\n\nlines\r\n", "é 日本 \u2028 \x85", "third"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def read(source, field="text"):
    documents = sources.read_documents(sources.find_files(str(source)), field, lambda _: None)
    return [each.messages if isinstance(each, sources.Conversation) else "".join(each) for each in documents]


FORMS = {
    "plain.jsonl": LINES,
    "bom.jsonl": b"\xef\xbb\xbf" + LINES,
    "crlf.ndjson": LINES.replace(b"\n", b"\r\n"),
    "blank.jsonl": b"\n" + LINES.replace(b"\n", b"\n \n"),
    "unfinished.jsonl": LINES[:-1],
    "with empty.jsonl": b'{"text": ""}\n' + LINES,
    "-odd [1] é*.JSONL": LINES,
    "members.JSON.GZ": gzip.compress(LINES[:9]) + gzip.compress(LINES[9:]),
    "frames.jsonl.zst": zstd(LINES[:9]) + zstd(LINES[9:]),
    "old.jsonl.bz2": bz2.compress(LINES),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_jsonl_gives_the_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert read(tmp_path / name) == TEXTS


def test_a_parquet_row_is_a_document(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"id": [1, 2, 3], "body": TEXTS}), tmp_path / "a.PARQUET", row_group_size=2
    )
    assert read(tmp_path, field="body") == TEXTS
    with pytest.raises(ZooError, match=r"row 1 has no field 'text'.*'id', 'body'"):
        read(tmp_path)


def test_a_text_file_is_one_document_with_its_blank_lines_whatever_its_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BLOCK", 2)
    monkeypatch.setattr(sources, "RECORD_LIMIT", 2)
    assert read(write_text(tmp_path / "a.txt", "\ufeffoné\r\n\r\ntwo\r\n")) == ["oné\n\ntwo\n"]


def test_folders_and_globs_give_each_visible_file_once_in_order(tmp_path):
    for name in ["b.txt", "a/z.md", "a/deep/y.txt", ".git/x", ".hidden", "__pycache__/x.pyc"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_text(tmp_path / name, name)
    assert read(tmp_path / "**/*.txt") == ["a/deep/y.txt", "b.txt"]
    assert read(tmp_path / "a/**") == ["a/deep/y.txt", "a/z.md"]
    (tmp_path / "a/up").symlink_to(tmp_path)
    assert read(tmp_path) == ["a/deep/y.txt", "a/z.md", "b.txt"]


def test_the_built_in_corpus_is_the_standard_library_without_tests():
    names = [path.relative_to(sysconfig.get_path("stdlib")) for path in sources.find_files(None)]
    assert {Path("json/decoder.py"), Path("unittest/case.py")} <= set(names)
    assert not {part for name in names for part in name.parts} & {"test", "tests", "site-packages"}


def test_messages_lose_their_nulls_and_text_parts_are_joined(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    path = write_text(tmp_path / "a.jsonl", jsonl([{"messages": [{"role": "user", "content": parts, "name": None}]}]))
    assert read(path) == [[{"role": "user", "content": "ab"}]]


BAD = {
    "broken.jsonl": (b'{"text": "a"}\n\n{"text": \n', "line 3 is not JSON"),
    "deep.jsonl": (b"[" * 100_000, "line 1 is not JSON"),
    "field.jsonl": (b'{"body": "a", "id": 1}\n', "line 1 has no field 'text'.*'body', 'id'"),
    "null.jsonl": (b'{"text": null}\n', "line 1: 'text' is None"),
    "array.json": (b'[{"text": "a"}]', "line 1 is not an object"),
    "half.jsonl": (b'{"text": "\\ud83d"}', "line 1 holds half a character"),
    "sharegpt.jsonl": (b'{"messages": [{"from": "human", "value": "a"}]}', "line 1 has the message"),
    "latin.txt": ("café au lait".encode("latin-1"), "is not UTF-8"),
    "wide.jsonl": (LINES.decode().encode("utf-16"), "is not UTF-8"),
    "cut.txt.gz": (gzip.compress(noise(9000).encode())[:-99], "as gzip"),
    "cut.txt.zst": (zstd(noise(9000).encode())[:-99], "as zstd"),
    "not.jsonl.gz": (LINES, "as gzip"),
    "not.parquet": (LINES, "as parquet"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_one_line_that_names_it(tmp_path, name):
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(ZooError, match=rf"^.*{name}.*{BAD[name][1]}.*\Z"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["absent.txt", "*.txt", ""])
def test_a_source_with_no_files_is_refused(tmp_path, name):
    with pytest.raises(ZooError, match="there is no file at"):
        read(tmp_path / name)


def test_a_record_past_the_limit_is_refused_before_the_rest_is_read(tmp_path, monkeypatch):
    line = jsonl(["a" * 99])
    monkeypatch.setattr(sources, "RECORD_LIMIT", len(line) - 1)
    # Reading the line to its end would meet a byte that is not UTF-8.
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(line.encode() + b"a" * 10**6 + b"\xff"))
    with pytest.raises(ZooError, match="line 2 is over the limit"):
        read(tmp_path)


def test_a_link_to_a_missing_shard_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("here")
    (tmp_path / "b.txt").symlink_to(tmp_path / "gone.txt")
    with pytest.raises(ZooError, match=r"b\.txt is a link to nothing"):
        sources.find_files(str(tmp_path))
