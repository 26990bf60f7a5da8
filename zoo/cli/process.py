"""What a command changes about its own process. Importing `zoo` changes none of it."""

import ctypes
import logging
import os
import platform
import sys
from importlib import import_module

from zoo.files import cache_dir

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def prepare_process() -> None:
    """Call it before importing JAX. The user's own environment variables win."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    keep_freed_memory()
    _quiet_orbax()
    # A library that a type-checked module is first to import finds no bytecode, because jaxtyping's hook renames it.
    import_module("equinox")


def _quiet_orbax() -> None:
    """Besides raising, a failed read or write logs a traceback, and closes the event loop under all the others."""

    def report_unraisable(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(event)

    sys.unraisablehook = report_unraisable
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name not in ("absl", "asyncio"))
    logging.basicConfig(handlers=[handler])


def keep_freed_memory() -> None:
    """XLA on CPU allocates its buffers anew for every step. By default glibc unmaps them, so pages fault again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
