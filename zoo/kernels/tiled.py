"""The grouped product as a loop over tiles: the CPU path."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo.kernels.tiles import Picks, for_each_tile, outer, times


def gmm(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "E _ _"],
    group_sizes: Int[Array, " E"],
    transposed: bool = False,
    *,
    expected_rows: int,
) -> Float[Array, "M N"]:
    def multiply(experts: Picks, rows: Picks, out: Array) -> Array:
        return rows.write(out, times(rows.read(lhs), experts.read(rhs), transposed))

    out = jnp.zeros((len(lhs), rhs.shape[1 if transposed else 2]), lhs.dtype)
    size = rhs.size // len(rhs)
    return for_each_tile(multiply, out, group_sizes, num_rows=len(lhs), expected_rows=expected_rows, expert_size=size)


def tgmm(
    lhs: Float[Array, "M K"], rhs: Float[Array, "M N"], group_sizes: Int[Array, " E"], *, expected_rows: int
) -> Float[Array, "E K N"]:
    def multiply(experts: Picks, rows: Picks, out: Array) -> Array:
        return experts.add(out, outer(rows.read(lhs), rows.read(rhs) * rows.real[..., None].astype(rhs.dtype)))

    out = jnp.zeros((len(group_sizes), lhs.shape[1], rhs.shape[1]), jnp.float32)
    size = out.size // len(out)
    out = for_each_tile(multiply, out, group_sizes, num_rows=len(lhs), expected_rows=expected_rows, expert_size=size)
    return out.astype(lhs.dtype)
