"""The whole step, lowered for accelerators that are not here."""

import collections
import re

import jax
import pytest

from tests.parallel.meshes import on_mesh
from tests.parallel.runs import tiny, traced_step
from zoo.mesh import abstract_mesh

L, E, H, I, K, T = 3, 192, 1024, 320, 8, 128  # noqa: E741
SETTINGS = {
    "model.num_layers": L,
    "model.hidden_dim": H,
    "model.dtype": "bfloat16",
    "model.moe.num_experts": E,
    "model.moe.expert_dim": I,
    "model.moe.top_k": K,
    "model.moe.matmul": "auto",
    "data.seq_len": T,
}
slow = pytest.mark.slow


def shape_of(tensor):
    return tuple(map(int, tensor.split("x")[:-1]))


def collectives(text):
    """The shapes that each kind of collective takes."""
    found = collections.defaultdict(list)
    pattern = r"(?:stablehlo\.|@)(all_gather|reduce_scatter|all_to_all|ragged_all_to_all)\b.*? : \(tensor<(\w+)>"
    for kind, tensor in re.findall(pattern, text, re.DOTALL):
        found[kind].append(shape_of(tensor))
    return found


def holds_expert_weights(shape):
    return shape[-2:] in ((H, 2 * I), (H, I), (I, H)) and E in shape


@pytest.mark.parametrize(
    ("data", "expert", "backend", "settings"),
    [
        (1, 8, "ring", {}),
        (4, 64, "ragged_all_to_all", {"model.remat": True}),
        pytest.param(1, 8, "ragged_all_to_all", {"optimizer.name": "muon"}, marks=slow),
        pytest.param(32, 8, "ring", {"optimizer.name": "muon", "model.remat": True}, marks=slow),
        pytest.param(4, 16, "ragged_all_to_all", {"model.moe.capacity_factor": 1.25}, marks=slow),
    ],
)
def test_tokens_travel_by_the_backends_collectives_and_experts_stay_put(data, expert, backend, settings):
    config = tiny(SETTINGS | settings | {"model.moe.backend": backend, "trainer.batch_size": data * expert})
    with jax.sharding.use_abstract_mesh(mesh := abstract_mesh(data, expert)):
        traced = traced_step(config, mesh)
        texts = {platform: traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "tpu")}
    for platform, text in texts.items():
        found = collectives(text)
        assert ("ragged_dot" in text) == (platform == "tpu")
        if backend == "ring":
            assert set(found["all_gather"]) == {(T, H), (T, K)} and not found["ragged_all_to_all"]
            assert set(found["reduce_scatter"]) == {(expert * T, H), (expert * T, K)}
        else:
            assert set(found["all_gather"]) == {(1, E)} and not found["reduce_scatter"]
            assert (T * K, H) in found["ragged_all_to_all"]
            assert max(found["ragged_all_to_all"]) == (1.25 * T * K, H)  # however many devices could send to one
        assert bool(found["all_to_all"]) == (config.optimizer.name == "muon")

        # The partitioner adds the other collectives, wherever the layouts that it is given differ.
        layouts = re.findall(r"sdy\.sharding_constraint \S+ <@\w+, \[(.*?)\]> : tensor<(\w+)>", text)
        layouts += [pair[::-1] for pair in re.findall(r"tensor<(\w+)> \{[^}]*?sdy.sharding<@\w+, \[(.*?)\]>", text)]
        for specs, tensors in re.findall(
            r"manual_computation\(.*?in_shardings=\[(.*?)\] out_.*?\} : \((.*?)\) ->", text, re.S
        ):
            layouts += zip(re.findall(r"<@\w+, \[(.*?)\]", specs), re.findall(r"tensor<(\w+)>", tensors), strict=False)
        of_experts = [(spec, shape_of(tensor)) for spec, tensor in layouts if holds_expert_weights(shape_of(tensor))]
        assert len(of_experts) > 10
        for spec, shape in of_experts:
            assert "expert" in re.findall(r"\{(.*?)\}", spec)[shape.index(E)]


@pytest.mark.parametrize("backend", [pytest.param(name, marks=slow) for name in ("ring", "ragged_all_to_all")])
def test_once_partitioned_no_device_holds_other_devices_experts_or_every_layer_whole(backend):
    settings = {"model.hidden_dim": 48, "model.num_layers": 5, "model.moe.expert_dim": 14, "model.remat": True}
    with on_mesh(2, 3):
        config = tiny(settings | {"model.moe.backend": backend, "optimizer.name": "muon"})
        text = traced_step(config, jax.sharding.get_mesh()).lower().compile().as_text()
    shapes = {tuple(map(int, dims.split(","))) for dims in re.findall(r"f32\[([\d,]+)\]", text)}
    assert (4, 48, 28) in shapes  # one layer's own experts, gathered over `data`
    assert not [shape for shape in shapes if 12 in shape and {7, 14, 28} & set(shape)]
    assert not [shape for shape in shapes if shape[0] == 5 and shape[-2:] in ((48, 48), (48, 28), (48, 14), (14, 48))]
