"""Opening a model, from a run folder, a Hugging Face folder or a hub id."""

import os
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax

from zoo.config import ModelConfig
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.model import Transformer
from zoo.training.checkpoints import Checkpoints
from zoo.training.folder import RunFolder


@runtime_checkable
class Source(Protocol):
    """A stored model. Opening one reads no weights."""

    config: ModelConfig
    generation: dict[str, Any]

    def tokenizer(self) -> Tokenizer | None: ...

    def load(self, config: ModelConfig, dtype: str) -> Transformer:
        """The weights in `dtype`, over the current mesh. `config` is the source's, with other run-time settings."""
        ...


class RunSource:
    """The newest intact checkpoint of a run."""

    def __init__(self, folder: RunFolder) -> None:
        record = folder.read()
        if record is None or not any(path.name.isdecimal() for path in folder.checkpoints.glob("*")):
            raise ZooError(f"{folder.path} has no checkpoint yet: let the run reach trainer.checkpoint_every steps")
        self._folder, self.generation = folder, record.generation
        # How the run was laid out says nothing about the machine that opens it.
        self.config = record.config.model.updated(
            {"moe.backend": "auto", "moe.matmul": "auto", "moe.capacity_factor": None}
        )

    def tokenizer(self) -> Tokenizer:
        return self._folder.tokenizer()

    def load(self, config: ModelConfig, dtype: str) -> Transformer:
        def stored_as(path: tuple[Any, ...], array: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype if path[-1].name == "selection_bias" else str(dtype))

        like = jax.tree.map_with_path(stored_as, eqx.filter_eval_shape(Transformer.init, config, jax.random.key(0)))
        return Checkpoints(self._folder.checkpoints).restore({"model": like})[1]["model"]


def open_source(source: str | os.PathLike) -> Source:
    if (folder := RunFolder(os.fspath(source))).holds_a_run():
        return RunSource(folder)
    from zoo.hub.checkpoint import HubCheckpoint

    return HubCheckpoint(os.fspath(source))


def load(source: str | os.PathLike, dtype: str = "float32", *, backend: str = "auto") -> Transformer:
    """The model in a run folder, a Hugging Face folder or a hub id, stored and computed in `dtype`.

    Under `jax.set_mesh`, its weights are split over the mesh.
    """
    opened = open_source(source)
    config = opened.config.updated({"dtype": dtype, "moe.backend": backend})
    return opened.load(config, config.dtype.value)


def load_tokenizer(source: str | os.PathLike) -> Tokenizer:
    """The tokenizer that belongs to the same model."""
    tokenizer = open_source(source).tokenizer()
    if tokenizer is None:
        raise ZooError(f"{source} has no tokenizer: put its tokenizer.json beside the weights")
    return tokenizer
