"""Continuing prompts."""

import logging
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Integer

from zoo.config import ModelConfig
from zoo.config.sampling import SamplingConfig
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.inference.decoder import Decoder
from zoo.inference.sampling import sample
from zoo.model import Transformer

Prompt = Sequence[int | np.integer] | Integer[np.ndarray | Array, " _"]
Prompts = Sequence[Prompt] | Integer[np.ndarray | Array, "_ _"]

log = logging.getLogger("zoo")


def stream(
    model: Transformer, prompts: Prompts, *, stop_ids: Collection[int] = (), **sampling: Any
) -> Iterator[list[int | None]]:
    """Each step's new token for every prompt; None for one that has ended.

    `sampling` is any of `max_new_tokens` (128), `temperature` (0, which is greedy), `top_k`, `top_p` and `seed`.
    A prompt ends before a token in `stop_ids`, after `max_new_tokens`, or when it fills the model's context.
    Its tokens depend on itself and `seed`, not on the other prompts.
    """
    config = SamplingConfig(**sampling)
    return _steps(model, [checked_prompt(prompt, model.config) for prompt in prompts], config, stop_ids)


def _steps(
    model: Transformer, prompts: list[list[int]], config: SamplingConfig, stop_ids: Collection[int]
) -> Iterator[list[int | None]]:
    randoms = [np.random.default_rng([config.seed, *prompt]) for prompt in prompts]
    decoder, tokens, going = None, [], set(range(len(prompts)))
    for step in range(config.max_new_tokens):
        if full := {row for row in going if len(prompts[row]) + step == model.config.max_seq_len}:
            log.warning("Stopped at the end of the model's context, %s tokens.", model.config.max_seq_len)
            going -= full
        if not going:
            return
        if decoder is None:
            decoder = Decoder(model, prompts)
        else:
            decoder.append(tokens)
        drawn = {row: sample(decoder.logits[row], config, randoms[row]) for row in going}
        going = {row for row in going if drawn[row] not in stop_ids}
        tokens = [drawn[row] if row in going else None for row in range(len(prompts))]
        if going:
            yield list(tokens)


def generate(model: Transformer, prompts: Prompts, **options: Any) -> list[list[int]]:
    """Each prompt's continuation. The options are those of `stream`."""
    steps = list(stream(model, prompts, **options))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]


def stream_text(model: Transformer, tokenizer: Tokenizer, prompt: str | Prompt, **options: Any) -> Iterator[str]:
    """The continuation of a text, or of its ids, in whole characters. The options are those of `stream`.

    It stops at the tokenizer's end token unless `stop_ids` says otherwise. An empty prompt starts a new document.
    """
    ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    ids = np.asarray(ids).tolist() or [tokenizer.eos_id]
    text_of = tokenizer.stream(ids)
    for (token,) in stream(model, [ids], **{"stop_ids": [tokenizer.eos_id]} | options):
        if text := text_of(token):
            yield text
    if text := text_of(None):
        yield text


def checked_prompt(prompt: Prompt, config: ModelConfig) -> list[int]:
    """The prompt's ids, or a `ZooError` if the model cannot read them."""
    ids = np.asarray(prompt).tolist()
    if not ids:
        raise ZooError("a prompt has no tokens: give at least one, such as the tokenizer's end token")
    if config.max_seq_len is not None and len(ids) > config.max_seq_len:
        raise ZooError(
            f"the prompt has {len(ids)} tokens, past the model's context of {config.max_seq_len}: shorten it"
        )
    for token in ids:
        if not 0 <= token < (config.vocab_size or 0):
            raise ZooError(
                f"the prompt has the token id {token}, outside the model's vocabulary of {config.vocab_size}: "
                "use the model's own tokenizer"
            )
    return ids
