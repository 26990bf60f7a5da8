"""Options for XLA's CPU compiler."""

import functools
from typing import Any

import jax


def cpu_options(**options: Any) -> dict[str, Any]:
    """Those of `options` that this XLA knows; none on an accelerator. They only tune speed, and releases drop some."""
    on_cpu = jax.default_backend() == "cpu"
    return {name: value for name, value in options.items() if on_cpu and _known(name, value)}


@functools.cache
def _known(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
