"""What a run takes from `init`, and what stays the user's."""

import logging
from typing import Any

from jaxtyping import PRNGKeyArray

from zoo.config import ModelConfig
from zoo.config.section import show
from zoo.errors import ZooError
from zoo.hub.architecture import TRAINING_SETTINGS, derived
from zoo.hub.upcycle import upcycle, upcycled_config
from zoo.model import Transformer
from zoo.training.source import Source

log = logging.getLogger("zoo")


def adopt(model: ModelConfig, user_model: dict[str, Any], name: str) -> ModelConfig:
    """The source's architecture with the user's training settings, upcycled if they ask a dense source for experts."""
    open_ended = ("vocab_size", "max_seq_len", "dense_dim", *derived(ModelConfig()))  # null only means "work it out"
    chosen = {key: value for key, value in user_model.items() if value is not None or key not in open_ended}
    fixed = {key: value for key, value in chosen.items() if key not in TRAINING_SETTINGS}
    if not model.moe_layers and any(key.startswith(("moe.", "dense_layers")) for key in fixed):
        model = upcycled_config(model, fixed)
    top_k = fixed.pop("moe.top_k", model.moe.top_k)  # no weight depends on it
    actual = model.flat()
    effective = actual | derived(model)
    for key, value in fixed.items():
        if show(value) not in (show(actual[key]), show(effective[key])):
            raise ZooError(f"model.{key} is {show(value)}, but init {name} has {show(effective[key])}: leave it out")
    adopted = model.updated({key: value for key, value in chosen.items() if key not in fixed})
    if top_k != model.moe.top_k:
        log.warning("init %s has top_k %d, so with %d the run starts from other logits.", name, model.moe.top_k, top_k)
    return adopted


def initial_weights(source: Source, config: ModelConfig, key: PRNGKeyArray) -> Transformer:
    """The source's weights for a `config` that `adopt` gave."""
    if source.config.moe_layers == config.moe_layers:
        return source.load(config, "float32")
    return upcycle(source.load(source.config, "float32"), config, key)
