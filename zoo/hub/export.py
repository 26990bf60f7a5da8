"""A `Transformer` as a folder that transformers opens."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from tqdm import tqdm

from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.hub.checkpoint import INDEX, TOKEN_IDS, WEIGHTS
from zoo.hub.choice import choose_family
from zoo.hub.family import Json
from zoo.hub.names import SELECTION_BIAS, USUAL, Names, arrays_by_path
from zoo.hub.translate import write_config
from zoo.model import Transformer
from zoo.model.block import Block
from zoo.model.transformer import layer_runs
from zoo.moe import unpack_experts

FILE_BYTES = 2**30
"""A file is closed at the first layer that takes it past this size. Only one is in memory at a time."""

Arrays = dict[str, np.ndarray]


def export(
    model: Transformer,
    folder: str | os.PathLike,
    tokenizer: Tokenizer | None = None,
    generation: Mapping[str, Any] | None = None,
    dtype: str | None = None,
) -> str:
    """Write `model` to a new or empty folder, in `dtype` or else its own. Returns the family's `model_type`.

    The folder appears whole or not at all.
    """
    folder, config = require_empty(folder), model.config
    dtype = model.embedding.dtype.name if dtype is None else config.updated({"dtype": dtype}).dtype.value
    biases = [array for path, array in arrays_by_path(model) if path.endswith(SELECTION_BIAS)]
    family = choose_family(config, any(np.any(np.asarray(bias)) for bias in biases))
    generation = ({"eos_token_id": tokenizer.eos_id} if tokenizer else {}) | dict(generation or {})
    # An id left out would take the family's default, which belongs to another vocabulary.
    hf = write_config(family, config) | {key: generation.get(key) for key in TOKEN_IDS}

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
            partial = Path(scratch, "model")
            partial.mkdir()
            _write_json(partial / "config.json", hf | {"dtype": dtype, "torch_dtype": dtype})
            _write_json(partial / "generation_config.json", generation)
            if tokenizer is not None:
                tokenizer.save(partial)
            groups = _tensors(model, {**USUAL, **family.names(config)}, dtype)
            _write_weights(partial, groups, config.num_layers + 1)
            partial.rename(folder)  # this fails if the folder has gained a file since the check
    except (OSError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZooError(f"writing {folder} failed ({cause}): free some space, or name another folder") from error
    return family.model_type


def require_empty(folder: str | os.PathLike) -> Path:
    path = Path(folder).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ZooError(f"{path} is in use, and export overwrites nothing: name a new or empty folder")
    if "://" in os.fspath(folder) or path.is_mount():
        raise ZooError(f"export cannot rename its finished work to {folder}: name a new folder on a file system")
    return path


def _tensors(model: Transformer, names: Names, dtype: str) -> Iterator[Arrays]:
    """The tensors outside the layers, then each layer's."""
    outer = [(path, array) for path, array in arrays_by_path(model) if not path.startswith("runs.")]
    yield _lay_out(outer, names, None, dtype)
    for blocks, run in zip(model.runs, layer_runs(model.config), strict=True):
        for n, layer in enumerate(run):
            arrays = dict(arrays_by_path(_layer(blocks, n)))
            if SELECTION_BIAS in arrays and "mlp.shared.up.weight" in names and not model.config.moe.shared_dim:
                empty = np.zeros((model.config.hidden_dim, 0))  # transformers builds a shared expert of width 0
                arrays |= {f"mlp.shared.{part}.weight": empty for part in ("gate", "up")}
                arrays["mlp.shared.down.weight"] = empty.T
            if SELECTION_BIAS not in names:
                arrays.pop(SELECTION_BIAS, None)
            yield _lay_out(list(arrays.items()), names, layer, dtype)


@jax.jit
def _layer(blocks: Block, n: Any) -> Any:
    return unpack_experts(jax.tree.map(lambda array: array[n], blocks))


def _lay_out(arrays: list[tuple[str, Any]], names: Names, layer: int | None, dtype: str) -> Arrays:
    tensors: Arrays = {}
    for path, array in arrays:
        stored, kind = names[path], jnp.dtype("float32" if path == SELECTION_BIAS else dtype)
        for expert, values in enumerate(np.asarray(array) if stored.per_expert else [np.asarray(array)]):
            tensor = tensors.setdefault(stored.tensor_name(layer, expert), np.empty(stored.shape(array.shape), kind))
            stored.view(tensor)[...] = values
    return tensors


def _write_weights(folder: Path, groups: Iterator[Arrays], count: int) -> None:
    files: list[list[str]] = []
    held: Arrays = {}
    total = 0
    for n, group in enumerate(tqdm(groups, "writing", count, leave=False, unit=" layers", delay=2, disable=None), 1):
        held |= group
        if (size := sum(tensor.nbytes for tensor in held.values())) >= FILE_BYTES or n == count:
            safetensors.numpy.save_file(held, folder / str(len(files)), {"format": "pt"})
            files, held, total = [*files, list(held)], {}, total + size

    weight_map = {}
    for n, tensors in enumerate(files):
        name = WEIGHTS if len(files) == 1 else f"model-{n + 1:05}-of-{len(files):05}.safetensors"
        # safetensors makes its files private, whatever the umask.
        (folder / str(n)).rename(folder / name).chmod((folder / "config.json").stat().st_mode)
        weight_map |= dict.fromkeys(tensors, name)
    if len(files) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
