"""From the config as the user gave it to the one that a run uses and records."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from zoo.config import ModelConfig, RunConfig
from zoo.config.section import show
from zoo.data.tokenizer import Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.kernels.options import cpu_options
from zoo.mesh import batch_shards
from zoo.model import Transformer
from zoo.moe import MoEBackend, resolve_backend
from zoo.training.adopt import adopt, initial_weights, stated
from zoo.training.folder import Record, RunFolder
from zoo.training.schedule import peak_rate
from zoo.training.source import Source, open_source

log = logging.getLogger("zoo")

# Settings that leave the run the same run. The text and the tokenizer are compared by content, not by path.
_FREE_ON_RESUME = (
    *("run_dir", "mesh.", "distributed.", "model.remat", "model.moe.backend", "model.moe.matmul"),
    *("data.train", "data.mixture", "data.tokenizer"),
    *(f"trainer.{name}" for name in ("microbatches", "log_", "eval_", "checkpoint_", "keep_", "extended_")),
)


class Resolved(NamedTuple):
    config: RunConfig
    tokenizer: Tokenizer
    generation: dict[str, Any]
    first_model: Callable[[], Transformer]
    """Makes the weights of step 0."""


def resolve(config: RunConfig, chosen: Collection[str] | None, stored: Record | None = None) -> Resolved:
    """Fill in what the tokenizer, `init` or a `stored` run decides.

    `chosen` holds the keys that the user set. As a mapping it also gives their values, which need only suit `init`.
    """
    settings = config.flat() | (dict(chosen) if isinstance(chosen, Mapping) else {})
    if chosen is None:
        chosen = [key for key, default in RunConfig().flat().items() if settings[key] != default]
    user_model = {key.removeprefix("model."): settings[key] for key in chosen if key.startswith("model.")}
    paths = ("init", "data.train", "data.mixture", "data.validation")
    config = config.updated({key: _absolute(value) for key, value in config.flat().items() if key in paths})

    model, tokenizer, generation, source = config.model, None, {}, None
    if config.init is not None and stored is not None:  # the source may have moved on, or gone
        fresh = {
            key: value
            for key, value in ModelConfig().flat().items()
            if key.startswith(("moe.backend", "moe.matmul", "remat"))
        }
        model, generation = stored.config.model.updated(fresh | stated(user_model)), stored.generation
        tokenizer = RunFolder(config.run_dir).tokenizer()
    elif config.init is not None:
        source = open_source(config.init)
        model = adopt(source.config, user_model, config.init)
        tokenizer, generation = source.tokenizer(), source.generation
        if tokenizer is None and config.data.tokenizer is None:
            raise ZooError(f"init {config.init} has no tokenizer: set data.tokenizer")
    if tokenizer is None or config.data.tokenizer is not None:
        tokenizer, own = load_tokenizer(config.data.tokenizer or "bytes"), tokenizer
        if (
            own is not None
            and stored is None
            and own.decode(range(own.vocab_size)) != tokenizer.decode(range(own.vocab_size))
        ):
            raise ZooError(
                f"data.tokenizer {config.data.tokenizer} is not the vocabulary of init {config.init}: set it to null"
            )

    seq_len, longest = config.data.seq_len, model.max_seq_len
    if longest is not None and seq_len > longest:
        raise ZooError(
            f"data.seq_len is {seq_len}, past the model's context of {longest}: lower it, or raise model.max_seq_len"
        )
    model = model.updated({"vocab_size": model.vocab_size or tokenizer.vocab_size, "max_seq_len": longest or seq_len})
    config = config.updated({"model": model})
    spec = config.data.tokenizer
    config = config.updated(
        {"optimizer.learning_rate": peak_rate(config), "data.tokenizer": spec if spec == "bytes" else _absolute(spec)}
    )
    generation = generation or {"eos_token_id": tokenizer.eos_id}
    return Resolved(config, tokenizer, generation, lambda: _first_model(config, source))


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
        if value != then[key] and not longer and not key.startswith(_FREE_ON_RESUME):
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
    return initial_weights(source or open_source(config.init), config.model, key)


def _absolute(name: Any) -> Any:
    """A local path or glob in full, so that the recorded config works from any folder. A hub id stays as it is."""
    if isinstance(name, tuple):
        return tuple(map(_absolute, name))
    if name is None:
        return None
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) or any(sign in name for sign in "*?[") else name
