import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data.samples import (
    ALL,
    added,
    counted_targets,
    gpt_style,
    jsonl,
    llama_style,
    noise,
    segment_texts,
    write_text,
    write_tokenizer,
)
from zoo.config import DataConfig
from zoo.data.corpus import open_corpus, read_batches
from zoo.data.tokenizer import load_tokenizer
from zoo.errors import ZooError


@pytest.fixture
def corpus_of(tmp_path, byte_tokenizer):
    """A string is a plain file and a list is JSONL; several make a mixture."""
    names = (tmp_path / str(n) for n in itertools.count())

    def write(part):
        if isinstance(part, str):
            return write_text(next(names).with_suffix(".txt"), part)
        return write_text(next(names).with_suffix(".jsonl"), jsonl(part))

    def make(*parts, batch_size=4, vocab_size=257, validation=None, **settings):
        source = {"train": write(parts[0])} if len(parts) == 1 else {"mixture": [write(part) for part in parts]}
        config = DataConfig(**source, validation=validation and write(validation), **{"seq_len": 32} | settings)
        return open_corpus(config, byte_tokenizer, vocab_size, batch_size)

    return make


def take(corpus, steps, seed=0, start=0, rows=ALL):
    return list(itertools.islice(corpus.train_batches(seed, start, rows), steps))


@pytest.mark.parametrize("count", [20, 2100])
def test_each_epoch_has_every_row_once_in_a_new_order(corpus_of, count):
    text = noise(count * 32)
    corpus = corpus_of(text, validation="other text", batch_size=count // 2)
    first, second, other_seed = map(segment_texts, [take(corpus, 2), take(corpus, 2, start=2), take(corpus, 2, seed=1)])
    assert sorted(first) == sorted(second) == sorted(text[n : n + 32] for n in range(0, len(text), 32))
    assert first != second
    assert other_seed not in (first, second)


@pytest.mark.parametrize("weights", [(), (1, 2)])
def test_resuming_in_a_later_epoch_gives_the_same_batches(corpus_of, weights):
    corpus = corpus_of(noise(300), noise(400, seed=1), weights=weights)
    np.testing.assert_equal(take(corpus, 3, start=13), take(corpus, 16)[13:])
    assert take(corpus, 1, start=10**12)[0].counted.any()


def test_processes_rows_make_up_the_global_batch(corpus_of):
    corpus = corpus_of(noise(9000))
    for batches in (lambda rows: take(corpus, 3, rows=rows), lambda rows: corpus.validation_batches(9, rows)):
        for whole, top, bottom in zip(batches(ALL), batches(slice(0, 1)), batches(slice(1, 4)), strict=True):
            np.testing.assert_equal([np.concatenate(pair) for pair in zip(top, bottom, strict=True)], list(whole))


def test_packing_keeps_documents_apart(corpus_of):
    [batch] = take(corpus_of(["ab", "c", "def"], seq_len=6, batch_size=1, validation=["xy", "z"]), 1)
    assert batch.tokens.tolist() == [[*b"ab", 256, *b"c", 256, *b"d"]]
    assert batch.targets.tolist() == [[*b"b", 256, *b"c", 256, *b"de"]]
    assert batch.counted.tolist() == [[True, True, False, True, False, True]]
    assert batch.segments.tolist() == [[1, 1, 1, 2, 2, 3]]
    assert [each.dtype for each in batch] == [np.int32, np.int32, bool, np.int32]


def test_the_last_validation_batch_is_padded(corpus_of):
    [batch] = corpus_of(noise(99), seq_len=6, batch_size=2, validation=["xy", "z"]).validation_batches(9, ALL)
    assert batch.segments.tolist() == [[1, 1, 1, 2, 2, 0], [0] * 6]
    assert counted_targets([batch]) == [*b"y", 256, 256]


def test_a_limit_spreads_validation_over_the_whole_text(corpus_of):
    text = noise(40 * 32, seed=1)
    rows = segment_texts(corpus_of(noise(999), validation=text).validation_batches(1, ALL))
    assert [text.index(row) // 32 for row in rows] == [0, 10, 20, 30]


def test_a_mixture_draws_by_weight_or_else_by_size(corpus_of):
    parts = noise(3200), noise(9600).upper()
    for weights, share in [((3, 1), 0.75), ((), 0.25)]:
        rows = segment_texts(take(corpus_of(*parts, weights=weights, validation="other"), 100))
        assert np.mean([row.islower() for row in rows]) == share


def test_only_the_assistants_tokens_count(corpus_of):
    chat = [{"role": role, "content": text} for role, text in [("system", "S"), ("user", "U"), ("assistant", "A")] * 2]
    records = [{"messages": chat}, "plain"]
    batches = take(corpus_of(records, seq_len=69, batch_size=1, validation="other"), 1)
    assert counted_targets(batches) == [*b"A", 256, *b"\nA", 256, *b"\nlain", 256]
    assert batches[0].segments.max() == 2


DOCUMENTS = [noise(100, seed) for seed in range(100)]
LONG = noise(40_000)
REPEATS = {
    "one short document": [noise(400)],
    "one long document": [LONG],
    "one document many times": [[noise(200)] * 30],
    "duplicate documents": [DOCUMENTS + DOCUMENTS[::-1]],
    "one file in two parts": [LONG, LONG],
    "parts that overlap": [DOCUMENTS[:80], DOCUMENTS[20:]],
    "a text repeated within a document": [noise(77, seed=1) + LONG + "-" + LONG],
}


@pytest.mark.parametrize("case", REPEATS)
def test_validation_text_is_never_trained_on(corpus_of, case):
    corpus = corpus_of(*REPEATS[case], validation_fraction=0.1, batch_size=1)
    trained = "|".join(segment_texts([corpus.train.batch(range(corpus.train.count))]))
    held = [text[:12] for text in segment_texts(corpus.validation_batches(999, ALL)) if len(text) >= 12]
    assert held
    assert not [text for text in held if text in trained]


def test_the_held_out_share_is_the_one_asked_for(corpus_of):
    corpus = corpus_of(LONG, validation_fraction=0.25, seq_len=100)
    assert (corpus.train.count, corpus.validation.count) == (299, 100)


def test_a_validation_source_is_taken_out_of_training(corpus_of, caplog):
    corpus = corpus_of(DOCUMENTS[:10], validation=DOCUMENTS[8:12], seq_len=101, batch_size=1)
    assert set(segment_texts(take(corpus, 20))) == set(DOCUMENTS[:7])  # the eighth row lacks its last target
    assert "202 tokens" in caplog.text


def test_the_fingerprint_follows_the_text_and_not_its_form(corpus_of):
    text = noise(999)
    assert corpus_of(text).fingerprint == corpus_of("\ufeff" + text.replace("\n", "\r\n")).fingerprint
    assert corpus_of(text).fingerprint != corpus_of(text + ".").fingerprint
    assert corpus_of(text, validation="a").fingerprint != corpus_of(text, validation="b").fingerprint


@pytest.mark.parametrize(
    ("parts", "settings", "message"),
    [
        ([""], {}, "0.txt is empty"),
        ([[""]], {}, "0.jsonl is empty"),
        (["a"], {}, "0.txt is too small"),
        ([noise(128)], {}, "one batch of 4 x 32 takes 129"),
        ([noise(999), "short"], {}, "1.txt is too small for one sequence"),
        ([noise(999)], {"vocab_size": 256}, "token id 256, past the model's vocabulary of 256"),
        ([["a", {"messages": [{"role": "user", "content": "a"}]}]], {}, "0.jsonl, line 2: .* no reply"),
        (["a", "b"], {"weights": [1]}, "data.weights .* each of the 2 parts"),
        (["a", "b"], {"weights": [1, 0]}, "data.weights .* above 0"),
        (["a"], {"mixture": ["b"]}, "data.train .* data.mixture"),
    ],
)
def test_an_unusable_corpus_is_one_line(corpus_of, parts, settings, message):
    with pytest.raises(ZooError, match=rf"^.*{message}.*\Z"):
        corpus_of(*parts, **settings)


@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(min_size=1), min_size=1), st.integers(1, 9), st.integers(1, 3))
def test_scoring_counts_every_token_once_in_order(tmp_path, byte_tokenizer, texts, seq_len, batch_size):
    text = read_batches(write_text(tmp_path / "a.jsonl", jsonl(texts)), byte_tokenizer, seq_len, batch_size, 257)
    batches, expected = list(text.batches), "".join(texts).encode()
    assert counted_targets(batches) == list(expected)
    assert (text.num_bytes, text.num_batches) == (len(expected), len(batches))
    assert {batch.tokens.shape for batch in batches} == {(batch_size, seq_len)}


def test_scoring_starts_from_bos_and_does_not_count_it(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, llama_style()))
    text = read_batches(write_text(tmp_path / "a.txt", "the é"), tokenizer, 8, 1, tokenizer.vocab_size)
    [batch] = text.batches
    assert [batch.tokens[0, 0], *counted_targets([batch])] == tokenizer.encode("the é")
    assert text.num_bytes == 6


def test_scoring_a_chat_counts_the_bytes_of_its_replies(tmp_path, byte_tokenizer):
    chat = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "é"}]
    text = read_batches(write_text(tmp_path / "a.jsonl", jsonl([{"messages": chat}])), byte_tokenizer, 8, 1, 257)
    assert (counted_targets(text.batches), text.num_bytes) == ([*"é".encode(), 256, 10], 3)


@pytest.mark.parametrize("last_id", [2**14 - 1, 2**14, 2**16])
def test_large_ids_survive_storage(tmp_path, last_id):
    definition = gpt_style() | {"added_tokens": [added("</s>", last_id)]}
    definition["model"]["vocab"] |= {f"<{n}>": n for n in range(264, last_id)}
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, definition))
    text = read_batches(write_text(tmp_path / "a.txt", "x</s>y"), tokenizer, 8, 1, last_id + 1)
    assert counted_targets(text.batches) == [*b"x", last_id, *b"y"]


@pytest.mark.parametrize("seed", range(4))
def test_a_corpus_of_copies_still_gets_validation_text(corpus_of, seed):
    corpus = corpus_of([{"text": noise(100, seed)}, {"text": noise(100, seed + 10)}] * 1000)
    assert next(corpus.validation_batches(1, ALL)).counted.any()
