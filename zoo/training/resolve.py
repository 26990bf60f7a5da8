"""From the config as the user gave it to the one that a run uses and records."""

import logging
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax

from zoo.config import ModelConfig, RunConfig
from zoo.config.section import show
from zoo.data.tokenizer import Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.mesh import batch_shards
from zoo.model import Transformer
from zoo.moe import MoEBackend, resolve_backend
from zoo.training.folder import Record, RunFolder
from zoo.training.schedule import peak_rate
from zoo.training.source import Source, open_source

log = logging.getLogger("zoo")

# Model settings that say how to run or train the weights, not what function they stand for.
_TRAINING_SETTINGS = (
    *("dtype", "remat", "z_loss_weight", "max_seq_len", "moe.backend", "moe.matmul", "moe.capacity_factor"),
    *(f"moe.router.{name}" for name in ("balancing", "balance_weight", "bias_rate", "z_loss_weight")),
)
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
    """Fill in what the tokenizer, `init` or a `stored` run decides. `chosen` holds the keys that the user set."""
    settings = config.flat()
    if chosen is None:
        chosen = [key for key, default in RunConfig().flat().items() if settings[key] != default]
    user_model = {key.removeprefix("model."): settings[key] for key in chosen if key.startswith("model.")}
    config = config.updated(
        {key: _absolute(settings[key]) for key in ("init", "data.train", "data.mixture", "data.validation")}
    )

    model, tokenizer, generation = config.model, None, {}
    if config.init is not None and stored is not None:  # the source may have moved on, or gone
        fresh = {
            key: value
            for key, value in ModelConfig().flat().items()
            if key.startswith(("moe.backend", "moe.matmul", "remat"))
        }
        model, generation = stored.config.model.updated(fresh | user_model), stored.generation
        tokenizer = RunFolder(config.run_dir).tokenizer()
    elif config.init is not None:
        source = open_source(config.init)
        model, tokenizer, generation = _adopt(source, user_model, config.init), source.tokenizer(), source.generation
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
    return Resolved(config, tokenizer, generation or {"eos_token_id": tokenizer.eos_id}, lambda: _first_model(config))


def check_mesh(config: RunConfig) -> MoEBackend:
    """The backend that will run on the current mesh, if the batch and the experts divide over it."""
    trainer, moe, devices = config.trainer, config.model.moe, batch_shards()
    unit = devices * trainer.microbatches
    if trainer.batch_size % unit:
        raise ZooError(
            f"trainer.batch_size {trainer.batch_size} does not divide over {devices} devices and {trainer.microbatches} "
            f"microbatch(es): set it to a multiple of {unit}, such as {-(-trainer.batch_size // unit) * unit}"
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
            "Extending from %d to %d steps: after step %d the learning rate warms up to a %d-step schedule, and decays with it.",
            *(old.steps, config.trainer.steps, step, config.trainer.steps),
        )
    return config.updated(
        {"trainer.extended_at": [at for at, _ in plans], "trainer.extended_from": [total for _, total in plans]}
    )


def _adopt(source: Source, user_model: dict[str, Any], name: str) -> ModelConfig:
    """The source's architecture with the user's training settings, upcycled if they ask a dense source for experts."""
    architecture = {
        key: value for key, value in user_model.items() if key not in _TRAINING_SETTINGS and value is not None
    }
    model = source.config
    if not model.moe_layers and any(
        key.startswith("moe.") and value != model.flat()[key] or key == "moe.num_experts"
        for key, value in architecture.items()
    ):
        from zoo.hub.upcycle import upcycled_config

        model = upcycled_config(model, architecture)
    actual = model.flat()
    for key, value in architecture.items():
        if value != actual[key]:
            raise ZooError(f"model.{key} is {show(value)}, but init {name} has {show(actual[key])}: leave it out")
    return model.updated({key: value for key, value in user_model.items() if key in _TRAINING_SETTINGS})


def _first_model(config: RunConfig) -> Transformer:
    key = jax.random.key(config.trainer.seed)
    if config.init is None:
        return Transformer.init(config.model, key)
    source = open_source(config.init)
    if source.config.moe_layers == config.model.moe_layers:
        return source.load(config.model, "float32")
    from zoo.hub.upcycle import upcycle

    return upcycle(source.load(source.config, "float32"), config.model, key)


def _absolute(name: Any) -> Any:
    """A local path or glob in full, so that the recorded config works from any folder. A hub id stays as it is."""
    if isinstance(name, tuple):
        return tuple(map(_absolute, name))
    if name is None:
        return None
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) or any(sign in name for sign in "*?[") else name
