import numpy as np
import pytest

from tests.inference.cases import CONTEXT, VOCAB, draw_tokens, greedy, random_model, small
from zoo.config.sampling import SamplingConfig
from zoo.data.tokenizer import load_tokenizer
from zoo.errors import ZooError
from zoo.inference import generate, generation, stream, stream_text
from zoo.inference.sampling import sample

LONG, SHORT = draw_tokens(20, 3)


@pytest.fixture
def model():
    return random_model(small())


def test_temperature_zero_takes_the_full_forward_passs_likeliest_token(model):
    assert generate(model, [LONG, SHORT], max_new_tokens=6) == [greedy(model, LONG, 6), greedy(model, SHORT, 6)]


def test_prompts_may_be_arrays(model):
    expected = generate(model, [LONG, LONG], max_new_tokens=3, temperature=1)
    assert generate(model, np.array([LONG, LONG]), max_new_tokens=3, temperature=1) == expected


def test_a_sample_depends_on_its_prompt_and_seed_and_not_on_its_batch(model):
    def last(prompts, seed):
        return generate(model, prompts, max_new_tokens=8, temperature=1, seed=seed)[-1]

    assert last([LONG, SHORT], 1) == last([SHORT], 1) != last([SHORT], 2)


def test_a_prompt_ends_before_its_stop_token_and_the_others_go_on(model):
    free = generate(model, [LONG, SHORT], max_new_tokens=8, temperature=1)
    stop = next(token for token in free[0][2:] if token not in free[1] + free[0][:2])
    stopped = generate(model, [LONG, SHORT], max_new_tokens=8, temperature=1, stop_ids=[stop])
    assert stopped == [free[0][: free[0].index(stop)], free[1]]


def test_a_prompt_ends_with_a_warning_when_it_fills_the_context(model, caplog):
    long, short = generate(model, [LONG, SHORT], max_new_tokens=1000)
    assert (long, short) == (greedy(model, LONG, CONTEXT - 20), greedy(model, SHORT, CONTEXT - 3))
    assert "context" in caplog.text


def test_nothing_asked_gives_nothing(model):
    assert generate(model, [SHORT], max_new_tokens=0) == [[]]
    assert generate(model, []) == []


def test_text_streams_in_whole_characters_as_they_come(model, monkeypatch):
    script, fed = [*"aé語🙂".encode(), 0xE8, 256, *b"past the end"], []

    class Scripted:
        def __init__(self, *_):
            self.logits = np.eye(VOCAB, dtype=np.float32)[script[:1]]

        def append(self, tokens):
            fed.extend(tokens)
            self.logits = np.eye(VOCAB, dtype=np.float32)[[script[len(fed)]]]

    monkeypatch.setattr(generation, "Decoder", Scripted)
    pieces = [(piece, len(fed)) for piece in stream_text(model, load_tokenizer("bytes"), "")]
    assert pieces == [("a", 0), ("é", 2), ("語", 5), ("🙂", 9), ("\N{REPLACEMENT CHARACTER}", 11)]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "no tokens"),
        ([1] * (CONTEXT + 1), {}, "33 tokens, past the model's context of 32"),
        ([VOCAB], {}, "id 257, outside"),
        ([-1], {}, "id -1, outside"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"top_k": 0}, "top_k is 0"),
        ([1], {"top_p": 0}, "top_p is 0"),
        ([1], {"top_p": 1.5}, "top_p is 1.5"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ([1], {"seed": -1}, "seed is -1"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(model, prompt, options, message):
    with pytest.raises(ZooError, match=message):
        stream(model, [prompt], **options)


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        (SamplingConfig(temperature=1), [1, 4, 2, 3]),
        (SamplingConfig(temperature=0.5), [1, 16, 4, 9]),
        (SamplingConfig(temperature=1e-320), [0, 1, 0, 0]),
        (SamplingConfig(temperature=1, top_k=2), [0, 4, 0, 3]),
        (SamplingConfig(temperature=1, top_k=99), [1, 4, 2, 3]),
        (SamplingConfig(temperature=1, top_p=0.01), [0, 1, 0, 0]),
        (SamplingConfig(temperature=1, top_p=0.75), [0, 4, 2, 3]),
        (SamplingConfig(temperature=1, top_k=3, top_p=0.75), [0, 4, 0, 3]),
        (SamplingConfig(temperature=0.5, top_p=0.75), [0, 16, 0, 9]),
    ],
)
def test_samples_follow_temperature_then_top_k_then_top_p(config, weights):
    logits, random, draws = np.log(np.float32([1, 4, 2, 3])) + 500, np.random.default_rng(0), 1500
    shares = np.bincount([sample(logits, config, random) for _ in range(draws)], minlength=4) / draws
    expected = np.array(weights) / sum(weights)
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws)).all()


def test_a_diverged_model_is_refused_rather_than_sampled():
    with pytest.raises(ZooError, match="not finite"):
        sample(np.float32([1, np.nan]), SamplingConfig(), np.random.default_rng(0))
