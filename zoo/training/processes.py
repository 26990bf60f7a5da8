"""Several processes in one run, and the signals that stop them."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from zoo.config import DistributedConfig
from zoo.errors import ZooError
from zoo.mesh import batch_axes, shardings


def join_cluster(config: DistributedConfig) -> None:
    """Connect to the other processes, if there are any. JAX looks at the environment only when asked to."""
    if (config.coordinator is None and not config.detect) or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    host = (config.coordinator or "").rpartition(":")[0]
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.num_processes,
            config.process_id,
            cluster_detection_method=None if config.detect else "deactivate",
            heartbeat_timeout_seconds=config.timeout_s,
            shutdown_timeout_seconds=config.timeout_s,
            # JAX would listen on every interface, even for a coordinator on loopback.
            coordinator_bind_address=config.coordinator if host in ("localhost", "127.0.0.1", "[::1]") else None,
        )
    except ValueError as error:
        raise ZooError(
            f"distributed.detect found no cluster ({error}): set distributed.coordinator, num_processes and process_id"
        ) from error


def own_rows(batch_size: int) -> slice:
    """The rows of each batch that this process's devices take."""
    parts = shardings(jax.P(batch_axes())).addressable_devices_indices_map((batch_size,)).values()
    rows = sorted({row for (part,) in parts for row in range(batch_size)[part]})
    return slice(rows[0], rows[-1] + 1)


def place(rows: Any, batch_size: int) -> Any:
    """Global arrays, from the `own_rows` that each process holds."""
    sharding, offset = shardings(jax.P(batch_axes())), own_rows(batch_size).start
    if jax.process_count() == 1:
        return jax.device_put(rows, sharding)

    def whole(local: np.ndarray) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            return local[np.arange(batch_size)[index[0]] - offset]

        return jax.make_array_from_callback((batch_size, *local.shape[1:]), sharding, shard)

    return jax.tree.map(whole, rows)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C in a list, instead of dying. A second Ctrl-C is not deferred."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
