"""The grouped product through `jax.lax.ragged_dot`: the TPU path.

Where XLA has no kernel for it, it multiplies every row by every expert and masks, so zeros meet idle experts' weights.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_OVER_ROWS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), lhs_ragged_dimensions=[0], rhs_group_dimensions=[])


def gmm(
    lhs: Float[Array, "M K"], rhs: Float[Array, "E _ _"], group_sizes: Int[Array, " E"], transposed: bool = False
) -> Float[Array, "M N"]:
    rhs = jnp.where((group_sizes > 0)[:, None, None], rhs.swapaxes(1, 2) if transposed else rhs, 0)
    return _used(lax.ragged_dot(_used(lhs, group_sizes), rhs, group_sizes), group_sizes)


def tgmm(lhs: Float[Array, "M K"], rhs: Float[Array, "M N"], group_sizes: Int[Array, " E"]) -> Float[Array, "E K N"]:
    return lax.ragged_dot_general(_used(lhs, group_sizes), _used(rhs, group_sizes), group_sizes, _OVER_ROWS)


def _used(rows: Float[Array, "M N"], group_sizes: Int[Array, " E"]) -> Float[Array, "M N"]:
    return jnp.where((jnp.arange(len(rows)) < group_sizes.sum())[:, None], rows, 0)
