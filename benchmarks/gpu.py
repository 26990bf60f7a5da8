"""Everything worth learning from a GPU, in ten minutes and with no network: parity first, then speed.

    python benchmarks/gpu.py

Each stage is a process of its own with a time limit, so one that fails or hangs costs only its own results.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zoo.files import write_atomically

ROOT = Path(__file__).resolve().parent.parent


class Stage(NamedTuple):
    """A function of `workers/gpu.py` with its arguments, and its share of the time. What it leaves goes to the rest."""

    call: str
    share: int


STAGES = [
    Stage("machine", 20),
    Stage("parity batched tiled ragged_dot", 55),
    Stage("parity mosaic", 35),
    Stage("torch_layer", 25),
    Stage("layer batched", 75),
    Stage("layer mosaic", 75),
    Stage("layer ragged_dot", 55),
    Stage("attention", 45),
    Stage("train", 70),
    Stage("sweep", 60),
    Stage("expert_parallel", 30),
    Stage("layer tiled", 40),
]


def run_stage(command: Sequence[str], limit: float, record: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Pass on each line of JSON that the command prints, and say how it ended."""
    start, late = time.monotonic(), threading.Event()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log, text=True, errors="replace") as process,
    ):
        timer = threading.Timer(limit, lambda: (late.set(), process.kill()))
        timer.start()
        try:
            for line in process.stdout or ():
                if line.startswith('{"') and line.endswith("}\n"):
                    record(json.loads(line))
            code = process.wait()
        finally:
            timer.cancel()
            process.kill()
        log.seek(0)
        errors = log.read().strip().splitlines()
    outcome = {"status": "ok", "seconds": time.monotonic() - start}
    if code == 0:
        return outcome
    print(*errors[-30:], sep="\n", file=sys.stderr)
    if late.is_set():
        return outcome | {"status": "timed out", "reason": f"stopped after {limit:.0f} s"}
    return outcome | {"status": "failed", "reason": f"exit status {code}: {errors[-1][:300] if errors else ''}"}


def summarise(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each shape and routing, our fastest layer beside the faster of torch's `grouped_mm` and `ragged_dot`."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        if row["stage"] in ("layer", "torch_layer") and row["status"] == "ok":
            groups.setdefault(json.dumps([row["shape"], row["routing"]]), []).append(row)
    summary = []
    for group in groups.values():
        group.sort(key=lambda row: row["forward_backward_s"])
        peers = [row for row in group if row["matmul"] in ("grouped_mm", "ragged_dot")]
        if best := next((row for row in group if row not in peers), None):
            line = {key: best[key] for key in ("shape", "routing", "backend", "matmul", "flops_per_s")}
            if peers:
                speedup = peers[0]["forward_backward_s"] / best["forward_backward_s"]
                line |= {"peer": peers[0]["matmul"], "speedup": speedup}
            summary.append(line)
    return summary


def run_all(stages: Sequence[Stage], worker: Sequence[str], seconds: float, out: Path, rehearsal: bool) -> bool:
    """Whether every stage finished and nothing was wrong."""
    results: dict[str, Any] = {"rehearsal": rehearsal, "machine": None, "summary": [], "stages": {}, "rows": []}
    deadline = time.monotonic() + seconds

    def save() -> None:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, json.dumps(results | {"summary": summarise(results["rows"])}, indent=1) + "\n")

    def record(row: dict[str, Any]) -> None:
        print(json.dumps(row), flush=True)
        if row["stage"] != "machine":
            results["rows"].append(row)
        elif row["platform"] == "gpu" or rehearsal:
            results["machine"] = {key: value for key, value in row.items() if key != "stage"}
        else:
            raise SystemExit("error: JAX finds no GPU: install zoo[cuda], or try the command out with --rehearse")
        save()

    for index, stage in enumerate(stages):
        limit = (deadline - time.monotonic()) * stage.share / sum(later.share for later in stages[index:])
        outcome = results["stages"][stage.call] = run_stage([*worker, *stage.call.split()], limit, record)
        print(f"{stage.call}: {outcome.get('reason', 'finished')}", file=sys.stderr, flush=True)
        save()
    finished = all(outcome["status"] == "ok" for outcome in results["stages"].values())
    return finished and not any(row["status"] == "wrong" for row in results["rows"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = list(dict.fromkeys(stage.call.split()[0] for stage in STAGES[1:]))
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the stages to run")
    parser.add_argument("--minutes", type=float, default=9.8, help="the time for all of them together")
    parser.add_argument("--rehearse", action="store_true", help="use tiny sizes, on any device")
    parser.add_argument("--out", type=Path, help="docs/results/gpu.json, or runs/gpu-rehearsal.json in a rehearsal")
    args = parser.parse_args()
    if not args.minutes > 0:
        parser.error("--minutes must be above 0")
    out = args.out or ROOT / ("runs/gpu-rehearsal.json" if args.rehearse else "docs/results/gpu.json")
    stages = [stage for stage in STAGES if stage.call.split()[0] in ("machine", *args.only)]
    worker = [sys.executable, "-m", "benchmarks.workers.gpu", "small" if args.rehearse else "full"]
    passed = run_all(stages, worker, 60 * args.minutes, out, args.rehearse)
    print(f"Wrote {out}", file=sys.stderr)
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
