"""A checkpoint's tensors as a `Transformer`."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from zoo.config import ModelConfig
from zoo.errors import ZooError
from zoo.hub.family import Family
from zoo.hub.names import SELECTION_BIAS, USUAL, Names, arrays_by_path, dotted
from zoo.hub.shards import Shards, with_shardings
from zoo.hub.tensors import Tensors
from zoo.model import Transformer
from zoo.model.transformer import layer_runs
from zoo.moe import ExpertWeights, MoEExpertMlp, unpack_experts
from zoo.moe.mlp import is_experts

# Most of a load is page faults, which threads overlap. Each holds a few copies of one expert.
_THREADS = 4


def abstract_model(config: ModelConfig, dtype: str) -> Transformer:
    """The model's shapes, formats and shardings, without its memory."""

    def typed(path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        # Balancing moves the selection bias in steps that bfloat16 would round away.
        return jax.ShapeDtypeStruct(leaf.shape, jnp.float32 if dotted(path).endswith(SELECTION_BIAS) else dtype)

    shapes = jax.eval_shape(lambda: Transformer.init(config, jax.random.key(0)))
    return with_shardings(jax.tree.map_with_path(typed, shapes))


def match_tensors(family: Family, like: Transformer, tensors: Tensors, spare_layers: int) -> Names:
    """The names that this checkpoint uses, once it has proved to hold each tensor of `like` and no other."""
    published = {**USUAL, **family.names(like.config)}
    options = [(names, _expected_shapes(like, names)) for names in (published, {**published, **family.fused_names})]
    names, expected = min(options, key=lambda option: len(option[1].keys() ^ tensors.shapes.keys()))
    remedy = "use the weights that belong to this config.json"
    if missing := [name for name in expected if name not in tensors.shapes]:
        raise ZooError(f"the tensor {missing[0]} is missing ({len(missing)} in all): {remedy}")
    for name, shape in expected.items():
        tensors.check_readable(name)
        if tensors.shapes[name] != shape:
            raise ZooError(f"the tensor {name} has shape {list(tensors.shapes[name])}, not {list(shape)}: {remedy}")
    left_over = [name for name in tensors.shapes if name not in expected]
    if extra := [name for name in left_over if not _is_spare(name, tensors, like.config, spare_layers)]:
        raise ZooError(f"the tensor {extra[0]} is left over ({len(extra)} in all): {remedy}")
    return names


def _expected_shapes(like: Transformer, names: Names) -> dict[str, tuple[int, ...]]:
    unpacked = jax.eval_shape(unpack_experts, like)
    shapes = {names[path].name: leaf.shape for path, leaf in arrays_by_path(unpacked) if not path.startswith("runs.")}
    for blocks, run in zip(unpacked.runs, layer_runs(like.config), strict=True):
        for path, leaf in arrays_by_path(blocks):
            if path != SELECTION_BIAS or path in names:
                stored, shape = names[path], leaf.shape[1:]
                experts = range(shape[0] if stored.per_expert else 1)
                shapes |= {stored.tensor_name(layer, n): stored.shape(shape) for layer in run for n in experts}
    return shapes


def _is_spare(name: str, tensors: Tensors, config: ModelConfig, spare_layers: int) -> bool:
    """Whether a tensor has no part in the logits: a copy, a cache, an empty one or a multi-token prediction layer."""
    if name == USUAL["unembedding"].name:
        tensors.check_readable(name)
        return np.array_equal(tensors.read(name), tensors.read(USUAL["embedding"].name))
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    predicts_ahead = layer is not None and 0 <= int(layer[1]) - config.num_layers < spare_layers
    return predicts_ahead or name.endswith("rotary_emb.inv_freq") or 0 in tensors.shapes[name]


def read_model(like: Transformer, tensors: Tensors, names: Names) -> Transformer:
    """Fill `like`, one matrix or expert at a time."""
    runs = layer_runs(like.config)
    total = sum(leaf.size for leaf in jax.tree.leaves(like))
    progress = tqdm(total=total, desc="loading", unit=" weights", unit_scale=True, delay=2, leave=False, disable=None)

    def read(path: str, layer: int | None, expert: int | None = None) -> np.ndarray:
        stored = names[path]
        values = stored.view(tensors.read(stored.tensor_name(layer, expert), None if stored.per_expert else expert))
        progress.update(values.size)
        return values

    def read_experts(experts: MoEExpertMlp, run: list[int]) -> MoEExpertMlp:
        shapes = jax.eval_shape(unpack_experts, experts)
        parts = [part for part, _ in arrays_by_path(shapes)]
        shards = [Shards(leaf) for leaf in jax.tree.leaves(experts)]
        pack = jax.jit(lambda weights: jax.tree.leaves(experts.repacked(weights)))

        def read_expert(at: tuple[int, ...]) -> None:
            if any(shard.wants(at) for shard in shards):
                weights = ExpertWeights(**{part: read(f"mlp.experts.{part}", run[at[0]], at[1]) for part in parts})
                for shard, packed in zip(shards, pack(weights), strict=True):
                    shard.fill(at, np.asarray(packed))

        list(pool.map(read_expert, np.ndindex(shapes.w_down.shape[:2])))
        return jax.tree.unflatten(jax.tree.structure(experts), [shard.finish() for shard in shards])

    def read_node(keys: Any, node: Any) -> Any:
        path = dotted(keys)
        if is_experts(node):
            return read_experts(node, runs[keys[1].idx])
        shards = Shards(node)
        if not path.startswith("runs."):
            shards.fill((), read(path, None))
        elif (path := dotted(keys[2:])) in names:
            run = runs[keys[1].idx]
            list(pool.map(lambda n: shards.fill((n,), read(path, run[n])), range(len(run))))
        return shards.finish()

    # Each process packs the experts that it holds on its own, outside the mesh, which the threads do not inherit.
    with progress, ThreadPoolExecutor(_THREADS) as pool:
        return jax.tree.map_with_path(read_node, like, is_leaf=is_experts)
