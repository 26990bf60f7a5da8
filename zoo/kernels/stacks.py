"""Reading one matrix out of a stack of them, without copying it or converting the stack.

XLA on CPU converts a whole bfloat16 array to float32 before slicing or updating it, so a stack may hold its bits.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

# Rows that a pass adds up, each an operation to compile. In the first pass, each is also a stream from memory.
_STREAMS, _TERMS = 8, 16
# Up to this many rows, reading a matrix once for each beats copying it once for a library's product.
FEW_ROWS = 4
# Compile with these for a CPU. Otherwise XLA writes out every term of a sum before it adds them up, and JAX 0.10 drops
# optimization barriers before they have kept anything from fusing.
CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cse_barrier_expander",
    "xla_cpu_prefer_vector_width": 512,
}


def on_one_cpu(array: Array) -> bool:
    return [device.platform for device in array.devices()] == ["cpu"]


def view_bits(array: Array) -> Array:
    """Outside `jit`: a bfloat16 array on a CPU as uint16, in the same memory. Any other array stays as it is."""
    if array.dtype != jnp.bfloat16 or not on_one_cpu(array):
        return array
    return jax.device_put(np.asarray(array).view(np.uint16), array.sharding, may_alias=True)


def to_bits(array: Float[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    return array.view(jnp.uint16) if array.dtype == jnp.bfloat16 else array


def from_bits(array: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    return array.view(jnp.bfloat16) if array.dtype == jnp.uint16 else array


def widened(array: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """float32. A shift vectorises where a conversion from bfloat16 does not."""
    return (
        (array.astype(jnp.uint32) << 16).view(jnp.float32) if array.dtype == jnp.uint16 else array.astype(jnp.float32)
    )


def pick(stack: Shaped[Array, "M ..."], indices: Int[Array, "*shape"]) -> Array:
    return stack.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def rows_times(
    rows: Float[Array, "R K"], stack: Shaped[Array, "M K N"], indices: Int[Array, " #R"]
) -> Float[Array, "R N"]:
    """`rows[r] @ stack[indices[r]]` in float32. Each row reads its matrix anew, so it is for a few rows."""
    terms = widened(pick(stack, indices)) * widened(rows)[..., None]
    # XLA vectorises a sum down the columns only if it is short enough to unroll.
    most = _STREAMS
    while (depth := terms.shape[1]) > 1:
        count = max((count for count in range(2, most + 1) if depth % count == 0), default=depth)
        terms, most = lax.optimization_barrier(terms.reshape(len(terms), count, depth // count, -1).sum(1)), _TERMS
    return terms[:, 0]


def times_transposed(
    rows: Float[Array, "*batch R K"], matrix: Shaped[Array, "*batch N K"]
) -> Float[Array, "*batch R N"]:
    """`rows @ matrix.T` in float32. For a few rows, it reads a slice of a larger array in place."""
    if rows.shape[-2] <= FEW_ROWS:
        return (widened(rows)[..., None, :] * widened(matrix)[..., None, :, :]).sum(-1)
    return product("...rk,...nk->...rn", rows, matrix)


def product(formula: str, rows: Float[Array, "..."], matrix: Shaped[Array, "..."]) -> Float[Array, "..."]:
    """A float32 `einsum` of many rows, multiplied in whichever format the platform does faster."""

    def in_float32(rows: Array, matrix: Array) -> Array:
        return jnp.einsum(formula, widened(rows), widened(matrix))

    def as_stored(rows: Array, matrix: Array) -> Array:
        matrix = from_bits(matrix)
        return jnp.einsum(formula, rows.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32)

    on_cpu = as_stored if multiplies_bfloat16() else in_float32
    return lax.platform_dependent(rows, matrix, cpu=on_cpu, default=as_stored)


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether this CPU has instructions for it. Without them, a bfloat16 product runs at half the float32 rate."""
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "bf16" in flags.read_text()
