"""The transformer: embedding, runs of like layers, and the output projection."""

import itertools
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Integer, PRNGKeyArray

from zoo.config import ModelConfig
from zoo.errors import ZooError
from zoo.kernels.flash import packed_attention
from zoo.kernels.stacks import from_bits, view_bits
from zoo.mesh import constrain, split_batch
from zoo.model.block import Block
from zoo.model.norm import Norm
from zoo.model.rope import Rotation
from zoo.model.sharding import gathered, partition_specs
from zoo.moe import Routing
from zoo.moe.mlp import init_matrix

NO_WINDOW = 2**30


def layer_runs(config: ModelConfig) -> list[list[int]]:
    """The layers, in runs that are all dense or all MoE. Each run is one scan, so compile time ignores its length."""
    return [list(run) for _, run in itertools.groupby(range(config.num_layers), lambda n: n in config.dense_layers)]


def layer_settings(config: ModelConfig, run: list[int]) -> tuple[Int[Array, " layers"], Bool[Array, " layers"]]:
    """What differs within a run, as data: each layer's window, and whether it uses RoPE."""
    windows = [config.window(layer) for layer in run]
    rotates = [window is not None or config.attention.rope.global_layers for window in windows]
    return jnp.array([min(window or NO_WINDOW, NO_WINDOW) for window in windows]), jnp.array(rotates)


def _is_concrete(array: Any) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)


class Transformer(eqx.Module):
    """A decoder-only MoE transformer. Call it on tokens for logits."""

    embedding: Float[Array, "V H"]
    embedding_norm: Norm | None
    runs: tuple[Block, ...]
    final_norm: Norm
    unembedding: Float[Array, "V H"] | None
    config: ModelConfig = eqx.field(static=True)

    @staticmethod
    @eqx.filter_jit
    def init(config: ModelConfig, key: PRNGKeyArray) -> "Transformer":
        """Random float32 weights, created sharded over the current mesh."""
        if config.vocab_size is None:
            raise ZooError("model.vocab_size is null, and there is no tokenizer to take it from: set it")
        keys = jax.random.split(key, 5)
        layer_keys = jax.random.split(keys[0], config.num_layers)

        def stack(run: list[int]) -> Block:
            dense_dim = config.dense_dim if run[0] in config.dense_layers else None
            return jax.vmap(lambda key: Block.init(key, config, dense_dim))(layer_keys[run[0] : run[-1] + 1])

        shape, small = (config.vocab_size, config.hidden_dim), 0.5 * config.hidden_dim**-0.5
        model = Transformer(
            embedding=init_matrix(keys[1], shape, small if config.tie_embeddings else 0.3),
            embedding_norm=Norm.init(keys[2], config) if config.embedding_norm else None,
            runs=tuple(map(stack, layer_runs(config))),
            final_norm=Norm.init(keys[3], config),
            unembedding=None if config.tie_embeddings else init_matrix(keys[4], shape, small),
            config=config,
        )
        return constrain(model, partition_specs(model))

    def __call__(
        self, tokens: Integer[ArrayLike, "B S"], segments: Integer[ArrayLike, "B S"] | None = None
    ) -> Float[Array, "B S V"]:
        """float32 logits. With `segments`, attention stays within each stretch of equal numbers, and 0 is padding."""
        return self.with_bits()._forward(tokens, segments)

    def with_bits(self) -> "Transformer":
        """To pass into `jit`: bfloat16 layers as their bits, or XLA on CPU would convert them all before the scan."""
        runs = jax.tree.map(lambda array: view_bits(array) if _is_concrete(array) else array, self.runs)
        return eqx.tree_at(lambda model: model.runs, self, runs)

    @eqx.filter_jit
    def _forward(self, tokens: Any, segments: Any) -> Float[Array, "B S V"]:
        tokens = jnp.asarray(tokens)
        return self.logits(
            self.hidden(tokens, jnp.ones(tokens.shape, int) if segments is None else jnp.asarray(segments))[0]
        )

    def hidden(
        self, tokens: Integer[Array, "B S"], segments: Integer[Array, "B S"]
    ) -> tuple[Float[Array, "B S H"], Routing | None]:
        """The last hidden states, and the routing of every MoE layer along a new first axis."""
        config = self.config
        positions = jnp.arange(tokens.shape[1])[None]
        starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), positions, 0)
        segment_starts, rotation = lax.cummax(starts, axis=1), Rotation.at(positions, config)
        windows = {config.window(layer) for layer in range(config.num_layers)}

        def layer(x: Array, scanned: tuple[Block, Array, Array]) -> tuple[Array, Routing | None]:
            block, window, rotates = scanned
            block = jax.tree.map(from_bits, block)

            def attend(q: Array, k: Array, v: Array, sinks: Array | None) -> tuple[Array, Any]:
                return packed_attention(q, k, v, segment_starts, sinks, window, windows), None

            x, routing, _ = gathered(block)(split_batch(x), segments > 0, rotation.only_if(rotates), attend)
            return split_batch(x), routing

        x, routings = self.embed(tokens), []
        for blocks, run in zip(self.runs, layer_runs(config), strict=True):
            body = jax.checkpoint(layer, prevent_cse=False) if config.remat else layer
            x, routing = lax.scan(body, x, (blocks, *layer_settings(config, run)))
            routings += [] if routing is None else [routing]
        x = gathered(self.final_norm)(x)
        return x, jax.tree.map(lambda *runs: jnp.concatenate(runs), *routings) if routings else None

    def embed(self, tokens: Integer[Array, "B S"]) -> Float[Array, "B S H"]:
        # An id outside the vocabulary gives NaN, rather than quietly standing for another token.
        x = gathered(self.embedding).at[tokens].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
        x = split_batch((x * self.config.embedding_multiplier).astype(self.config.dtype.value))
        return x if self.embedding_norm is None else gathered(self.embedding_norm)(x)

    @property
    def output_matrix(self) -> Float[Array, "V H"]:
        return self.embedding if self.unembedding is None else self.unembedding

    def logits(self, x: Float[Array, "*rows H"]) -> Float[Array, "*rows V"]:
        matrix = gathered(self.output_matrix.astype(x.dtype))
        return self.config.logit_multiplier * jnp.einsum("...h,vh->...v", x, matrix, preferred_element_type=jnp.float32)
