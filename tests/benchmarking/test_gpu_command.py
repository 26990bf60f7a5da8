import json
import os
import subprocess
import sys

import pytest

from benchmarks import gpu
from benchmarks.gpu import Stage

WORKER = """
import json, os, sys, time
name, out = sys.argv[2], sys.argv[1]
print("a library's chatter")
print(json.dumps({"stage": name, "status": "wrong" if name == "wrong" else "ok", "platform": "cpu"}), flush=True)
while name == "hangs":
    time.sleep(1)
while name == "waits" and not (os.path.exists(out) and "waits" in open(out).read()):
    time.sleep(0.01)
if name == "crashes":
    sys.exit("out of memory")
"""


def run_stages(out, *stages):
    return gpu.run_all(stages, [sys.executable, "-S", "-c", WORKER, str(out)], 100, out, rehearsal=False)


def test_a_stage_that_crashes_or_hangs_keeps_its_rows_and_stops_no_other(tmp_path):
    out = tmp_path / "gpu.json"
    # `waits` ends only once its own row is in the file.
    assert not run_stages(out, Stage("crashes", 50), Stage("hangs", 2), Stage("waits", 98))
    results = json.loads(out.read_text())
    assert [row["stage"] for row in results["rows"]] == ["crashes", "hangs", "waits"]
    assert [stage["status"] for stage in results["stages"].values()] == ["failed", "timed out", "ok"]
    assert "out of memory" in results["stages"]["crashes"]["reason"]


def test_a_wrong_result_fails_the_command(tmp_path):
    assert run_stages(tmp_path / "gpu.json", Stage("right", 1))
    assert not run_stages(tmp_path / "gpu.json", Stage("wrong", 1))


def test_without_a_gpu_nothing_is_written(tmp_path):
    with pytest.raises(SystemExit, match="no GPU"):
        run_stages(tmp_path / "gpu.json", Stage("machine", 1))
    assert not list(tmp_path.iterdir())


def test_the_summary_sets_our_fastest_against_the_faster_peer():
    times = {"batched": 4.0, "mosaic": 2.0, "ragged_dot": 1.5, "grouped_mm": 1.0}
    common = {"stage": "layer", "status": "ok", "shape": {}, "routing": "uniform", "backend": "", "flops_per_s": 1}
    (line,) = gpu.summarise([common | {"matmul": name, "forward_backward_s": time} for name, time in times.items()])
    assert (line["matmul"], line["peer"], line["speedup"]) == ("mosaic", "grouped_mm", 0.5)


@pytest.mark.slow
def test_the_whole_command_rehearses_on_a_cpu(tmp_path):
    out = tmp_path / "gpu.json"
    command = [sys.executable, gpu.__file__, "--rehearse", "--minutes", "60", "--out", out]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads(out.read_text())
    assert results["rehearsal"] and list(results["stages"]) == [stage.call for stage in gpu.STAGES]
    assert len(results["summary"]) == 2
    assert sum(row["stage"] == "layer" and row["status"] == "ok" for row in results["rows"]) == 2 * 3 * 2
    for row in results["rows"]:
        needs_more = row.get("matmul") == "mosaic" or row.get("kernel") == "cudnn" or row["stage"] == "expert_parallel"
        assert row["status"] == "ok" or needs_more or "No module named 'torch'" in row["reason"], row
