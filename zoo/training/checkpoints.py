"""Saving and restoring with orbax. Arrays are stored by name and in no backend's layout, so any backend opens them."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from zoo.errors import ZooError
from zoo.mesh import constrain, shardings
from zoo.model.sharding import partition_specs
from zoo.moe import pack_experts, unpack_experts

log = logging.getLogger("zoo")


class Checkpoints:
    """The numbered folders under `checkpoints/`. Orbax gives one its number only once it is complete."""

    def __init__(self, folder: Path, keep: int = 2) -> None:
        self._folder, self._keep = folder.absolute(), keep
        self._orbax: Any = None
        self._saving: int | None = None

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())

    def save(self, step: int, state: Any) -> None:
        """Start saving in the background. The caller may donate `state` as soon as this returns."""
        import orbax.checkpoint as ocp  # slow to import, so kept off the way to the first step

        self.wait()
        self._orbax = self._orbax or ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler())
        arrays = _snapshot(state)
        checksums, finite = jax.device_get(_inspect(arrays))
        if not finite:
            raise ZooError(
                f"the weights are not finite after step {step}: lower optimizer.learning_rate, in a new run_dir"
            )
        self._saving = step
        with self._reporting_failure():
            metadata = {"checksums": {name: int(value) for name, value in checksums.items()}}
            self._orbax.save(self._folder / str(step), args=ocp.args.StandardSave(arrays), custom_metadata=metadata)

    def check(self) -> None:
        """Raise if the background save has failed. Cheap enough for every step."""
        if self._saving is not None:
            with self._reporting_failure():
                self._orbax.check_for_errors()

    def wait(self) -> None:
        """Finish the background save. Only then are older checkpoints deleted."""
        if self._saving is None:
            return
        with self._reporting_failure():
            self._orbax.wait_until_finished()
        self._saving = None
        if jax.process_index() == 0:
            for step in self.steps()[: -self._keep]:
                shutil.rmtree(self._set_aside(step, "deleting"))

    def restore(self, like: Any, steps: list[int] | None = None, *, repair: bool = False) -> tuple[int, Any]:
        """The newest intact checkpoint's step, and its arrays as `like`, which may be part of what was saved.

        `steps` narrows the choice. With `repair`, damaged ones are renamed so that training can save their steps again.
        """
        damaged = []
        for step in reversed(steps or self.steps()):
            try:
                state = self._read(step, like)
            except Exception as error:  # orbax reports a short or missing file as a bare Exception
                cause = error.__cause__ or error
                if isinstance(cause, MemoryError) or "RESOURCE_EXHAUSTED" in str(cause):
                    raise cause from None
                log.warning("checkpoint %d is damaged (%s)", step, _first_line(cause))
                damaged.append(step)
                continue
            if damaged:
                log.warning("using checkpoint %d instead", step)
            if repair and jax.process_index() == 0:
                for bad in damaged:
                    self._set_aside(bad, "damaged")
            return step, state
        raise ZooError(
            f"{self._folder} holds no intact checkpoint: restore it from a backup, or train in a new run_dir"
        )

    def remove_unfinished(self) -> None:
        """Delete what a killed save or deletion left behind."""
        for pattern in ("*.orbax-checkpoint-tmp*", "*.deleting"):
            for path in self._folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def _read(self, step: int, like: Any) -> Any:
        import orbax.checkpoint as ocp

        path, unpacked = self._folder / str(step), jax.eval_shape(unpack_experts, like)
        placed = _by_name(shardings(partition_specs(unpacked)))
        # No dtype is asked for: orbax would cast to it silently.
        options = {name: ocp.ArrayRestoreArgs(sharding=sharding) for name, sharding in placed.items()}
        request = ocp.args.PyTreeRestore(dict.fromkeys(placed, 0), restore_args=options, partial_restore=True)
        arrays = ocp.PyTreeCheckpointer().restore(path, args=request)
        stored = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]["checksums"]
        for name, expected in _by_name(unpacked).items():
            if getattr(arrays.get(name), "shape", None) != expected.shape:
                raise ValueError(f"it has no {name} of shape {expected.shape}, which config.yaml describes")
        for name, checksum in jax.device_get(_inspect(arrays))[0].items():
            if checksum != stored[name]:
                raise ValueError(f"{name} fails its checksum")

        def assemble(arrays: dict[str, Array]) -> Any:
            state = pack_experts(
                jax.tree.unflatten(jax.tree.structure(unpacked), [arrays[name] for name in placed]), like
            )
            state = jax.tree.map(lambda array, wanted: array.astype(wanted.dtype), state, like)
            return constrain(state, partition_specs(state))

        return jax.jit(assemble)(arrays)

    def _set_aside(self, step: int, suffix: str) -> Path:
        target = self._folder / f"{step}.{suffix}"
        shutil.rmtree(target, ignore_errors=True)
        return (self._folder / str(step)).rename(target)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # tensorstore reports a full disk as a ValueError
            step, self._saving = self._saving, None
            self.remove_unfinished()
            raise ZooError(
                f"saving step {step} in {self._folder} failed ({_first_line(error)}): earlier checkpoints are intact, "
                "so free some space or mend the disk, and run the same command again"
            ) from error


@jax.jit
def _snapshot(state: Any) -> dict[str, Array]:
    """A copy: on CPU orbax reads the device's own memory, which the next step would overwrite."""
    unpacked = jax.tree.map(jnp.copy, unpack_experts(state))
    return _by_name(constrain(unpacked, partition_specs(unpacked)))


@jax.jit
def _inspect(arrays: dict[str, Array]) -> tuple[dict[str, Array], Array]:
    """Each array's sum of bits, which no mesh changes, and whether all are finite. Orbax's chunks have no checksum."""
    sums = {name: lax.bitcast_convert_type(array, jnp.uint32).sum() for name, array in arrays.items()}
    finite = jnp.isfinite(sum(array.sum() for name, array in arrays.items() if name.startswith("model.")))
    return constrain((sums, finite), jax.P())


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
