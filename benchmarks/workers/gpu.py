"""The stages of `benchmarks/gpu.py`. Each yields rows whose `status` is `ok`, `wrong` or `unavailable`.

Nothing is timed until it has matched its reference.
"""

import dataclasses
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tests.kernels import cases
from tests.moe import cases as layer_cases
from zoo.benchmarking.layer import Shape, describe_machine, draw_routing, first_line, measure_backends, median_seconds
from zoo.config import DType, GroupedMatmul, MeshConfig, ModelConfig, MoEBackend, Optimizer, RunConfig
from zoo.kernels import batched
from zoo.kernels.flash.library import cudnn_attention
from zoo.kernels.flash.portable import first_keys, portable_attention
from zoo.mesh import make_mesh
from zoo.moe import ClampedSwiglu
from zoo.moe.reference import relative_error

Row = dict[str, Any]
TOLERANCE = layer_cases.TOLERANCE["bfloat16"]


class Sizes(NamedTuple):
    shapes: list[Shape]
    backends: list[MoEBackend]
    products: list[str]
    attention: list[cases.Attention]
    run: dict[str, Any]
    seconds: float


FULL = Sizes(
    # The shapes of Marin's and SonicMoE's published figures.
    shapes=[Shape(8192, 2048, 3072, 8, 2), Shape(24576, 1536, 256, 128, 8)],
    backends=layer_cases.LOCAL[::-1],
    products=list(cases.PRODUCTS),
    attention=[
        cases.Attention(4096, 16, 4, 128, 128),
        cases.Attention(4096, 16, 4, 64, 64, window=1024),
        cases.Attention(2001, 8, 8, 192, 128),
    ],
    run={"model.hidden_dim": 768, "model.attention.num_heads": 12, "model.moe.num_experts": 16, "data.seq_len": 2048}
    | {"model.moe.expert_dim": 512, "model.moe.top_k": 4},
    seconds=0.1,
)
SMALL = Sizes(
    shapes=[Shape(48, 16, 8, 6, 2)],
    backends=[MoEBackend.FUSED, MoEBackend.SCATTER],
    products=list(cases.PRODUCTS)[:1],
    attention=[cases.Attention(40, window=16)],
    run={"model.hidden_dim": 16, "model.num_layers": 1, "model.moe.expert_dim": 8, "data.seq_len": 16}
    | {"trainer.batch_size": 24},
    seconds=0.001,
)


def attempt(function: Callable[..., Row], *args: Any) -> Row:
    try:
        return function(*args)
    except Exception as error:  # whatever a device refuses with, the other rows still count
        return {"status": "unavailable", "reason": first_line(error)}


def verdict(actual: Any, expected: Any) -> Row:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return _verdict(float(np.max([relative_error(*pair) for pair in pairs])))


def _verdict(error: float) -> Row:
    if error < TOLERANCE:
        return {"status": "ok", "error": error}
    return {"status": "wrong", "reason": f"relative error {error:.2g}"}


def machine(_: Sizes) -> Iterator[Row]:
    yield describe_machine() | {"devices": jax.device_count()}


def parity(sizes: Sizes, *names: str) -> Iterator[Row]:
    """The tests' own awkward cases: idle experts, ragged edges, odd widths, NaN where nothing may read, and biases."""

    def product(matmul: GroupedMatmul, case: str) -> Row:
        lhs, weights, grads, *expected = cases.product_problem(*cases.PRODUCTS[case])
        group_sizes = jnp.int32(cases.PRODUCTS[case][0])
        return verdict(cases.product_and_gradients(matmul, lhs, weights, grads, group_sizes), expected)

    def whole_layer(matmul: GroupedMatmul) -> Row:
        case = layer_cases.make_case(301, 72, 40, 7, 3, bias=True, dtype="bfloat16", skew=2.0)
        # No value comes near this limit: at it, one rounding would switch a gradient on or off.
        run = partial(layer_cases.run, case, activation=ClampedSwiglu(100.0))
        return verdict(run(MoEBackend.FUSED, matmul=matmul), run(None))

    for matmul in map(GroupedMatmul, names):
        for case in sizes.products:
            yield {"matmul": matmul, "case": case} | attempt(product, matmul, case)
        yield {"matmul": matmul, "case": "a skewed layer with biases"} | attempt(whole_layer, matmul)


def _bench(sizes: Sizes, backends: list[MoEBackend], matmul: GroupedMatmul) -> Iterator[Row]:
    """The rows of `zoo.bench`. The first backend takes every shape before the others start, in case time runs out."""
    for group, shape in itertools.product((backends[:1], backends[1:]), sizes.shapes):
        moe = {f"moe.{name}": getattr(shape, name) for name in ("expert_dim", "num_experts", "top_k")}
        model = ModelConfig(hidden_dim=shape.hidden_dim, dtype=DType.BFLOAT16).updated(moe)
        for row in measure_backends(shape, model, group, [matmul], sizes.seconds):
            yield {"shape": shape._asdict()} | row


def layer(sizes: Sizes, matmul: str) -> Iterator[Row]:
    return _bench(sizes, sizes.backends, GroupedMatmul(matmul))


def expert_parallel(sizes: Sizes) -> Iterator[Row]:
    with jax.set_mesh(make_mesh(MeshConfig(data=1, expert=-1))):
        yield from _bench(sizes, [backend for backend in MoEBackend if backend.expert_parallel], GroupedMatmul.AUTO)


def torch_layer(sizes: Sizes) -> Iterator[Row]:
    jax.config.update("jax_platforms", "cpu")  # or JAX would take most of the GPU's memory

    def measure(shape: Shape, routing: str) -> Row:
        from benchmarks.workers.torch_layer import TorchLayer

        peer = TorchLayer(shape, draw_routing(shape, routing == "skewed"), "cuda" if sizes is FULL else "cpu")
        if (row := _verdict(peer.error()))["status"] != "ok":
            return row
        seconds = median_seconds(peer.step, sizes.seconds)
        return row | {"forward_backward_s": seconds, "flops_per_s": shape.flops / seconds, "torch": peer.version}

    for shape, routing in itertools.product(sizes.shapes, ("uniform", "skewed")):
        names = {"shape": shape._asdict(), "backend": "torch", "matmul": "grouped_mm", "routing": routing}
        yield names | attempt(measure, shape, routing)


def attention(sizes: Sizes) -> Iterator[Row]:
    def portable(q: Any, k: Any, v: Any, starts: Any, sinks: Any, window: int | None) -> Any:
        return portable_attention(q, k, v, first_keys(starts, window or q.shape[1]), sinks, window or q.shape[1])

    def measure(kernel: Any, window: int | None, args: Any, expected: Any) -> Row:
        both = partial(cases.attention_and_gradients, kernel, window, *args)
        row = verdict(both(), expected)
        return row | ({"forward_backward_s": median_seconds(both, sizes.seconds)} if row["status"] == "ok" else {})

    for case in sizes.attention:
        args = jax.device_put(case._replace(dtype="bfloat16").draw())
        expected = cases.attention_and_gradients(cases.dense_attention, case.window, *args)
        shape = {key: value for key, value in case._asdict().items() if key != "dtype"}
        for name, kernel in (("cudnn", cudnn_attention), ("portable", portable)):
            yield {"kernel": name, "shape": shape} | attempt(measure, kernel, case.window, args, expected)


def sweep(sizes: Sizes) -> Iterator[Row]:
    """The three Hopper kernels at several tile sizes, on both of a layer's products, beside the portable path."""
    from zoo.kernels import mosaic

    def passes(kernels: Any, lhs: Any, weights: Any, grads: Any, group_sizes: Any, **options: Any) -> Any:
        return (
            kernels.gmm(lhs, weights, group_sizes, **options),
            kernels.gmm(grads, weights, group_sizes, transposed=True, **options),
            kernels.tgmm(lhs, grads, group_sizes, **options),
        )

    @jax.jit
    def errors(actual: Any, expected: Any) -> Any:
        pairs = (
            (a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel())
            for a, b in zip(actual, expected, strict=True)
        )
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs])

    def measure(program: Any, args: Any, expected: Any) -> Row:
        if (row := _verdict(float(np.asarray(errors(program(*args), expected)).max())))["status"] != "ok":
            return row
        seconds = median_seconds(lambda: program(*args), sizes.seconds)
        return row | {"seconds": seconds, "flops_per_s": 6 * args[0].size * args[1].shape[2] / seconds}

    portable = jax.jit(partial(passes, batched))
    options = [mosaic.Tiles(*dims) for dims in ((), (256, 128), (128, 128, 64, 6), (128, 128, 128, 3))]
    for shape in sizes.shapes:
        group_sizes = jnp.int32(np.bincount(draw_routing(shape, False).ravel(), minlength=shape.num_experts))
        rows, hidden, width = shape.tokens * shape.top_k, shape.hidden_dim, shape.expert_dim
        for product, k, n in (("up", hidden, 2 * width), ("down", width, hidden)):
            dims = (rows, k), (shape.num_experts, k, n), (rows, n)
            args = *(jax.random.normal(jax.random.key(i), dim, jnp.bfloat16) for i, dim in enumerate(dims)), group_sizes
            expected, names = portable(*args), {"shape": shape._asdict(), "product": product}
            yield names | {"matmul": "batched"} | attempt(measure, portable, args, expected)
            for tiles in options:
                row = attempt(measure, jax.jit(partial(passes, mosaic, tiles=tiles)), args, expected)
                yield names | {"matmul": "mosaic", "tiles": dataclasses.asdict(tiles)} | row


def train(sizes: Sizes) -> Iterator[Row]:
    """A short run in bfloat16 with the default kernels. It is wrong if its loss does not fall."""
    from zoo.training import loop

    with tempfile.TemporaryDirectory() as folder:
        settings = {"model.dtype": DType.BFLOAT16, "optimizer.name": Optimizer.ADAMW, "optimizer.learning_rate": 1e-3}
        settings |= sizes.run | {"trainer.steps": 40, "trainer.log_every": 10, "trainer.eval_batches": 1}
        loop.train(RunConfig(run_dir=f"{folder}/run").updated(settings))
        lines = [json.loads(line) for line in Path(folder, "run", "metrics.jsonl").read_text().splitlines()]
    lines = [{key: line[key] for key in ("step", "loss", "tokens_per_s", "mfu") if key in line} for line in lines]
    falls = lines[-1]["loss"] < lines[0]["loss"]
    yield {"settings": settings, "lines": lines} | (
        {"status": "ok"} if falls else {"status": "wrong", "reason": "the loss did not fall"}
    )


def main(size: str, stage: str, *args: str) -> None:
    for row in globals()[stage](FULL if size == "full" else SMALL, *args):
        print(json.dumps({"stage": stage} | row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
