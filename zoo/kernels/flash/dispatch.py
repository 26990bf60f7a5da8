"""Which attention kernel runs. A library's is used only once it has matched ours on this machine's own device."""

import functools
import logging
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.kernels.attention import causal_attention
from zoo.kernels.flash.library import LENGTH_MULTIPLE, cudnn_attention, splash_attention
from zoo.kernels.flash.portable import first_keys, portable_attention
from zoo.mesh import per_shard

log = logging.getLogger("zoo")

Kernel = Callable[..., Array]

# A trial runs this many positions past the window. Rounding in bfloat16 stays well under the tolerance.
_TRIAL_LENGTH, _TOLERANCE = 1024, 2e-2


def packed_attention(
    q: Float[Array, "B S heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads Dv"],
    starts: Int[Array, "B S"],
    sinks: Float[Array, " heads"] | None,
    window: Int[Array, ""],
    windows: Collection[int | None],
) -> Float[Array, "B S heads Dv"]:
    """Attention over already scaled queries, each from its document's start, or the edge of its window, up to itself.

    `window` may be traced, and is one of `windows`. There, None stands for any that is at least the sequence's length.
    """
    length = q.shape[1]
    reaches = sorted({min(option or length, length) for option in windows})
    options = [reach if reach < length else None for reach in reaches]

    def blocked(q: Array, k: Array, v: Array, starts: Array, sinks: Array | None, window: Array) -> Array:
        return causal_attention(q, k, v, first_keys(starts, window), sinks)

    def portable(q: Array, k: Array, v: Array, starts: Array, sinks: Array | None, window: Array) -> Array:
        return portable_attention(q, k, v, first_keys(starts, window), sinks, reaches[-1])

    def from_library(kernel: Kernel, q: Array, k: Array, v: Array, starts: Array, sinks: Any, window: Array) -> Array:
        # Every window is computed, because on a GPU a branch that depends on data waits for the host.
        out = kernel(q, k, v, starts, sinks, options[0])
        for shorter, option in zip(reaches, options[1:], strict=False):
            out = jnp.where(window > shorter, kernel(q, k, v, starts, sinks, option), out)
        return out

    branches = {"cpu": blocked, "default": portable}
    for platform, kernel in _on_offer(q.dtype, sinks is not None).items():
        if all(_trusted(kernel, _Trial.like(q, v, sinks, option)) for option in options):
            branches[platform] = functools.partial(from_library, kernel)
    return per_shard(
        lambda rows, rest: lax.platform_dependent(*rows, *rest, **branches), (q, k, v, starts), (sinks, window)
    )


def _on_offer(dtype: np.dtype, has_sinks: bool) -> dict[str, Kernel]:
    """The library kernel that this machine can try, by the platform that it lowers for."""
    match jax.default_backend():
        case "gpu" if dtype == jnp.bfloat16 and not has_sinks:
            return {"cuda": cudnn_attention}
        case "tpu":
            return {"tpu": splash_attention}
        case _:
            return {}


class _Trial(NamedTuple):
    """A problem with the model's own heads, widths and window."""

    length: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: np.dtype
    has_sinks: bool
    window: int | None

    @staticmethod
    def like(q: Array, v: Array, sinks: Array | None, window: int | None) -> "_Trial":
        length = min(q.shape[1] + -q.shape[1] % LENGTH_MULTIPLE, (window or 0) + _TRIAL_LENGTH)
        return _Trial(length, q.shape[2], v.shape[2], q.shape[3], v.shape[3], q.dtype, sinks is not None, window)

    def error(self, kernel: Kernel) -> float:
        """The worst relative difference from the portable kernel, among the output and the gradients."""
        random, reach = np.random.default_rng(0), self.window or self.length

        def draw(heads: int, width: int, scale: float = 1) -> np.ndarray:
            return (scale * random.standard_normal((2, self.length, heads, width), np.float32)).astype(self.dtype)

        # One row is a single document, and the other has many.
        begins = random.random((2, self.length)) < np.array([[0], [0.05]])
        starts = np.maximum.accumulate(np.where(begins, np.arange(self.length, dtype=np.int32), 0), axis=1)
        q, k = draw(self.heads, self.head_dim, self.head_dim**-0.5), draw(self.kv_heads, self.head_dim)
        v, dout = draw(self.kv_heads, self.value_dim), draw(self.heads, self.value_dim)
        sinks = random.standard_normal(self.heads, np.float32) if self.has_sinks else None

        def theirs(starts: Array, q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
            return kernel(q, k, v, starts, sinks, self.window)

        def ours(starts: Array, q: Array, k: Array, v: Array, sinks: Array | None) -> Array:
            return portable_attention(q, k, v, first_keys(starts, reach), sinks, reach)

        def results(function: Kernel) -> list[np.ndarray]:
            def both(starts: Array, dout: Array, *args: Any) -> Any:
                out, pullback = jax.vjp(functools.partial(function, starts), *args)
                return out, pullback(dout)

            return [np.asarray(x, np.float32) for x in jax.tree.leaves(jax.jit(both)(starts, dout, q, k, v, sinks))]

        pairs = zip(results(theirs), results(ours), strict=True)
        return float(np.max([np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-30) for a, b in pairs]))


@functools.cache
def _trusted(kernel: Kernel, trial: _Trial) -> bool:
    try:
        # A new thread is outside the caller's trace and mesh, so the trial runs now, on one local device.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(trial.error, kernel).result()
        fault = None if error < _TOLERANCE else f"its relative error is {error:.2g}"
    except Exception as refusal:  # what a library supports varies with the device, and so does how it says no
        fault = str(refusal).strip().partition("\n")[0] or type(refusal).__name__
    if fault is not None:
        log.warning("Attention uses the slower portable kernel, because the library's failed its trial: %s", fault)
    return fault is None
