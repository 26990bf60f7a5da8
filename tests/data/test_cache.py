import errno
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.data.samples import gpt_style, jsonl, noise, write_text, write_tokenizer
from zoo.data import cache, encoding
from zoo.data.tokenizer import load_tokenizer
from zoo.errors import ZooError

FRAME = encoding.Frame([], [256])


@pytest.fixture
def builds(monkeypatch):
    calls = []
    monkeypatch.setattr(cache, "encode", lambda *args: calls.append(args) or encoding.encode(*args))
    return calls


@pytest.fixture
def source(tmp_path):
    return write_text(tmp_path / "a.txt", noise(9000))


def test_the_cache_is_keyed_by_content_and_tokenizer_not_by_name(tmp_path, source, byte_tokenizer, builds):
    cache.tokenize(source, "text", byte_tokenizer, FRAME)
    cache.tokenize(write_text(tmp_path / "renamed.txt", noise(9000)), "text", byte_tokenizer, FRAME)
    assert len(builds) == 1
    cache.tokenize(source, "text", load_tokenizer(write_tokenizer(tmp_path, gpt_style())), FRAME)
    cache.tokenize(write_text(tmp_path / "a.txt", noise(9000, seed=1)), "text", byte_tokenizer, FRAME)
    assert len(builds) == 3


def test_the_stored_form_does_not_depend_on_compression_or_the_number_of_cores(tmp_path, byte_tokenizer, monkeypatch):
    lines = jsonl([noise(30_000), "short", noise(700, seed=1)])
    whole = cache.tokenize(write_text(tmp_path / "a.jsonl", lines), "text", byte_tokenizer, FRAME)
    monkeypatch.setattr(encoding, "PIECE", 128)
    monkeypatch.setattr(encoding, "_GROUP", 1)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    in_blocks = cache.tokenize(str(tmp_path / "a.jsonl.gz"), "text", byte_tokenizer, FRAME)
    assert in_blocks.passages != whole.passages
    assert in_blocks.digest == whole.digest


@pytest.mark.parametrize("name", ["tokens.bin", "passages.bin", "summary.json"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "deleted"])
def test_a_damaged_cache_is_reported_and_rebuilt(source, byte_tokenizer, caplog, name, damage):
    first = cache.tokenize(source, "text", byte_tokenizer, FRAME)
    tokens, path = first.tokens.copy(), first.passages.with_name(name)
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        flipped = data[:16] + bytes([data[16] ^ 1]) + data[17:]
        path.write_bytes({"flipped": flipped, "cut": data[:-2], "emptied": b""}[damage])
    np.testing.assert_array_equal(cache.tokenize(source, "text", byte_tokenizer, FRAME).tokens, tokens)
    assert path.read_bytes() == data
    assert "is damaged" in caplog.text


def test_those_who_start_together_tokenise_once(source, byte_tokenizer, builds, caplog):
    barrier = threading.Barrier(4)

    def start(_):
        barrier.wait()
        return cache.tokenize(source, "text", byte_tokenizer, FRAME).digest

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(start, range(4)))) == 1
    assert len(builds) == 1
    assert not caplog.text


def test_a_full_disk_is_one_line_and_leaves_no_tokens_behind(source, byte_tokenizer, cache_dir, monkeypatch):
    def fill_up(*args):
        yield from encoding.encode(*args)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "encode", fill_up)
    with pytest.raises(ZooError, match=r"No space left on device.*ZOO_CACHE_DIR"):
        cache.tokenize(source, "text", byte_tokenizer, FRAME)
    assert not list(cache_dir.rglob("*.bin"))


def test_what_a_killed_process_left_is_replaced(source, byte_tokenizer):
    first = cache.tokenize(source, "text", byte_tokenizer, FRAME)
    partial = first.passages.parent.rename(first.passages.parent.with_suffix(".partial"))
    (partial / "passages.bin").write_bytes(b"half")
    assert cache.tokenize(source, "text", byte_tokenizer, FRAME).digest == first.digest
    assert not partial.exists()


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, source, byte_tokenizer, cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "encode", lambda *args: write_text(tmp_path / "a.txt", "new") and encoding.encode(*args))
    with pytest.raises(ZooError, match="changed while it was being read"):
        cache.tokenize(source, "text", byte_tokenizer, FRAME)
    assert not list(cache_dir.rglob("*.bin"))
