"""The forward pass, a few tokens at a time."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from zoo.inference.cache import Cache
from zoo.mesh import constrain
from zoo.model import Transformer
from zoo.model.block import Block
from zoo.model.rope import Rotation
from zoo.model.sharding import gathered
from zoo.model.transformer import layer_runs, layer_settings
from zoo.moe.mlp import is_experts

_CHUNK, _SHORT_PROMPT, _MIN_SLOTS = 512, 16, 1024


class Decoder:
    """A batch of growing sequences. `logits` are those of each one's next token."""

    logits: Float[np.ndarray, "B V"]

    def __init__(self, model: Transformer, prompts: Sequence[Sequence[int]]) -> None:
        longest = max(map(len, prompts))
        self._model, self._filled = model, 0
        self._padding = np.array([longest - len(prompt) for prompt in prompts], np.int32)
        tokens = np.array([[-1] * (longest - len(prompt)) + list(prompt) for prompt in prompts], np.int32)
        # A short prompt is read in less time than a second program takes to compile.
        chunk = 1 if longest <= _SHORT_PROMPT else min(_CHUNK, model.config.max_seq_len or _CHUNK)
        self._cache = _empty_cache(model.config, len(prompts), _slots_for(longest + -longest % chunk))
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
        logits, self._cache = advance(self._model, self._cache, tokens, self._padding, self._filled, count)
        self.logits, self._filled = np.asarray(logits), self._filled + count


def _slots_for(length: int) -> int:
    return max(_MIN_SLOTS, 1 << (length - 1).bit_length())


_empty_cache = jax.jit(lambda *args: constrain(Cache.empty(*args), P()), static_argnums=(0, 1, 2))


@partial(jax.jit, donate_argnames="cache")
def advance(
    model: Transformer,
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
        x, _, cache = _layer_of(blocks, index)(x, tokens >= 0, rotation.only_if(rotates), attend)
        return (x, cache), None

    x = model.embed(jnp.maximum(tokens, 0))
    for blocks, run in zip(model.runs, layer_runs(config), strict=True):
        scanned = jnp.arange(len(run)), jnp.array(run), *layer_settings(config, run)
        (x, cache), _ = lax.scan(partial(layer, blocks), (x, cache), scanned)
    return constrain((model.logits(gathered(model.final_norm)(x[:, count - 1])), cache), P())


def _layer_of(blocks: Block, index: Int[Array, ""]) -> Block:
    block = gathered(jax.tree.map(lambda array: array[index], blocks))
    # Dropping tokens would make a prompt's result depend on its batch.
    return jax.tree.map(
        lambda node: dataclasses.replace(node, capacity_factor=None) if is_experts(node) else node,
        block,
        is_leaf=is_experts,
    )
