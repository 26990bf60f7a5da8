"""The expert layer, forward + backward in float32, beside transformers and Levanter."""

import contextlib
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from zoo.benchmarking.layer import Shape, draw_routing

WORKER = Path(__file__).parent / "workers" / "layer.py"
LOCAL = ["scatter", "sonic_xla", "sonic_xla_interleaved_w13", "sonic_xla_interleaved_w13_custom_vjp_down"]

# Shape, skewed routing, and whether the shape was kept out of tuning.
PROBLEMS = [
    (Shape(64, 512, 256, 32, 4), False, False),
    (Shape(2048, 256, 128, 16, 2), False, False),
    (Shape(4096, 512, 256, 32, 4), False, False),
    (Shape(4096, 512, 1024, 8, 2), False, False),
    (Shape(2048, 512, 256, 128, 8), False, False),
    (Shape(4096, 768, 256, 64, 8), False, True),
    (Shape(64, 256, 1024, 4, 2), False, True),
    (Shape(512, 256, 64, 256, 8), True, True),
    (Shape(1001, 333, 161, 23, 3), True, True),
    (Shape(4096, 384, 192, 48, 2), True, True),
    (Shape(32768, 256, 128, 64, 2), False, True),
]
# Levanter multiplies every row by every expert. Past this many FLOPs it takes many seconds and gigabytes a call.
LEVANTER_MOST_FLOPS = 1.3e12


class Worker(contextlib.AbstractContextManager):
    def __init__(self, python: str, library: str) -> None:
        self._process = subprocess.Popen(
            [python, WORKER, library], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, *request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def save_problem(path: Path, shape: Shape, skewed: bool) -> None:
    tokens, hidden, width, experts, top_k = shape
    random = np.random.default_rng(0)

    def draw(*size: int, scale: float = 1) -> np.ndarray:
        return scale * random.standard_normal(size, np.float32)

    np.savez(
        path,
        x=draw(tokens, hidden),
        dout=draw(tokens, hidden),
        experts=draw_routing(shape, skewed),
        weights=random.random((tokens, top_k), np.float32),
        w_gate=draw(experts, hidden, width, scale=hidden**-0.5),
        w_up=draw(experts, hidden, width, scale=hidden**-0.5),
        w_down=draw(experts, width, hidden, scale=width**-0.5),
    )


def compare_layer(pythons: dict[str, str], rounds: int) -> dict[str, Any]:
    """Median seconds for each variant of each library in `pythons`, taking turns within each round."""
    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "problem.npz"
        workers = {library: stack.enter_context(Worker(python, library)) for library, python in pythons.items()}
        rows = []
        for shape, skewed, held_out in PROBLEMS:
            save_problem(path, shape, skewed)
            sides = [("zoo", "auto")]
            if "transformers" in workers:  # batched_mm copies an expert's weights for every row
                few = shape.tokens * shape.top_k * shape.hidden_dim * shape.expert_dim < 5e7
                sides += [("transformers", variant) for variant in ("grouped_mm", "eager", "batched_mm")[: 2 + few]]
            seconds = _race(workers, sides, path, rounds)
            if "levanter" in workers and shape.flops * shape.num_experts < LEVANTER_MOST_FLOPS:
                # Apart, because its gigabytes of scratch memory slow whatever runs next. It is far enough behind.
                sides = [("levanter", "default"), *(("zoo", variant) for variant in LOCAL)]
                seconds |= _race(workers, sides, path, 1)
            rows.append({"shape": shape._asdict(), "skewed": skewed, "held_out": held_out, "seconds": seconds})
            print(tuple(shape), {name: round(value * 1e3, 1) for name, value in seconds.items()}, flush=True)
        return {"versions": {library: worker.ask("versions") for library, worker in workers.items()}, "rows": rows}


def _race(workers: dict[str, Worker], sides: list[tuple[str, str]], path: Path, rounds: int) -> dict[str, float]:
    norms = {(library, variant): workers[library].ask("prepare", variant, str(path)) for library, variant in sides}
    times: dict[tuple[str, str], list[float]] = {}
    for side, values in norms.items():
        if isinstance(values, str):
            print(f"{' '.join(side)} cannot run this shape: {values}")
        else:
            np.testing.assert_allclose(values, norms[sides[0]], rtol=1e-4, err_msg=f"{side} computes something else")
            times[side] = []
    for _ in range(rounds):
        for (library, variant), values in times.items():
            # A variant that has already lost to its own library's best by half is not timed again.
            best = min((min(other) for side, other in times.items() if side[0] == library and other), default=0)
            if library == "zoo" or not values or min(values) < 1.5 * best:
                values.append(workers[library].ask("time", variant, 0.3))
    for worker in workers.values():
        worker.ask("clear")
    return {" ".join(side): statistics.median(values) for side, values in times.items()}
