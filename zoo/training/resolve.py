"""From the config as the user gave it to the one that a run uses and records."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from zoo.config import ModelConfig, RunConfig
from zoo.config.section import show
from zoo.config_file import unknown_key
from zoo.data.tokenizer import Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.kernels.options import cpu_options
from zoo.mesh import batch_shards
from zoo.model import Transformer
from zoo.moe import MoEBackend, resolve_backend
from zoo.training.adopt import adopt, initial_weights
from zoo.training.folder import Record, RunFolder
from zoo.training.schedule import peak_rate
from zoo.training.source import Source, open_source

log = logging.getLogger("zoo")

# Settings that leave the run the same run. The text and the tokenizer are compared by content, not by path.
_FREE_ON_RESUME = re.compile(
    r"run_dir|(mesh|distributed)\..*|model\.(remat|moe\.backend|moe\.matmul)|data\.(train|mixture|validation|tokenizer)"
    r"|trainer\.(microbatches|(log|eval|checkpoint|keep|extended)_.*)"
)


class Resolved(NamedTuple):
    config: RunConfig
    tokenizer: Tokenizer
    generation: dict[str, Any]
    source_model: ModelConfig | None
    """The architecture of `init`, before the user's settings."""
    first_model: Callable[[], Transformer]
    """Makes the weights of step 0."""


def resolve(config: RunConfig, overrides: Mapping[str, Any] | None = None, stored: Record | None = None) -> Resolved:
    """Apply `overrides`, and fill in what the tokenizer, `init` or a `stored` run decides."""
    config, chosen = overridden(config, overrides)
    paths = ("init", "data.train", "data.mixture", "data.validation")
    config = config.updated({key: _absolute(value) for key, value in config.flat().items() if key in paths})

    model, tokenizer, generation, source, source_model = config.model, None, {}, None, None
    if config.init is not None and stored is not None and stored.source_model is not None:
        # The source may have moved on, or gone, so the run's own record stands in for it.
        source_model, generation = stored.source_model, stored.generation
        tokenizer = RunFolder(config.run_dir).tokenizer()
        init = stored.config.init if _in_full(config.init) == stored.config.init else config.init
        config = config.updated({"init": init, "init_revision": config.init_revision or stored.config.init_revision})
    elif config.init is not None:
        source = open_source(config.init, config.init_revision)
        source_model, tokenizer, generation = source.config, source.tokenizer(), source.generation
        config = config.updated({"init_revision": config.init_revision or source.revision})
        if tokenizer is None and config.data.tokenizer is None:
            raise ZooError(f"init {config.init} has no tokenizer: set data.tokenizer")
    if source_model is not None:
        user_model = {key.removeprefix("model."): value for key, value in chosen.items() if key.startswith("model.")}
        model = adopt(source_model, user_model, str(config.init))
    if tokenizer is None or config.data.tokenizer is not None:
        tokenizer, own = load_tokenizer(config.data.tokenizer or "bytes"), tokenizer
        if own is None:
            generation = _stopping_at(tokenizer.eos_id, generation)
        elif stored is None and own.decode(range(own.vocab_size)) != tokenizer.decode(range(own.vocab_size)):
            raise ZooError(
                f"data.tokenizer {config.data.tokenizer} is not the vocabulary of init {config.init}: set it to null"
            )

    seq_len, longest = config.data.seq_len, model.max_seq_len or config.data.seq_len
    if seq_len > longest and "data.seq_len" in chosen:
        raise ZooError(
            f"data.seq_len is {seq_len}, past the model's context of {longest}: lower it, or raise model.max_seq_len"
        )
    model = model.updated({"vocab_size": model.vocab_size or tokenizer.vocab_size, "max_seq_len": longest})
    config = config.updated({"model": model, "data.seq_len": min(seq_len, longest)})
    spec = config.data.tokenizer
    config = config.updated(
        {"optimizer.learning_rate": peak_rate(config), "data.tokenizer": spec if spec == "bytes" else _absolute(spec)}
    )
    generation = generation or {"eos_token_id": tokenizer.eos_id}
    return Resolved(config, tokenizer, generation, source_model, lambda: _first_model(config, source))


def overridden(config: RunConfig, overrides: Mapping[str, Any] | None) -> tuple[RunConfig, dict[str, Any]]:
    """`config` with `overrides`, and all that the user set. Under `init`, only the source can judge `model.*` keys."""
    settings, overrides = config.flat(), overrides or {}
    if unknown := sorted(overrides.keys() - settings.keys()):
        raise unknown_key(unknown[0], settings)
    chosen = {key: settings[key] for key, default in RunConfig().flat().items() if settings[key] != default}
    adopts = overrides.get("init", config.init) is not None
    now = {key: value for key, value in overrides.items() if not (adopts and key.startswith("model."))}
    return config.updated(now), chosen | dict(overrides)


def _stopping_at(token: int, generation: dict[str, Any]) -> dict[str, Any]:
    """`generation`, with the token that ends the training documents among its stop tokens."""
    stops = generation.get("eos_token_id", token)
    stops = list(dict.fromkeys([*(stops if isinstance(stops, list) else [stops]), token]))
    return generation | {"eos_token_id": stops if len(stops) > 1 else token}


def check_mesh(config: RunConfig) -> MoEBackend:
    """The backend that will run on the current mesh, if the batch and the experts divide over it."""
    trainer, moe, devices = config.trainer, config.model.moe, batch_shards()
    unit = devices * trainer.microbatches
    if trainer.batch_size % unit:
        raise ZooError(
            f"trainer.batch_size {trainer.batch_size} does not divide over {devices} devices and "
            f"{trainer.microbatches} microbatch(es): set it to a multiple of {unit}, "
            f"such as {-(-trainer.batch_size // unit) * unit}"
        )
    if not config.model.moe_layers:
        return moe.backend
    return resolve_backend(moe.backend, moe.num_experts, moe.top_k, moe.capacity_factor)


def require_same_run(config: RunConfig, stored: Record, folder: RunFolder) -> None:
    """Refuse a config that would make the folder's run another one."""
    then = stored.config.flat()
    for key, value in config.flat().items():
        longer = key == "trainer.steps" and value > then[key]
        if value != then[key] and not longer and not _FREE_ON_RESUME.fullmatch(key):
            raise ZooError(
                f"{folder.path} holds a run with {key} {show(then[key])}, not {show(value)}: "
                "set it back to continue that run, or use another run_dir"
            )


def continued(config: RunConfig, stored: RunConfig, step: int) -> RunConfig:
    """`config`, with the record of every extension, so that it reproduces the run's learning rates."""
    old = stored.trainer
    plans = [(at, total) for at, total in zip(old.extended_at, old.extended_from, strict=True)]
    if config.trainer.steps > old.steps and step > 0:
        # After falling back to an older checkpoint, a recorded extension may still lie ahead.
        plans = [plan for plan in plans if plan[0] < step] + [
            (step, next((total for at, total in plans if at >= step), old.steps))
        ]
        log.info(
            "Extending from %d to %d steps: after step %d the learning rate warms up to a %d-step schedule, "
            "and decays with it.",
            *(old.steps, config.trainer.steps, step, config.trainer.steps),
        )
    return config.updated(
        {"trainer.extended_at": [at for at, _ in plans], "trainer.extended_from": [total for _, total in plans]}
    )


def _first_model(config: RunConfig, source: Source | None) -> Transformer:
    key = jax.random.key(config.trainer.seed)
    if config.init is None:
        quickly = cpu_options(xla_backend_optimization_level=1)  # it runs once
        return jax.jit(lambda key: Transformer.init(config.model, key), compiler_options=quickly)(key)
    return initial_weights(source or open_source(config.init, config.init_revision), config.model, key)


def _absolute(name: Any) -> Any:
    """A local path or glob in full, so that the recorded config works from any folder. A hub id stays as it is."""
    if isinstance(name, tuple):
        return tuple(map(_absolute, name))
    if name is None:
        return None
    return _in_full(name) if os.path.exists(_in_full(name)) or any(sign in name for sign in "*?[") else name


def _in_full(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
