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
from zoo.mesh import EXPERT, axis_size, batch_shards, constrain, split_batch
from zoo.model.block import init_experts
from zoo.moe import MoEExpertMlp, resolve_backend
from zoo.moe.activation import Activation
from zoo.moe.reference import reference_moe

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
            if matmul is GroupedMatmul.MOSAIC and jax.default_backend() != "gpu":
                raise ZooError(f"the mosaic kernels need a Hopper GPU, and this is a {jax.default_backend().upper()}")
            config = model.updated({"moe.backend": backend, "moe.matmul": matmul, "moe.capacity_factor": None})
            for row in _measure(shape, config, budget):
                yield names | row | ({"dense_share": row["flops_per_s"] / peak} if row["status"] == "ok" else {})
        except (ZooError, jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
            yield names | {"status": "unavailable", "reason": first_line(error)}


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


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
        error = _check(args, checked, both, forward, sample)
        if not error < _tolerance(config.dtype):
            yield {"routing": routing, "status": "wrong", "reason": f"relative error {error:.2g}"}
            continue
        seconds = median_seconds(lambda: both(*args, dout), budget)  # noqa: B023
        kept = jax.eval_shape(lambda *args: _with_pullback(_forward, *args)[1], *args)
        memory: Any = both.memory_analysis()
        yield {
            "routing": routing,
            "status": "ok",
            "error": error,
            **_padding(config, choices),
            "forward_s": median_seconds(lambda: forward(*args), budget),  # noqa: B023
            "forward_backward_s": seconds,
            "flops_per_s": shape.flops / seconds,
            "kept_bytes": _bytes(kept) - _bytes((args[0].w13, args[0].w_down)),
            "scratch_bytes": memory.temp_size_in_bytes,
            "compile_s": compile_s,
        }


@eqx.filter_jit
def _error(activation: Activation, args: Any, dout: Array, actual: Any, sample: Any) -> Array:
    """The worst relative error among the outputs and every gradient. No layout reaches it, so it compiles once."""

    def rows(array: Array) -> Array:
        return constrain(array, jax.P())[sample]

    def reference(arrays: Any, x: Array, experts: Array, weights: Array) -> Array:
        return reference_moe(x, experts, weights, arrays, activation)

    def error(ours: Array, theirs: Array) -> Array:
        ours, theirs = ours.astype(jnp.float32), theirs.astype(jnp.float32)
        return jnp.sqrt(jnp.square(ours - theirs).sum() / jnp.maximum(jnp.square(theirs).sum(), 1e-30))

    y, forward, d_arrays, dx, d_weights = actual
    expected, pullback = _with_pullback(reference, constrain(args[0], jax.P()), *map(rows, args[1:]))
    ours = rows(y), rows(forward), d_arrays, rows(dx), rows(d_weights)
    errors = jax.tree.map(error, ours, (expected, expected, *pullback(rows(dout).astype(expected.dtype))))
    # Whether a maximum keeps a NaN depends on the platform.
    return constrain(jnp.nan_to_num(jnp.stack(jax.tree.leaves(errors)), nan=jnp.inf, posinf=jnp.inf).max(), jax.P())


def _check(args: list[Any], dout: Array, both: Any, forward: Any, sample: np.ndarray) -> float:
    mlp, (y, (d_mlp, *grads)) = args[0], both(*args, dout)
    unpacked = eqx.filter_jit(MoEExpertMlp.unpacked)
    actual = y, forward(*args), unpacked(d_mlp), *grads
    return float(_error(mlp.activation, (unpacked(mlp), *args[1:]), dout, actual, sample))


def _padding(config: ModelConfig, choices: np.ndarray) -> dict[str, float]:
    """The FLOPs that the portable product does on one device, over the useful ones."""
    matmul, moe = config.moe.matmul, config.moe
    portable = matmul is GroupedMatmul.BATCHED or (matmul is GroupedMatmul.AUTO and jax.default_backend() == "gpu")
    if not portable or axis_size(EXPERT) > 1:
        return {}
    own = choices[: -(-len(choices) // batch_shards())].ravel()
    return {"padded_flops": padded_rows(np.bincount(own, minlength=moe.num_experts), own.size) / own.size}


def _tolerance(dtype: DType) -> float:
    """Accelerators multiply float32 at lower precision: TF32 on a GPU, and bfloat16 on a TPU."""
    return 1e-4 if dtype is DType.FLOAT32 and jax.default_backend() == "cpu" else 2e-2


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
