"""The one grouped matrix product beneath every backend, with its gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.config import GroupedMatmul
from zoo.kernels import batched, ragged, tiled


def for_platform(implementation: GroupedMatmul, function: Callable[..., Any], *args: Any) -> Any:
    """`function(implementation, *args)`, with `auto` settled by the platform being lowered to, not by the host."""
    if implementation is not GroupedMatmul.AUTO:
        return function(implementation, *args)
    return lax.platform_dependent(
        *args,
        cpu=partial(function, GroupedMatmul.TILED),
        tpu=partial(function, GroupedMatmul.RAGGED_DOT),
        default=partial(function, GroupedMatmul.BATCHED),
    )


@dataclass(frozen=True)
class Product:
    """A way to multiply rows, sorted by expert, by their experts' weights. Calling it is differentiable."""

    implementation: GroupedMatmul = GroupedMatmul.AUTO
    fill: float = 1.0
    """The share of the rows that usually belongs to an expert. It only tunes the tiles."""

    def __call__(
        self, lhs: Float[Array, "M K"], rhs: Float[Array, "E K N"], group_sizes: Int[Array, " E"]
    ) -> Float[Array, "M N"]:
        return _product(self, lhs, rhs, group_sizes)

    def pullback(
        self,
        lhs: Float[Array, "M K"],
        rhs: Float[Array, "E K N"],
        group_sizes: Int[Array, " E"],
        dout: Float[Array, "M N"],
    ) -> tuple[Float[Array, "M K"], Float[Array, "E K N"]]:
        """The gradients of `lhs` and `rhs`."""
        return self._run("gmm", dout, rhs, group_sizes, transposed=True), self._run("tgmm", lhs, dout, group_sizes)

    def _run(self, kernel: str, lhs: Array, rhs: Array, group_sizes: Array, **options: bool) -> Array:
        def run(implementation: GroupedMatmul, *args: Array) -> Array:
            match implementation:
                case GroupedMatmul.TILED:
                    return getattr(tiled, kernel)(*args, **options, expected_rows=round(self.fill * len(lhs)))
                case GroupedMatmul.BATCHED:
                    return getattr(batched, kernel)(*args, **options)
                case GroupedMatmul.MOSAIC:
                    return getattr(import_module("zoo.kernels.mosaic"), kernel)(*args, **options)
                case _:
                    return getattr(ragged, kernel)(*args, **options)

        return for_platform(self.implementation, run, lhs, rhs, group_sizes)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(product: Product, lhs: Array, rhs: Array, group_sizes: Array) -> Array:
    return product._run("gmm", lhs, rhs, group_sizes)


_product.defvjp(
    lambda product, *args: (product._run("gmm", *args), args),
    lambda product, args, dout: (*product.pullback(*args, dout), None),
)


def grouped_matmul(
    lhs: Float[Array, "M K"],
    rhs: Float[Array, "E K N"],
    group_sizes: Int[Array, " E"],
    *,
    implementation: GroupedMatmul = GroupedMatmul.AUTO,
) -> Float[Array, "M N"]:
    """Multiply the first `group_sizes[0]` rows by `rhs[0]`, the next `group_sizes[1]` by `rhs[1]`, and so on.

    Rows past `sum(group_sizes)` belong to no expert: they give zeros, whatever they hold.
    """
    return Product(implementation)(lhs, rhs.astype(lhs.dtype), group_sizes)
