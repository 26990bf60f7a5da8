"""`metrics.jsonl` and the TensorBoard events that mirror it."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.training.step import StepMetrics


class Meter:
    """Gathers the steps since the last line. Loads and drops are summed; the rest is the last step's."""

    def __init__(self, tokens_per_step: int) -> None:
        self._tokens_per_step = tokens_per_step
        self.restart()

    def restart(self) -> None:
        self._start, self._steps = time.perf_counter(), 0
        self._load: Any = np.int64(0)
        self._dropped = 0

    def add(self, step: int, metrics: StepMetrics) -> None:
        require_finite(step, loss=float(metrics.loss), gradient=float(metrics.grad_norm))
        self._steps, self._step, self._last = self._steps + 1, step, metrics
        self._load = self._load + metrics.router.get("expert_load", 0)
        self._dropped += int(metrics.router.get("dropped", 0))

    def line(self) -> dict[str, Any]:
        step_s = (time.perf_counter() - self._start) / self._steps
        line = {"step": self._step, "loss": float(self._last.loss), "grad_norm": float(self._last.grad_norm)}
        line |= {"step_s": step_s, "tokens_per_s": self._tokens_per_step / step_s}
        if self._last.router:
            line |= {name: np.asarray(value).tolist() for name, value in self._last.router.items()}
            imbalance = self._load.max(1) / np.maximum(self._load.mean(1), 1e-9)
            line |= {"dropped": self._dropped, "imbalance": imbalance.tolist(), "expert_load": self._load.tolist()}
        return line


def require_finite(step: int, **values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise ZooError(f"the {name} is {value} at step {step}: lower optimizer.learning_rate, in a new run_dir")


class MetricsLog:
    """Appends to both logs, after cutting off the steps past `step`, which a resumed run takes again."""

    def __init__(self, path: Path, step: int) -> None:
        self._path, self._first_step, self._events = path, step + 1, None
        self.last: dict[str, Any] = {}
        with path.open("a+b") as file:
            file.seek(0)
            kept = 0
            for text in file:
                try:
                    line = json.loads(text)
                except ValueError:
                    continue  # dropped if it is the torn last line, and left alone otherwise
                if line["step"] > step:
                    break
                kept, self.last = file.tell(), line
            file.truncate(kept)

    def write(self, line: dict[str, Any], *, durable: bool) -> None:
        """A `durable` line reaches the disk before this returns, as a checkpoint's must."""
        self.last = line
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self._write_event(line)
        except OSError as error:
            raise ZooError(
                f"cannot write the metrics in {self._path.parent} ({error.strerror}): the checkpoints are intact, so "
                "free some space or mend the disk, and run the same command again"
            ) from error

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def _write_event(self, line: dict[str, Any]) -> None:
        # Imported here to keep it off the way to the first step. `EventFileWriter` would write from a thread.
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        event: Any = event_pb2
        events = []
        if self._events is None:
            path = self._path.parent / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
            path.parent.mkdir(exist_ok=True)
            self._events = RecordWriter(path.open("wb", buffering=0))
            # The second tells TensorBoard to forget an earlier attempt at these steps.
            events = [{"file_version": "brain.Event:2"}, {"step": self._first_step, "session_log": {"status": "START"}}]
        scalars = {name: value for name, value in line.items() if name != "step" and not isinstance(value, list)}
        for name in ("imbalance", "router_entropy"):
            scalars |= {f"{name}/{index}": value for index, value in enumerate(line.get(name, ()))}
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        for fields in [*events, {"step": line["step"], "summary": {"value": values}}]:
            self._events.write(event.Event(wall_time=time.time(), **fields).SerializeToString())
