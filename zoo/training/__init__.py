"""Training: the step, the loop, the optimizers and the run folder."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo.training.dry_run import plan
    from zoo.training.loop import train

__all__ = ["plan", "train"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that opening a model does not wait for optax, orbax and grain."""
    if name not in __all__:
        raise AttributeError(f"module 'zoo.training' has no attribute {name!r}")
    return getattr(import_module({"plan": "zoo.training.dry_run", "train": "zoo.training.loop"}[name]), name)
