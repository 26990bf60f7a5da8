"""The forward pass, a few tokens at a time."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, Shaped

from zoo.config import ModelConfig
from zoo.inference.cache import Cache
from zoo.inference.layers import layer_of
from zoo.kernels.options import cpu_options
from zoo.kernels.stacks import CPU_OPTIONS, on_one_cpu, times_transposed, view_bits
from zoo.mesh import constrain
from zoo.model import Transformer
from zoo.model.block import Block
from zoo.model.rope import Rotation
from zoo.model.sharding import gathered
from zoo.model.transformer import layer_runs, layer_settings

_CHUNK_TOKENS, _SHORT_PROMPT = 512, 16
# The cache doubles from this size. Its empty part takes memory but no time.
_MIN_SLOTS = 1024


class Decoder:
    """A batch of growing sequences. `logits` are those of each one's next token."""

    logits: Float[np.ndarray, "B V"]

    def __init__(self, model: Transformer, prompts: Sequence[Sequence[int]]) -> None:
        longest = max(map(len, prompts))
        self._model = model.with_bits()
        self._output, self._filled = view_bits(model.output_matrix), 0
        self._advance = _program(on_one_cpu(model.embedding))
        self._padding = np.array([longest - len(prompt) for prompt in prompts], np.int32)
        tokens = np.array([[-1] * (longest - len(prompt)) + list(prompt) for prompt in prompts], np.int32)
        chunk = _chunk_for(longest, len(prompts), model.config)
        self._cache = _empty_cache(model, len(prompts), _slots_for(longest + -longest % chunk))
        for start in range(0, longest, chunk):
            self._read(tokens[:, start : start + chunk], chunk)

    def append(self, tokens: Sequence[int | None]) -> None:
        """Add a token to each sequence; None to one that has ended."""
        if self._filled == self._cache.slots:
            self._cache = self._cache.grown(_slots_for(self._filled + 1))
        self._read(np.array([[-1 if token is None else token] for token in tokens], np.int32), 1)

    def _read(self, tokens: Int[np.ndarray, "B count"], chunk: int) -> None:
        count = tokens.shape[1]
        tokens = np.pad(tokens, [(0, 0), (0, chunk - count)], constant_values=-1)
        logits, self._cache = self._advance(
            self._model, self._output, self._cache, tokens, self._padding, self._filled, count
        )
        self.logits, self._filled = np.asarray(logits), self._filled + count


def _chunk_for(longest: int, batch: int, config: ModelConfig) -> int:
    """How many tokens of each prompt to read at once. Either size compiles once, whatever the prompts' lengths."""
    if longest <= _SHORT_PROMPT:  # read in less time than a second program takes to compile
        return 1
    return _power_of_two(max(_SHORT_PROMPT, min(_CHUNK_TOKENS // batch, config.max_seq_len or _CHUNK_TOKENS)))


def _slots_for(length: int) -> int:
    return max(_MIN_SLOTS, _power_of_two(length))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@partial(jax.jit, static_argnums=(1, 2), keep_unused=True)
def _empty_cache(model: Transformer, batch: int, slots: int) -> Cache:
    """It is placed by the model's weights, as a step's result is. Otherwise the second step would compile again."""
    return constrain(Cache.empty(model.config, batch, slots), P())


def _advance(
    model: Transformer,
    output_matrix: Shaped[Array, "V H"],
    cache: Cache,
    tokens: Int[Array, "B S"],
    padding: Int[Array, " B"],
    start: Int[Array, ""],
    count: Int[Array, ""],
) -> tuple[Float[Array, "B V"], Cache]:
    """Read `tokens` into the slots from `start` on, and give the logits after the first `count`. -1 is padding."""
    config, slots = model.config, start + jnp.arange(tokens.shape[1])[None]
    rotation = Rotation.at(slots - padding[:, None], config)

    def layer(
        blocks: Block, carry: tuple[Array, Cache], scanned: tuple[Array, ...]
    ) -> tuple[tuple[Array, Cache], None]:
        (x, cache), (index, number, window, rotates) = carry, scanned
        attend = partial(cache.attend, number, start, jnp.maximum(padding[:, None], slots - window + 1))
        # Of the last layer's output, only one token's is read: the others need no experts.
        real = (tokens >= 0) & ((number < config.num_layers - 1) | (slots == start + count - 1))
        x, _, cache = layer_of(blocks, index)(x, real, rotation.only_if(rotates), attend)
        return (x, cache), None

    x = model.embed(jnp.maximum(tokens, 0))
    for blocks, run in zip(model.runs, layer_runs(config), strict=True):
        scanned = jnp.arange(len(run)), jnp.array(run), *layer_settings(config, run)
        (x, cache), _ = lax.scan(partial(layer, blocks), (x, cache), scanned)
    logits = times_transposed(gathered(model.final_norm)(x[:, count - 1]), output_matrix)
    return constrain((config.logit_multiplier * logits, cache), P())


@lru_cache
def _program(on_cpu: bool) -> Any:
    return jax.jit(_advance, donate_argnames="cache", compiler_options=cpu_options(**CPU_OPTIONS) if on_cpu else None)
