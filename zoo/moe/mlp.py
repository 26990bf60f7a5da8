"""The expert MLP as a module, which owns initialisation, sharding, backend and W13 layout."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Integer, PRNGKeyArray

from zoo.config import GroupedMatmul, MoEBackend
from zoo.mesh import DATA, EXPERT, axis_size, constrain, fsdp_spec
from zoo.moe.activation import Activation, swiglu
from zoo.moe.backends import moe_mlp
from zoo.moe.layout import W13Layout


class ExpertWeights(NamedTuple):
    """The experts' arrays in no backend's layout."""

    w_gate: Any
    w_up: Any
    w_down: Any
    b_gate: Any = None
    b_up: Any = None
    b_down: Any = None

    def partition_specs(self) -> "ExpertWeights":
        return _specs(self)


def init_matrix(key: PRNGKeyArray, shape: tuple[int, ...], std: float) -> Float[Array, "..."]:
    """A normal, truncated at three standard deviations."""
    return std * jax.random.truncated_normal(key, -3, 3, shape)


class MoEExpertMlp(eqx.Module):
    """E gated MLPs, of which each token uses K. Build one with `init` or `from_weights`."""

    w13: Float[Array, "*layers E H two_I"]
    w_down: Float[Array, "*layers E I H"]
    b13: Float[Array, "*layers E two_I"] | None = None
    b_down: Float[Array, "*layers E H"] | None = None
    backend: MoEBackend = eqx.field(static=True, default=MoEBackend.AUTO)
    activation: Activation = eqx.field(static=True, default=swiglu)
    matmul: GroupedMatmul = eqx.field(static=True, default=GroupedMatmul.AUTO)
    capacity_factor: float | None = eqx.field(static=True, default=None)

    @classmethod
    def init(
        cls,
        *,
        num_experts: int,
        hidden_dim: int,
        expert_dim: int,
        key: PRNGKeyArray,
        backend: MoEBackend = MoEBackend.AUTO,
        bias: bool = False,
        **options: Any,
    ) -> "MoEExpertMlp":
        """Random experts, sharded over the current mesh. A key gives the same weights under every backend.

        `options` are `activation`, `matmul` and `capacity_factor`, as for `moe_mlp`.
        """

        def draw(key: Array) -> MoEExpertMlp:
            gate, up, down = init_matrix(key, (3, num_experts, hidden_dim, expert_dim), 1.0)
            widths = {"b_gate": expert_dim, "b_up": expert_dim, "b_down": hidden_dim} if bias else {}
            biases = {name: jnp.zeros((num_experts, width)) for name, width in widths.items()}
            weights = gate * hidden_dim**-0.5, up * hidden_dim**-0.5, down.swapaxes(1, 2) * expert_dim**-0.5
            mlp = cls.from_weights(*weights, backend=backend, **biases, **options)
            return constrain(mlp, mlp.partition_specs())

        return jax.jit(draw)(key)

    @classmethod
    def from_weights(
        cls,
        w_gate: Float[ArrayLike, "*layers E H I"],
        w_up: Float[ArrayLike, "*layers E H I"],
        w_down: Float[ArrayLike, "*layers E I H"],
        *,
        backend: MoEBackend = MoEBackend.AUTO,
        b_gate: Float[ArrayLike, "*layers E I"] | None = None,
        b_up: Float[ArrayLike, "*layers E I"] | None = None,
        b_down: Float[ArrayLike, "*layers E H"] | None = None,
        **options: Any,
    ) -> "MoEExpertMlp":
        """Experts with these weights, and optionally biases."""
        arrays = jax.tree.map(jnp.asarray, ExpertWeights(w_gate, w_up, w_down, b_gate, b_up, b_down))
        return cls(*_pack(arrays, W13Layout.of(backend)), backend, **options)

    def __call__(
        self, x: Float[ArrayLike, "T H"], experts: Integer[ArrayLike, "T K"], weights: Float[ArrayLike, "T K"]
    ) -> Float[Array, "T H"]:
        """Each token's weighted sum over its K experts."""
        return moe_mlp(
            x, experts, weights, **{field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        )

    def weights(
        self,
    ) -> tuple[Float[Array, "*layers E H I"], Float[Array, "*layers E H I"], Float[Array, "*layers E I H"]]:
        """Gate, up and down, whatever the layout. It works on the module's gradient too."""
        return *W13Layout.of(self.backend).split(self.w13), self.w_down

    def unpacked(self) -> ExpertWeights:
        """The weights and biases, whatever the layout. An array that was filtered out stays None."""
        split = W13Layout.of(self.backend).split
        w_gate, w_up = (None, None) if self.w13 is None else split(self.w13)
        b_gate, b_up = (None, None) if self.b13 is None else split(self.b13)
        return ExpertWeights(w_gate, w_up, self.w_down, b_gate, b_up, self.b_down)

    def repacked(self, arrays: ExpertWeights) -> "MoEExpertMlp":
        """This module's settings around other arrays: the inverse of `unpacked`."""
        packed = _pack(arrays, W13Layout.of(self.backend))
        return eqx.tree_at(lambda m: (m.w13, m.w_down, m.b13, m.b_down), self, packed, is_leaf=lambda a: a is None)

    def partition_specs(self) -> "MoEExpertMlp":
        """How the arrays lie on the current mesh: experts over `expert`, and each matrix over `data`."""
        return _specs(self)


def _specs(arrays: MoEExpertMlp | ExpertWeights) -> Any:
    def spec(path: tuple[Any, ...], array: Any) -> P:
        inner = 2 if path[-1].name.startswith("w") else 1
        *layers, experts = array.shape[:-inner]
        expert = EXPERT if axis_size(EXPERT) > 1 and experts % axis_size(EXPERT) == 0 else None
        return P(*[None] * len(layers), expert, *fsdp_spec(array.shape[-inner:], (DATA,)))

    return jax.tree.map_with_path(spec, arrays)


def _pack(arrays: ExpertWeights, layout: W13Layout) -> tuple[Any, Any, Any, Any]:
    def join(gate: Array | None, up: Array | None) -> Array | None:
        if gate is None:
            return None if up is None else layout.join(jnp.zeros_like(up), up)
        return layout.join(gate, jnp.zeros_like(gate) if up is None else up)

    return join(arrays.w_gate, arrays.w_up), arrays.w_down, join(arrays.b_gate, arrays.b_up), arrays.b_down


def is_experts(node: Any) -> bool:
    return isinstance(node, MoEExpertMlp | ExpertWeights)


def unpack_experts(tree: Any) -> Any:
    """`tree` with every `MoEExpertMlp` replaced by its `ExpertWeights`."""
    return jax.tree.map(
        lambda node: node.unpacked() if isinstance(node, MoEExpertMlp) else node, tree, is_leaf=is_experts
    )


def pack_experts(unpacked: Any, like: Any) -> Any:
    """The inverse of `unpack_experts`, with the backends of the modules in `like`."""
    return jax.tree.map(
        lambda old, new: old.repacked(new) if isinstance(old, MoEExpertMlp) else new, like, unpacked, is_leaf=is_experts
    )
