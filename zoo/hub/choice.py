"""Which family a model is exported as: the first whose config.json reads back as the same function."""

import math
from typing import Any

from zoo.config import ModelConfig
from zoo.config.section import show
from zoo.errors import ZooError
from zoo.hub.architecture import architecture
from zoo.hub.families import FAMILIES
from zoo.hub.family import Family
from zoo.hub.names import SELECTION_BIAS
from zoo.hub.translate import read_config, write_config


def choose_family(config: ModelConfig, has_selection_bias: bool = False) -> Family:
    """The family that computes the same logits. Without one, the error names what the nearest one lacks."""
    losses = []
    for family in FAMILIES.values():
        try:
            lost = _lost(family, config)
        except ZooError:  # the family cannot even describe a model of this shape
            continue
        if has_selection_bias and SELECTION_BIAS not in family.names(config):
            lost.append(f"the selection bias that model.moe.router.balancing {config.moe.router.balancing} has moved")
        if not lost:
            return family
        losses.append((lost, family))
    lost, nearest = min(losses, key=lambda loss: len(loss[0]))
    raise ZooError(
        f"no transformers family has this architecture; the nearest, {nearest.model_type}, lacks {', '.join(lost)}: "
        "use the run folder as it is, or train from a family's preset"
    )


def _lost(family: Family, config: ModelConfig) -> list[str]:
    kept, typed = architecture(read_config(family, write_config(family, config))), config.flat()
    lost = [key for key, value in architecture(config).items() if not _same(value, kept.get(key))]
    # A setting that only follows from a lost one is no news.
    return [f"model.{key} {show(typed[key])}" for key in [key for key in lost if typed[key] is not None] or lost]


def _same(ours: Any, theirs: Any) -> bool:
    floats = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-9) if floats else ours == theirs
