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
    revision: str | None
    """Which weights these are, where the source can move on: a run's step, or a hub commit."""

    def tokenizer(self) -> Tokenizer | None: ...

    def load(self, config: ModelConfig, dtype: str) -> Transformer:
        """The weights in `dtype`, over the current mesh. `config` is the source's, with other run-time settings."""
        ...


class RunSource:
    """A run's checkpoint: by default the newest intact one."""

    def __init__(self, folder: RunFolder, revision: str | None) -> None:
        record, steps = folder.read(), Checkpoints(folder.checkpoints).steps()
        if record is None or not steps:
            raise ZooError(f"{folder.path} has no checkpoint yet: let the run reach trainer.checkpoint_every steps")
        self._steps = [step for step in steps if revision in (None, str(step))]
        if not self._steps:
            raise ZooError(f"{folder.path} has no checkpoint {revision}: set init_revision to one of {steps}")
        self._folder, self.generation = folder, record.generation
        self.revision: str | None = str(self._steps[-1])
        # How the run was laid out says nothing about the machine that opens it.
        self.config = record.config.model.updated(
            {"moe.backend": "auto", "moe.matmul": "auto", "moe.capacity_factor": None, "remat": False}
        )

    def tokenizer(self) -> Tokenizer:
        return self._folder.tokenizer()

    def load(self, config: ModelConfig, dtype: str) -> Transformer:
        def stored_as(path: tuple[Any, ...], array: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype if path[-1].name == "selection_bias" else str(dtype))

        like = jax.tree.map_with_path(stored_as, eqx.filter_eval_shape(Transformer.init, config, jax.random.key(0)))
        return Checkpoints(self._folder.checkpoints).restore({"model": like}, self._steps)[1]["model"]


def open_source(source: str | os.PathLike, revision: str | None = None) -> Source:
    if (folder := RunFolder(os.fspath(source))).holds_a_run():
        return RunSource(folder, revision)
    from zoo.hub.checkpoint import HubCheckpoint

    return HubCheckpoint(os.fspath(source), revision)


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
