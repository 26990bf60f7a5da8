"""The device mesh, and how arrays lie on it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

from zoo.config import MeshConfig
from zoo.errors import ZooError

DATA, EXPERT = "data", "expert"
AXES = (DATA, EXPERT)


def axis_sizes(config: MeshConfig, num_devices: int) -> tuple[int, int]:
    """The sizes of the data and expert axes, where -1 takes what the other leaves of this many devices."""
    data = config.data if config.data > 0 else max(num_devices // config.expert, 1)
    return data, config.expert if config.expert > 0 else max(num_devices // config.data, 1)


def mesh_shape(config: MeshConfig, num_devices: int) -> tuple[int, int]:
    """`axis_sizes`, if they use exactly this many devices."""
    data, expert = axis_sizes(config, num_devices)
    if data * expert != num_devices:
        expert = math.gcd(expert, num_devices)
        raise ZooError(
            f"mesh.data {config.data} and mesh.expert {config.expert} do not fit the {num_devices} device(s) here: "
            f"use --mesh.data {num_devices // expert} --mesh.expert {expert}"
        )
    return data, expert


def make_mesh(config: MeshConfig) -> Mesh:
    """A mesh of every device. Experts take the inner axis, whose devices are closest to each other."""
    return jax.make_mesh(mesh_shape(config, jax.device_count()), AXES, (AxisType.Auto,) * 2)


def abstract_mesh(data: int, expert: int) -> AbstractMesh:
    """A mesh to lower programs for, without its devices."""
    return AbstractMesh((data, expert), AXES, (AxisType.Auto,) * 2)


def axis_size(name: str) -> int:
    """The size of an axis of the current mesh; 1 if there is no such axis."""
    return jax.sharding.get_abstract_mesh().shape.get(name, 1)


def batch_axes() -> tuple[str, ...]:
    """The axes of the current mesh that split a batch."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(name for name in AXES if axis_size(name) > 1 and name not in manual)


def batch_shards() -> int:
    return math.prod(map(axis_size, batch_axes()))


def constrain(tree: Any, specs: Any) -> Any:
    """Lay arrays out on the current mesh. On one device there is nothing to do."""
    if not batch_axes():
        return tree
    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.reshard(tree, specs) if explicit else jax.lax.with_sharding_constraint(tree, specs)


def shardings(specs: Any) -> Any:
    """Each spec as a sharding over the current mesh, or on the default device if there is none."""
    mesh = jax.sharding.get_mesh()
    alone = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    return jax.tree.map(lambda spec: alone if mesh.empty else jax.NamedSharding(mesh, spec), specs)


def barrier() -> None:
    """Wait for every process."""
    if jax.process_count() > 1:
        with jax.set_mesh(None):
            multihost_utils.sync_global_devices("zoo")


def split_batch(array: jax.Array) -> jax.Array:
    """Split the first axis over the mesh, if it divides."""
    return constrain(array, P(batch_axes())) if len(array) % batch_shards() == 0 else array


def per_shard(
    function: Callable[..., Any], batched: Any, shared: Any = (), shared_specs: Any = None, fill: Any = 0
) -> Any:
    """`function(batched, shared)` on each device's part of the first axis of `batched`, and of the result.

    Kernels run under this, because the partitioner cannot split their loops. A ragged last part is padded with `fill`.
    """
    if not batch_axes():
        return function(batched, shared)
    length = len(jax.tree.leaves(batched)[0])
    padding = -length % batch_shards()
    if padding:

        def pad(array: jax.Array, value: int) -> jax.Array:
            return jnp.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1), constant_values=value)

        batched = jax.tree.map(pad, batched, jax.tree.broadcast(fill, batched))
    specs = (P(batch_axes()), P() if shared_specs is None else shared_specs)
    mapped = jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=False)
    result = mapped(constrain(batched, specs[0]), constrain(shared, specs[1]))
    return jax.tree.map(lambda a: constrain(a, P())[:length], result) if padding else result


def fsdp_spec(shape: tuple[int, ...], axes: tuple[str, ...] = AXES) -> P:
    """Split one of the last two axes of an array over as many of the mesh's `axes` as divide it."""
    axes = tuple(name for name in axes if axis_size(name) > 1)
    for names in (axes, axes[:1], axes[1:]):
        for dim in range(max(len(shape) - 2, 0), len(shape)):
            if names and shape[dim] % math.prod(map(axis_size, names)) == 0:
                return P(*(names if index == dim else None for index in range(len(shape))))
    return P(*[None] * len(shape))
