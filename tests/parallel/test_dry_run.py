"""The dry run, against published sizes and the compiler's own figures."""

import os
import re
import subprocess
import sys

import jax
import pytest

from tests.parallel.meshes import on_mesh
from tests.parallel.runs import tiny, traced_step
from zoo.cli.presets import find_config
from zoo.config import RunConfig
from zoo.config_file import load_config
from zoo.errors import ZooError
from zoo.mesh import abstract_mesh
from zoo.training import plan
from zoo.training.cost import count_parameters
from zoo.training.footprint import memory, sharded_bytes, traffic
from zoo.training.resolve import check_mesh
from zoo.training.step import abstract_state

slow = pytest.mark.slow


def cluster(name):
    return load_config(RunConfig, find_config(name))


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [("qwen3_30b_a3b", 30_532_122_624 + 48 * 128, 3.3e9), ("deepseek_v3_671b", 671_026_419_200, 37e9)],
)
def test_the_cluster_configs_have_the_published_sizes(name, total, active):
    """The totals are transformers'. Qwen3 has no selection bias there, and here it has one of zeros."""
    counts = count_parameters(abstract_state(cluster(name)).model)
    assert counts == (total, pytest.approx(active, rel=0.02))


def test_the_command_plans_a_cluster_offline_and_writes_nothing(tmp_path):
    command = [sys.executable, "-m", "zoo.train", "--config", "qwen3_30b_a3b", "--dry_run", "true"]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"(?s)32 .*ring.*30,532,.*FLOPs.*parameters +3\.55 GiB.*worst case.*exchanged", result.stdout)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_refuses_what_the_run_would():
    with pytest.raises(ZooError, match="batch_size 12 does not divide over 64 devices"):
        plan(tiny({"mesh.data": 16, "mesh.expert": 4}))


@pytest.mark.parametrize(("data", "expert"), [(8, 1), (1, 8), (8, 8), (4, 64)])
def test_the_state_per_device_falls_in_step_with_the_devices(data, expert):
    with jax.sharding.use_abstract_mesh(abstract_mesh(data, expert)):
        state = abstract_state(cluster("qwen3_30b_a3b"))
        assert sharded_bytes(state) == pytest.approx(12 * 30.532e9 / (data * expert), rel=0.01)


@pytest.mark.parametrize(("backend", "rows_per_token"), [("ring", 3), ("ragged_all_to_all", 2 * 3 / 4)])
def test_traffic_is_what_the_other_devices_need(backend, rows_per_token):
    config = tiny({"model.moe.backend": backend, "trainer.batch_size": 8})
    with jax.sharding.use_abstract_mesh(abstract_mesh(2, 4)):
        model = abstract_state(config).model
        sent = traffic(config, model, config.model.moe.backend)
    layers, tokens, row_bytes, routed = 2, 16, 4 * 24, 2 * 12 * 3 * 24 * 10
    assert sent.tokens == 4 * layers * tokens * rows_per_token * row_bytes
    assert sent.weights == sent.gradients == 4 * (routed / 4 / 2 + (count_parameters(model)[0] - routed) * 7 / 8)


def shape(*sizes):
    keys = "model.vocab_size model.hidden_dim model.num_layers model.moe.num_experts model.moe.top_k"
    keys += " model.moe.expert_dim trainer.batch_size data.seq_len"
    return dict(zip(keys.split(), sizes, strict=True)) | {"model.attention.num_heads": 4, "model.moe.matmul": "auto"}


SMALL, WIDE = shape(257, 128, 4, 8, 2, 128, 16, 128), shape(4096, 512, 6, 32, 4, 256, 8, 128)
LONG = shape(32768, 256, 3, 16, 4, 128, 16, 1024)
ALL_TO_ALL, REMAT = {"model.moe.backend": "ragged_all_to_all"}, {"model.remat": True}


@pytest.mark.parametrize(
    ("data", "expert", "settings"),
    [
        pytest.param(1, 4, SMALL | ALL_TO_ALL, id="small"),
        pytest.param(4, 1, WIDE | {"optimizer.name": "muon"}, id="wide", marks=slow),
        pytest.param(2, 2, LONG | REMAT | {"trainer.microbatches": 2}, id="long", marks=slow),
        pytest.param(1, 4, WIDE | ALL_TO_ALL | {"model.dtype": "bfloat16"}, id="bfloat16", marks=slow),
    ],
)
def test_the_memory_total_is_within_a_quarter_of_the_compilers(data, expert, settings):
    config = tiny(settings)
    with on_mesh(data, expert):
        estimate = memory(config, abstract_state(config), check_mesh(config), "cpu")
        actual = traced_step(config, jax.sharding.get_mesh()).lower().compile().memory_analysis()
    assert estimate.parameters + estimate.optimizer == pytest.approx(actual.argument_size_in_bytes, rel=0.01)
    assert sum(estimate) == pytest.approx(actual.argument_size_in_bytes + actual.temp_size_in_bytes, rel=0.25)
