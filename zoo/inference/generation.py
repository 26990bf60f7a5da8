"""Continuing prompts."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from zoo.config import ModelConfig
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.inference.decoder import Decoder
from zoo.inference.sampling import Sampler
from zoo.model import Transformer

log = logging.getLogger("zoo")


def stream(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    stop_ids: Collection[int] = (),
) -> Iterator[list[int | None]]:
    """Each step's new token for every prompt; None for one that has ended.

    A prompt ends before a token in `stop_ids`, after `max_new_tokens`, or when it fills the model's context.
    Temperature 0 is greedy. A prompt's tokens depend on itself and `seed`, not on the other prompts.
    """
    sampler = Sampler(temperature, top_k, top_p)
    for name, value in (("max_new_tokens", max_new_tokens), ("seed", seed)):
        if value < 0:
            raise ZooError(f"{name} is {value}: set it to 0 or more")
    for prompt in prompts:
        check_prompt(prompt, model.config)
    randoms = [np.random.default_rng([seed, *prompt]) for prompt in prompts]
    context = model.config.max_seq_len

    def steps() -> Iterator[list[int | None]]:
        decoder, tokens = None, list[int | None]([0] * len(prompts))
        for step in range(max_new_tokens):
            full = [
                row for row, token in enumerate(tokens) if token is not None and len(prompts[row]) + step == context
            ]
            if full:
                log.warning("Stopped at the end of the model's context, %s tokens.", context)
            going = [token is not None and row not in full for row, token in enumerate(tokens)]
            if not any(going):
                return
            if decoder is None:
                decoder = Decoder(model, prompts)
            else:
                decoder.append(tokens)
            drawn = [sampler(decoder.logits[row], randoms[row]) if goes else None for row, goes in enumerate(going)]
            tokens = [None if token in stop_ids else token for token in drawn]
            if any(token is not None for token in tokens):
                yield tokens

    return steps()


def generate(model: Transformer, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
    """Each prompt's continuation. The options are those of `stream`."""
    steps = list(stream(model, prompts, **options))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]


def stream_text(model: Transformer, tokenizer: Tokenizer, prompt: str | Sequence[int], **options: Any) -> Iterator[str]:
    """The continuation of a text, or of its ids, piece by piece. The options are those of `stream`.

    It stops at the tokenizer's end token unless `stop_ids` says otherwise. An empty prompt starts a new document.
    """
    ids = (tokenizer.encode(prompt) if isinstance(prompt, str) else prompt) or [tokenizer.eos_id]
    text_of = tokenizer.stream(ids)
    for (token,) in stream(model, [ids], **{"stop_ids": [tokenizer.eos_id]} | options):
        yield text_of(token)
    yield text_of(None)


def check_prompt(prompt: Sequence[int], config: ModelConfig) -> None:
    """Raise `ZooError` for a prompt that the model cannot read."""
    if not prompt:
        raise ZooError("a prompt has no tokens: give at least one, such as the tokenizer's end token")
    if config.max_seq_len is not None and len(prompt) > config.max_seq_len:
        raise ZooError(
            f"the prompt has {len(prompt)} tokens, past the model's context of {config.max_seq_len}: shorten it"
        )
    for token in prompt:
        if token not in range(config.vocab_size or 0):
            raise ZooError(
                f"the prompt has the token id {token}, outside the model's vocabulary of {config.vocab_size}: "
                "use the model's own tokenizer"
            )
