"""One layer out of a run of stacked ones, with its large weights left where they are."""

from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int

from zoo.kernels.stacks import FEW_ROWS, from_bits, product, rows_times, widened
from zoo.mesh import batch_axes
from zoo.model.block import Block
from zoo.model.linear import Linear
from zoo.model.sharding import gathered
from zoo.moe.mlp import is_experts
from zoo.moe.stacked import StackedExperts


def layer_of(blocks: Block, index: Int[Array, ""]) -> Block:
    """Layer `index` of `blocks`, whose arrays may hold bits."""

    def view(node: Any) -> Any:
        if is_experts(node):
            return StackedExperts(node, index)
        return _StackedLinear(node, index) if isinstance(node, Linear) else _sliced(node, index)

    return jax.tree.map(view, blocks, is_leaf=lambda node: is_experts(node) or isinstance(node, Linear))


class _StackedLinear(eqx.Module):
    stack: Linear
    index: Int[Array, ""]

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        rows = x.reshape(-1, x.shape[-1])
        if batch_axes() or len(rows) > FEW_ROWS:
            y = product("rk,kn->rn", rows, gathered(self.stack.weight[self.index]))
        else:
            y = rows_times(rows, self.stack.weight, self.index[None])
        if self.stack.bias is not None:
            y += widened(self.stack.bias[self.index])[None]
        return y.astype(x.dtype).reshape(*x.shape[:-1], -1)


def _sliced(tree: Any, index: Int[Array, ""]) -> Any:
    return gathered(jax.tree.map(lambda array: from_bits(array[index]), tree))
