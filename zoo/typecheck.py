"""The run-time type checker that jaxtyping's import hook applies."""

import functools
from collections.abc import Callable
from typing import Any

from beartype import BeartypeConf, beartype

_CONF = BeartypeConf(is_pep484_tower=True)


def checker(function: Callable[..., Any]) -> Callable[..., Any]:
    """beartype, applied at the first call. Most functions are never called, and a command should not wait for them."""
    checked = functools.cache(lambda: beartype(conf=_CONF)(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return checked()(*args, **kwargs)

    return call
