import json
import sys

import jax
import pytest

from zoo import bench
from zoo.benchmarking import layer
from zoo.benchmarking.layer import Shape, draw_routing, measure_backends
from zoo.config import GroupedMatmul, ModelConfig, MoEBackend

SHAPE = Shape(48, 8, 4, 6, 2)
SETTINGS = {"hidden_dim": 8, "moe.expert_dim": 4, "moe.num_experts": 6, "moe.top_k": 2}


@pytest.fixture(autouse=True)
def no_large_product(monkeypatch):
    monkeypatch.setattr(layer, "dense_rate", lambda *_: 1e9)
    monkeypatch.setattr(bench, "keep_freed_memory", lambda: None)


def run_command(monkeypatch, out, *words):
    sizes = [word for key, value in SETTINGS.items() for word in (f"--model.{key}", str(value))]
    monkeypatch.setattr(
        sys, "argv", ["bench", *sizes, "--tokens", "48", "--seconds", "0.001", "--out", str(out), *words]
    )
    bench.main()
    return json.loads(out.read_text())


def test_the_command_reports_times_padding_and_why_a_backend_cannot_run(monkeypatch, tmp_path, capsys):
    words = "--backends", "[fused, ring]", "--matmuls", "[batched, mosaic]"
    results = run_command(monkeypatch, tmp_path / "new" / "bench.json", *words)
    assert (results["shape"], results["machine"]["jax"]) == (SHAPE._asdict(), jax.__version__)
    uniform, skewed, mosaic, ring, _ = results["rows"]
    for row, routing in ((uniform, "uniform"), (skewed, "skewed")):
        assert (row["routing"], row["status"]) == (routing, "ok")
        assert row["flops_per_s"] * row["forward_backward_s"] == pytest.approx(3 * 2 * 96 * (8 * 8 + 4 * 8))
        assert row["padded_flops"] == 6  # each device's 16 rows fit one tile, and each of 6 experts has one
    assert mosaic["status"] == ring["status"] == "unavailable"
    assert "Hopper" in mosaic["reason"] and "expert axis" in ring["reason"]
    table = capsys.readouterr().out
    assert table.count("6.00x the useful FLOPs") == 2 and ring["reason"] in table


def test_a_wrong_backend_gets_no_time_and_fails_the_command(monkeypatch, tmp_path):
    def wrong_gradient(mlp, x, experts, weights):
        return mlp(x, experts, jax.lax.stop_gradient(weights))

    monkeypatch.setattr(layer, "_forward", wrong_gradient)
    monkeypatch.setattr(layer, "_both", lambda *args, both=layer._both: both(*args))  # not the traced one
    with pytest.raises(SystemExit, match="1"):
        run_command(monkeypatch, tmp_path / "bench.json", "--backends", "[fused]", "--matmuls", "[batched]")
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert [row["status"] for row in rows] == ["wrong", "wrong"]
    assert not [key for row in rows for key in row if key.endswith("_s")]


@pytest.mark.slow
def test_a_backend_that_gives_nan_is_wrong(monkeypatch):
    monkeypatch.setattr(layer, "_forward", lambda mlp, x, *rest: mlp(x, *rest).at[0, 0].set(float("nan")))
    monkeypatch.setattr(layer, "_both", lambda *args, both=layer._both: both(*args))
    rows = measure_backends(SHAPE, ModelConfig().updated(SETTINGS), [MoEBackend.FUSED], [GroupedMatmul.BATCHED], 0.001)
    assert [row["status"] for row in rows] == ["wrong", "wrong"]


@pytest.mark.slow
def test_expert_parallel_backends_are_checked_and_timed_on_a_mesh(monkeypatch, tmp_path):
    words = "--mesh.expert", "3", "--backends", "[ring, ragged_all_to_all]"
    assert [row["status"] for row in run_command(monkeypatch, tmp_path / "bench.json", *words)["rows"]] == ["ok"] * 4


def test_skewed_routing_is_skewed_and_no_token_picks_an_expert_twice():
    shape = Shape(4096, 1, 1, 64, 4)
    uniform, skewed = (draw_routing(shape, skewed) for skewed in (False, True))
    assert all(len(set(row)) == 4 for row in [*uniform, *skewed])
    busiest = [max((choices == expert).sum() for expert in range(64)) / 256 for choices in (uniform, skewed)]
    assert busiest[0] < 1.3 and busiest[1] > 5
