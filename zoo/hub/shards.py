"""Filling sharded arrays piece by piece, in the memory where they will stay."""

import math
from typing import Any

import jax
import numpy as np
import psutil

from zoo.errors import ZooError
from zoo.mesh import shardings
from zoo.model.sharding import partition_specs

# XLA's CPU client adopts a buffer that is aligned like this, and copies any other.
_ALIGNMENT = 64


def with_shardings(shapes: Any) -> Any:
    """An abstract model, laid out on the current mesh or, without one, on the default device."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        shapes,
        shardings(partition_specs(shapes)),
    )


def check_memory(shapes: Any) -> None:
    """Refuse arrays that this process's devices have no room for."""
    leaves = jax.tree.leaves(shapes)
    devices = leaves[0].sharding.addressable_devices
    needed = sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)
    stats = next(iter(devices)).memory_stats() or {}
    if "bytes_limit" in stats:
        free, place = stats["bytes_limit"] - stats["bytes_in_use"], "on each device"
    else:
        needed, free, place = needed * len(devices), psutil.virtual_memory().available, "of memory"
    if needed > free:
        narrower = "load it in bfloat16, or " if leaves[0].dtype.itemsize > 2 else ""
        raise ZooError(
            f"the weights need {needed / 1e9:.3g} GB {place}, and {free / 1e9:.3g} GB are free: "
            f"{narrower}use a smaller model, or a machine with more memory or devices"
        )


class Shards:
    """This process's parts of one array. They start as zeros."""

    def __init__(self, like: jax.ShapeDtypeStruct) -> None:
        self._like: Any = like
        self._parts: dict[tuple[range, ...], np.ndarray] = {}
        for index in self._like.sharding.addressable_devices_indices_map(like.shape).values():
            if (box := self._box(index)) not in self._parts:
                shape = tuple(map(len, box))
                size = math.prod(shape) * like.dtype.itemsize
                memory = np.zeros(size + _ALIGNMENT, np.uint8)
                self._parts[box] = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(like.dtype).reshape(shape)

    def _box(self, index: Any) -> tuple[range, ...]:
        return tuple(range(size)[part] for size, part in zip(self._like.shape, index, strict=True))

    def _holding(self, at: tuple[int, ...]) -> list[tuple[range, ...]]:
        return [box for box in self._parts if all(n in span for n, span in zip(at, box, strict=False))]

    def wants(self, at: tuple[int, ...]) -> bool:
        return bool(self._holding(at))

    def fill(self, at: tuple[int, ...], values: np.ndarray) -> None:
        """`array[at] = values`, as far as this process holds it."""
        for box in self._holding(at):
            within = tuple(n - span.start for n, span in zip(at, box, strict=False))
            self._parts[box][within] = values[tuple(slice(span.start, span.stop) for span in box[len(at) :])]

    def finish(self) -> jax.Array:
        parts, self._parts = self._parts, {}
        array = jax.make_array_from_callback(self._like.shape, self._like.sharding, lambda at: parts[self._box(at)])
        return array.block_until_ready()
