"""A Mixture-of-Experts model zoo in JAX and Equinox. Importing it loads neither."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxtyping import install_import_hook

from zoo.errors import ZooError

if TYPE_CHECKING:
    from zoo.training.source import load, load_tokenizer

__all__ = ["ZooError", "load", "load_tokenizer"]

# The checks run while JAX traces, so a compiled step pays nothing. Commands are left out: the hook
# does not reach a module run by `python -m`, and would leave stale bytecode behind.
install_import_hook(
    [
        f"zoo.{name}"
        for name in ("kernels", "moe", "model", "data", "hub", "inference", "training", "benchmarking", "mesh")
    ],
    "zoo.typecheck.checker",
)


def __getattr__(name: str) -> Any:
    match name:
        case "load" | "load_tokenizer":
            return getattr(import_module("zoo.training.source"), name)
        case "typecheck":  # the hook looks its checker up as an attribute
            return import_module("zoo.typecheck")
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")
