"""A run's `metrics.jsonl`, reduced to what a page can show, in memory that does not grow with the run."""

import functools
import json
import math
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np

MAX_POINTS = 512
MAX_WINDOW = 50
SCALARS = ("loss", "val_loss", "grad_norm", "tokens_per_s", "learning_rate", "mfu", "balance_loss", "router_z_loss")
PER_LAYER = ("imbalance", "router_entropy")
LOAD_KEY = b'"expert_load"'


class Curve:
    """A number or vector over steps. Neighbouring lines are averaged, to keep at most MAX_POINTS points."""

    def __init__(self) -> None:
        self.last: Any = None
        self._points: list[tuple[Any, Any]] = []
        self._pending: list[tuple[int, Any]] = []
        self._stride = 1

    def add(self, step: int, value: Any) -> None:
        self.last = value
        self._pending.append((step, value))
        if len(self._pending) == self._stride:
            self._points.append(_mean(self._pending))
            self._pending = []
        if len(self._points) == MAX_POINTS:
            self._points = [_mean(self._points[i : i + 2]) for i in range(0, MAX_POINTS, 2)]
            self._stride *= 2

    def points(self) -> tuple[np.ndarray, np.ndarray]:
        """The steps, and the value at each."""
        points = [*self._points, _mean(self._pending)] if self._pending else self._points
        return np.array([step for step, _ in points]), np.array([value for _, value in points])


class History:
    """The lines read so far. `offset` is the byte after the last of them, `tail`."""

    def __init__(self, num_layers: int, num_experts: int) -> None:
        self.shape = (num_layers, num_experts)
        self.curves: dict[str, Curve] = defaultdict(Curve)
        self.step = 0
        self.dropped = 0
        self.unreadable = 0
        self.diverged_at: int | None = None
        self.offset = 0
        self.tail = b""
        self._load_lines: deque[tuple[int, bytes]] = deque(maxlen=MAX_WINDOW + 1)
        self._num_load_lines = 0

    def add(self, line: bytes) -> None:
        """Take in one line, or raise and change nothing."""
        record = {key: value for key, value in json.loads(_without_load(line)).items() if value is not None}
        step, dropped = int(record["step"]), int(record.get("dropped", 0))
        values: dict[str, Any] = {key: float(record[key]) for key in SCALARS if key in record}
        values |= {key: np.array(record[key], float).reshape(self.shape[0]) for key in PER_LAYER if record.get(key)}
        for key, value in values.items():
            self.curves[key].add(step, value)
        self.step = step
        self.dropped += dropped
        if self.diverged_at is None and not math.isfinite(values.get("loss", 0)):
            self.diverged_at = step
        if record.get("expert_load"):
            self._load_lines.append((step, line))
            self._num_load_lines += 1

    def recent_load(self) -> tuple[int, int, np.ndarray] | None:
        """The first and last step of the last tenth of the lines (at most MAX_WINDOW), and its summed counts."""
        size = min(math.ceil(self._num_load_lines / 10), MAX_WINDOW)
        if size == 0:
            return None
        lines = list(self._load_lines)
        counts = np.zeros(self.shape)
        for _, line in lines[-size:]:
            counts += np.array(json.loads(line)["expert_load"], float).reshape(self.shape)
        return lines[-size - 1][0] + 1 if len(lines) > size else 1, lines[-1][0], counts


def read_history(path: Path, num_layers: int, num_experts: int) -> History:
    """The history in a metrics file. A later call in this process reads only the lines appended since."""
    slot = _slot(path.resolve(), num_layers, num_experts)
    history = slot.pop() if slot else History(num_layers, num_experts)
    if not path.exists():
        return History(num_layers, num_experts)
    with path.open("rb", buffering=1 << 20) as file:
        file.seek(history.offset - len(history.tail))
        if file.read(len(history.tail)) != history.tail:  # a resume has cut the file back
            history = History(num_layers, num_experts)
            file.seek(0)
        for line in file:
            try:
                if not line.isspace():
                    history.add(line)
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                if not line.endswith(b"\n"):  # still being written
                    break
                history.unreadable += 1
            history.offset += len(line)
            history.tail = line
    slot.append(history)
    return history


@functools.lru_cache(maxsize=8)
def _slot(path: Path, num_layers: int, num_experts: int) -> list[History]:
    """Holds a file's history between reads, and is empty during one, so that an interrupted read is not kept."""
    return []


def _without_load(line: bytes) -> bytes:
    """The line with `true` for its expert counts. They are most of its bytes, and only the last few are shown."""
    start = line.find(LOAD_KEY)
    if start < 0:
        return line
    start += len(LOAD_KEY)
    next_key = line.find(b'"', start)
    end = line.rfind(b"]]", start, next_key if next_key >= 0 else None)
    return line if end < 0 else line[:start] + b":true" + line[end + 2 :]


def _mean(points: list[tuple[Any, Any]]) -> tuple[float, Any]:
    return sum(step for step, _ in points) / len(points), sum(value for _, value in points) / len(points)
