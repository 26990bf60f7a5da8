"""Training on a mesh is the one-device run."""

import json
import logging
import re

import jax
import numpy as np
import pytest

from tests.parallel.meshes import on_mesh
from tests.parallel.runs import curve, first_state, on_one_device, take_steps, tiny, whole_run
from zoo.config import Balancing, MoEBackend, RouterConfig
from zoo.errors import ZooError
from zoo.mesh import make_mesh, split_batch
from zoo.model import Transformer
from zoo.moe import MoEExpertMlp, Router, balance_loss, next_selection_bias, router_z_loss, unpack_experts
from zoo.moe.reference import relative_error
from zoo.training import train
from zoo.training.checkpoints import Checkpoints
from zoo.training.resolve import check_mesh
from zoo.training.step import abstract_state

slow = pytest.mark.slow
ADAMW, MUON = {}, {"optimizer.name": "muon", "model.moe.router.balancing": "bias"}
RING, ALL_TO_ALL = ({"model.moe.backend": name} for name in ("ring", "ragged_all_to_all"))


@pytest.mark.parametrize(
    ("data", "expert", "settings"),
    [
        pytest.param(3, 1, ADAMW, id="data-adamw", marks=slow),
        pytest.param(1, 3, ADAMW | ALL_TO_ALL, id="expert-adamw", marks=slow),
        pytest.param(2, 3, ADAMW | RING | {"trainer.microbatches": 2}, id="mixed-adamw", marks=slow),
        pytest.param(4, 1, MUON, id="data-muon", marks=slow),
        pytest.param(1, 4, MUON | RING, id="expert-muon", marks=slow),
        pytest.param(2, 2, MUON | ALL_TO_ALL, id="mixed-muon"),
    ],
)
def test_twenty_steps_follow_the_one_device_run(data, expert, settings):
    config = tiny(settings)
    (_, actual), (_, expected) = whole_run(config, data, expert), whole_run(on_one_device(config), 1, 1)
    assert curve(expected)[-1, 0] < curve(expected)[0, 0] - 0.1
    np.testing.assert_allclose(curve(actual), curve(expected), atol=1e-3, rtol=0)
    for name, value in expected[1].router.items():
        np.testing.assert_allclose(actual[1].router[name], value, rtol=1e-4, err_msg=name)


def arrays_of(state):
    return [np.array(array) for array in jax.tree.leaves(jax.jit(unpack_experts)(state))]


def test_a_checkpoint_moves_from_four_devices_to_one_and_back_across_backends(tmp_path):
    four = tiny(MUON | ALL_TO_ALL)
    one, history, saved = on_one_device(four), [], None
    for config, size, start, stop in [(four, 2, 0, 7), (one, 1, 7, 14), (four, 2, 14, 20)]:
        with on_mesh(size, size):
            checkpoints = Checkpoints(tmp_path)
            state = checkpoints.restore(abstract_state(config))[1] if start else first_state(config)
            if saved is not None:
                np.testing.assert_equal(arrays_of(state), saved)
            state, steps = take_steps(config, state, start, stop)
            history, saved = history + steps, arrays_of(state)
            checkpoints.save(stop, state)
            checkpoints.wait()
    np.testing.assert_allclose(curve(history), curve(whole_run(one, 1, 1)[1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("data", "expert", "settings"),
    [pytest.param(3, 1, ADAMW, marks=slow), pytest.param(1, 4, MUON | RING, marks=slow), (2, 2, MUON | ALL_TO_ALL)],
)
def test_each_device_holds_its_share_of_the_state_before_and_after_training(data, expert, settings):
    with on_mesh(data, expert):
        first = first_state(tiny(settings))
    for part in (*first, *whole_run(tiny(settings), data, expert)[0]):
        arrays = jax.tree.leaves(part)
        held = sum(array.addressable_shards[0].data.nbytes for array in arrays)
        assert held < 1.01 * sum(array.nbytes for array in arrays) / (data * expert)


def test_no_matrix_is_whole_on_a_device_while_it_is_drawn():
    model = tiny({"model.hidden_dim": 48, "model.num_layers": 5}).model
    with on_mesh(2, 3):
        text = jax.jit(lambda: Transformer.init(model, jax.random.key(0))).lower().compile().as_text()
    shapes = {tuple(map(int, dims.split(","))) for dims in re.findall(r"[fu]32\[([\d,]+)\]", text)}
    assert (5, 4, 24, 20) in shapes  # five layers of four experts, split in two
    assert not [shape for shape in shapes if shape[-2:] in ((48, 48), (257, 48)) or {12, 10} <= set(shape)]


@pytest.mark.parametrize("balancing", [Balancing.BIAS, Balancing.QUANTILE])
def test_the_routers_gradient_and_balancing_are_those_of_the_whole_batch(balancing):
    config, key = RouterConfig(balancing=balancing), jax.random.key(0)
    router = Router.init(num_experts=4, hidden_dim=8, top_k=2, key=key, config=config)
    mlp = MoEExpertMlp.init(num_experts=4, hidden_dim=8, expert_dim=4, key=key, matmul=tiny().model.moe.matmul)
    # The two devices' tokens lean opposite ways, so a statistic of either half is not the whole's.
    x = np.random.default_rng(0).standard_normal((32, 8), np.float32) + np.float32([[2]] * 16 + [[-2]] * 16)

    def objective(router, mlp, x):
        routing = router(split_batch(x))
        losses = balance_loss(routing.stats), router_z_loss(routing.stats)
        margins = None if routing.margins is None else routing.margins[None, None]
        bias = next_selection_bias(router.selection_bias[None], routing.stats.counts[None], margins, config)
        return mlp(x, routing.experts, routing.weights).mean() + sum(losses), (*losses, bias)

    gradient = jax.jit(jax.grad(objective, has_aux=True))
    args = jax.device_get((router, mlp, x))
    expected = gradient(*args)
    with on_mesh(*((1, 2) if balancing is Balancing.BIAS else (2, 1))):
        actual = gradient(*args)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 1e-5


@slow
def test_a_run_names_its_backend_logs_what_it_drops_and_continues_on_another_mesh(tmp_path, caplog):
    settings = {"run_dir": str(tmp_path), "model.moe.capacity_factor": 0.375, "model.remat": True, "mesh.expert": 3}
    with caplog.at_level(logging.INFO, "zoo"):
        train(tiny(settings | {"trainer.steps": 2}))
        train(tiny(settings | {"trainer.steps": 4, "mesh.expert": 2}))
    assert re.findall(r"Backend (\w+)", caplog.text) == [MoEBackend.RAGGED_ALL_TO_ALL, MoEBackend.RING]
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    for line in lines:
        assert 0.625 * np.sum(line["expert_load"]) <= line["dropped"] < np.sum(line["expert_load"])


def settle(settings):
    config = tiny(settings)
    with jax.set_mesh(make_mesh(config.mesh)):
        return check_mesh(config)


@pytest.mark.parametrize(
    ("settings", "numbers", "remedy", "fix"),
    [
        (
            {"mesh.expert": 4},
            "expert 4 .* 6 device",
            "--mesh.data 3 --mesh.expert 2",
            {"mesh.data": 3, "mesh.expert": 2},
        ),
        ({"mesh.data": 2, "mesh.expert": 2}, "6 device", "--mesh.data 3 --mesh.expert 2", {"mesh.data": 3}),
        (
            {"mesh.expert": 6, "model.moe.num_experts": 8},
            "8 experts .* 6",
            "data 3 --mesh.expert 2",
            {"mesh.expert": 2},
        ),
        (
            {"mesh.expert": 3, "model.moe.num_experts": 7} | RING,
            "7 .* 3",
            "num_experts 9",
            {"model.moe.num_experts": 9},
        ),
        ({"trainer.batch_size": 8}, "batch_size 8 .* 6 devices", "such as 12", {"trainer.batch_size": 12}),
        ({"trainer.microbatches": 3}, "6 devices and 3 microbatch", "such as 18", {"trainer.batch_size": 18}),
        (RING, "ring .* mesh.expert is 1", "mesh.expert to 2", {"mesh.expert": 2}),
        (ALL_TO_ALL, "all_to_all .* mesh.expert is 1", "backend auto", {"model.moe.backend": "auto"}),
        ({"mesh.expert": 2, "model.moe.backend": "fused"}, "fused .* mesh.expert is 2", "ring", RING),
        ({"model.moe.capacity_factor": 1.5}, "mesh.expert above 1", "null", {"model.moe.capacity_factor": None}),
    ],
)
def test_a_bad_mesh_is_one_line_with_the_numbers_and_a_setting_that_works(settings, numbers, remedy, fix, tmp_path):
    with pytest.raises(ZooError, match=f"^.*{numbers}.*: .*{remedy}.*$"):
        train(tiny(settings | {"run_dir": str(tmp_path / "run")}))
    assert not (tmp_path / "run").exists()
    settle(settings | fix)
