"""Check a backend against the reference, then time the very program that was checked."""

import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import cpuinfo
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from zoo.config import DType, GroupedMatmul, ModelConfig, MoEBackend
from zoo.errors import ZooError
from zoo.kernels.batched import padded_rows
from zoo.mesh import constrain, split_batch
from zoo.model.block import init_experts
from zoo.moe import MoEExpertMlp, resolve_backend
from zoo.moe.reference import reference_moe, relative_error

# The reference runs every token through every expert, so the check follows this many of the tokens.
CHECKED_TOKENS = 1024


class Shape(NamedTuple):
    tokens: int
    hidden_dim: int
    expert_dim: int
    num_experts: int
    top_k: int

    @property
    def flops(self) -> int:
        """The useful FLOPs of the forward and backward passes."""
        return 18 * self.tokens * self.top_k * self.hidden_dim * self.expert_dim


def draw_routing(shape: Shape, skewed: bool) -> Int[np.ndarray, "T K"]:
    """K distinct experts for each token: all equally likely or, if skewed, with odds of 1 / rank (Zipf's law)."""
    random = np.random.default_rng(0)
    odds = 1 / (1 + random.permutation(shape.num_experts)) if skewed else np.ones(shape.num_experts)
    scores = np.log(odds) + random.gumbel(size=(shape.tokens, shape.num_experts))
    return np.argsort(scores)[:, -shape.top_k :].astype(np.int32)


def describe_machine() -> dict[str, Any]:
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    return {
        "device": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()) if on_cpu else device.device_kind,
        "platform": device.platform,
        "mesh": dict(jax.sharding.get_abstract_mesh().shape),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("jax", "jaxlib", "zoo")},
    }


def median_seconds(function: Callable[[], Any], budget: float) -> float:
    """The median of at least three calls, after one to warm up."""

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function())
        return time.perf_counter() - start

    # Every process must make the same number of calls.
    repeats = max(3, min(int(budget / once()), 200)) if jax.process_count() == 1 else 10
    return statistics.median(once() for _ in range(repeats))


def dense_rate(dtype: str, budget: float) -> float:
    """The FLOP/s of a large dense product, over all the devices."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    rows = jax.jit(lambda: split_batch(jnp.tile(matrix, (jax.device_count(), 1))))()
    product = jax.jit(jnp.matmul)
    return 2 * len(rows) * size**2 / median_seconds(lambda: product(rows, matrix), budget)


def measure_backends(
    shape: Shape, model: ModelConfig, backends: Sequence[MoEBackend], matmuls: Sequence[GroupedMatmul], budget: float
) -> Iterator[dict[str, Any]]:
    """A row for each backend, grouped product and routing. Its `status` is `ok`, `wrong` or `unavailable`."""
    peak = dense_rate(model.dtype.value, budget)
    for backend, matmul in itertools.product(backends, matmuls):
        names = {"backend": backend.value, "matmul": matmul.value}
        try:
            resolve_backend(backend, shape.num_experts, shape.top_k)
            config = model.updated({"moe.backend": backend, "moe.matmul": matmul, "moe.capacity_factor": None})
            for row in _measure(shape, config, budget):
                yield names | row | ({"dense_share": row["flops_per_s"] / peak} if row["status"] == "ok" else {})
        except (ZooError, jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
            yield names | {"status": "unavailable", "reason": str(error).splitlines()[0][:300]}


def _forward(mlp: MoEExpertMlp, x: Array, experts: Array, weights: Array) -> Array:
    return mlp(x, experts, weights)


def _with_pullback(function: Any, mlp: Any, x: Array, experts: Array, weights: Array) -> tuple[Array, Any]:
    return jax.vjp(lambda mlp, x, weights: function(mlp, x, experts, weights), mlp, x, weights)


def _both(mlp: MoEExpertMlp, x: Array, experts: Array, weights: Array, dout: Array) -> tuple[Array, Any]:
    y, pullback = _with_pullback(_forward, mlp, x, experts, weights)
    return y, pullback(dout)


def _measure(shape: Shape, config: ModelConfig, budget: float) -> Iterator[dict[str, Any]]:
    sample = np.linspace(0, shape.tokens - 1, min(shape.tokens, CHECKED_TOKENS)).astype(np.int32)

    @jax.jit
    def problem(experts: Array) -> tuple[Any, ...]:
        keys, dtype = jax.random.split(jax.random.key(0), 3), config.dtype.value
        mlp = jax.tree.map(lambda array: array.astype(dtype), init_experts(keys[0], config))
        x, dout = jax.random.normal(keys[1], (2, shape.tokens, shape.hidden_dim), dtype)
        # With no cotangent outside the sample, the whole batch's gradients are the sample's.
        checked = jnp.zeros_like(dout).at[sample].set(dout[sample])
        return mlp, *map(split_batch, (x, experts, jax.random.uniform(keys[2], experts.shape), dout, checked))

    programs = None
    for routing in ("uniform", "skewed"):
        choices = draw_routing(shape, routing == "skewed")
        *args, dout, checked = problem(choices)
        if programs is None:
            start = time.perf_counter()
            both = jax.jit(_both).lower(*args, dout).compile()
            programs = both, time.perf_counter() - start, jax.jit(_forward).lower(*args).compile()
        both, compile_s, forward = programs
        error = _error(args, checked, both(*args, checked), forward(*args), sample)
        if not error < _tolerance(config.dtype):
            yield {"routing": routing, "status": "wrong", "reason": f"relative error {error:.2g}"}
            continue
        seconds = median_seconds(lambda: both(*args, dout), budget)  # noqa: B023
        kept = jax.eval_shape(lambda *args: _with_pullback(_forward, *args)[1], *args)
        memory: Any = both.memory_analysis()
        row = {"routing": routing, "status": "ok", "error": error}
        if config.moe.matmul is GroupedMatmul.BATCHED:
            row["padded_flops"] = (
                padded_rows(np.bincount(choices.ravel(), minlength=shape.num_experts), choices.size) / choices.size
            )
        yield row | {
            "forward_s": median_seconds(lambda: forward(*args), budget),  # noqa: B023
            "forward_backward_s": seconds,
            "flops_per_s": shape.flops / seconds,
            "kept_bytes": _bytes(kept) - _bytes((args[0].w13, args[0].w_down)),
            "scratch_bytes": memory.temp_size_in_bytes,
            "compile_s": compile_s,
        }


def _error(args: list[Any], dout: Array, actual: tuple[Array, Any], forward: Array, sample: np.ndarray) -> float:
    """The worst relative error among the outputs and every gradient."""

    @eqx.filter_jit
    def compare(args: list[Any], dout: Array, actual: tuple[Array, Any], forward: Array) -> Any:
        def rows(array: Array) -> Array:
            return constrain(array, jax.P())[sample]

        mlp, (y, (d_mlp, dx, d_weights)) = args[0], actual

        def reference(arrays: Any, x: Array, experts: Array, weights: Array) -> Array:
            return reference_moe(x, experts, weights, arrays, mlp.activation)

        expected, pullback = _with_pullback(reference, constrain(mlp.unpacked(), jax.P()), *map(rows, args[1:]))
        ours = rows(y), rows(forward), d_mlp.unpacked(), rows(dx), rows(d_weights)
        return constrain((ours, (expected, expected, *pullback(rows(dout).astype(expected.dtype)))), jax.P())

    ours, theirs = map(jax.tree.leaves, compare(args, dout, actual, forward))
    return float(np.max([relative_error(*pair) for pair in zip(ours, theirs, strict=True)]))


def _tolerance(dtype: DType) -> float:
    """Accelerators multiply float32 at lower precision: TF32 on a GPU, and bfloat16 on a TPU."""
    return 1e-4 if dtype is DType.FLOAT32 and jax.default_backend() == "cpu" else 2e-2


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
