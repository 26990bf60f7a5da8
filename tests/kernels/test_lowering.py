"""The whole training step as a GPU or TPU would get it, checked on a CPU."""

import os
import re
import subprocess
import sys
from collections import Counter
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

from zoo.config import Balancing, DType, GroupedMatmul, MoEBackend, RunConfig
from zoo.data.batch import Batch
from zoo.mesh import abstract_mesh
from zoo.model import Transformer
from zoo.training.step import init_state, train_step

SETTINGS = {"model.vocab_size": 512, "model.num_layers": 2, "model.dtype": DType.BFLOAT16}
AWKWARD = {
    "model.attention.window": 128,
    "model.attention.global_every": 2,
    "model.attention.sinks": True,
    "model.moe.expert_bias": True,
    "model.moe.router.balancing": Balancing.QUANTILE,
    "model.remat": True,
    "trainer.microbatches": 2,
}


def trace_step(settings):
    config = RunConfig().updated(SETTINGS | settings)
    state = eqx.filter_eval_shape(lambda: init_state(config, Transformer.init(config.model, jax.random.key(0))))
    array = jax.ShapeDtypeStruct
    batch = Batch(*(array((8, 1024), dtype) for dtype in (jnp.int32, jnp.int32, bool, jnp.int32)))
    return jax.jit(partial(train_step, config)).trace(state, batch, array((), jnp.float32), array((8,), bool))


def primitives_on_cuda(jaxpr):
    """A loop of a fixed count is a `scan`, so any `while` or `cond` that is left depends on data."""
    for equation in jaxpr.eqns:
        if platforms := equation.params.get("branches_platforms"):
            taken = next(index for index, names in enumerate(platforms) if names is None or "cuda" in names)
            yield from primitives_on_cuda(equation.params["branches"][taken].jaxpr)
            continue
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from primitives_on_cuda(inner)


RING, ALL_TO_ALL = ({"model.moe.backend": backend} for backend in (MoEBackend.RING, MoEBackend.RAGGED_ALL_TO_ALL))


# Dropless expert parallelism takes more rounds when a device overflows: one loop forward, and one backward.
@pytest.mark.parametrize(
    ("settings", "experts", "loops"),
    [
        pytest.param(AWKWARD, 1, 0, id="fused, with every awkward feature"),
        pytest.param(RING, 2, 2, id="ring"),
        pytest.param(ALL_TO_ALL, 2, 2, id="all to all", marks=pytest.mark.slow),
        pytest.param(ALL_TO_ALL | {"model.moe.capacity_factor": 1.2}, 2, 0, id="capacity", marks=pytest.mark.slow),
    ],
)
def test_a_step_on_cuda_takes_the_gpu_path_and_waits_for_the_host_only_between_rounds(settings, experts, loops):
    with jax.sharding.use_abstract_mesh(abstract_mesh(2, experts)):
        traced = trace_step(settings)
        on_cuda, on_tpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu"))
    primitives = Counter(primitives_on_cuda(traced.jaxpr.jaxpr))
    assert primitives["dot_general"] and (primitives["while"], primitives["cond"]) == (loops, 0)
    assert not re.search(r"ragged_dot|callback|stablehlo\.(infeed|outfeed|send|recv)\b", on_cuda)
    assert "ragged_dot" in on_tpu


@pytest.mark.slow
def test_a_step_lowers_with_the_hopper_kernels():
    program = trace_step({"model.moe.matmul": GroupedMatmul.MOSAIC}).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("custom_call @mosaic_gpu") == 6


def test_a_cpu_run_imports_nothing_for_accelerators(tmp_path):
    program = """
import sys, equinox  # it brings in the core of Pallas, through jax.extend
before = set(sys.modules)
from zoo.train import main
main()
banned = {"pallas", "mosaic", "triton", "nvidia", "mosaic_gpu", "torch"}
new = set(sys.modules) - before
print("imported:", *[name for name in new if banned & set(name.split("."))])
"""
    (tmp_path / "text.txt").write_text("Some text to train on.\n" * 200)
    words = "--data.train text.txt --data.seq_len 8 --trainer.steps 1 --optimizer.name adamw --model.num_layers 1"
    command = [sys.executable, "-c", program, *words.split(), "--model.hidden_dim", "8", "--model.moe.expert_dim", "4"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.endswith("imported:\n"), result.stdout + result.stderr
