"""The experts as a backend sees them: weights, and the steps that every backend takes on sorted rows."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo.kernels.grouped_matmul import Product
from zoo.moe.activation import Activation
from zoo.moe.dispatch import expert_of_rows
from zoo.moe.layout import W13Layout


class Experts(eqx.Module):
    """The experts on one device."""

    w13: Float[Array, "E H two_I"]
    w_down: Float[Array, "E I H"]
    b13: Float[Array, "E two_I"] | None
    layout: W13Layout = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)
    product: Product = eqx.field(static=True)

    @property
    def count(self) -> int:
        return len(self.w13)

    def up(self, rows: Float[Array, "M H"], group_sizes: Int[Array, " E"]) -> Float[Array, "M two_I"]:
        return self.add_bias(self.product(rows, self.w13, group_sizes), group_sizes)

    def add_bias(self, w13_out: Float[Array, "M two_I"], group_sizes: Int[Array, " E"]) -> Float[Array, "M two_I"]:
        if self.b13 is None:
            return w13_out
        # float32: the bias's gradient is a long sum over rows.
        bias = self.b13.astype(jnp.float32).at[expert_of_rows(group_sizes, len(w13_out))].get(mode="fill", fill_value=0)
        return (w13_out.astype(jnp.float32) + bias).astype(w13_out.dtype)

    def activate(self, w13_out: Float[Array, "*rows two_I"]) -> Float[Array, "*rows I"]:
        return self.activation(*self.layout.split(w13_out.astype(jnp.float32))).astype(w13_out.dtype)

    def down(self, hidden: Float[Array, "M I"], group_sizes: Int[Array, " E"]) -> Float[Array, "M H"]:
        return self.product(hidden, self.w_down, group_sizes)
