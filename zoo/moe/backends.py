"""`moe_mlp`: choose a backend, and run it on each device's part of the tokens."""

import math

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int, Integer

from zoo.config import GroupedMatmul, MoEBackend
from zoo.errors import ZooError
from zoo.kernels.grouped_matmul import Product
from zoo.mesh import DATA, EXPERT, axis_size, per_shard
from zoo.moe import local, parallel
from zoo.moe.activation import Activation, swiglu
from zoo.moe.dispatch import count_assignments
from zoo.moe.experts import Experts
from zoo.moe.fused import fused
from zoo.moe.layout import W13Layout


def resolve_backend(
    backend: MoEBackend, num_experts: int, top_k: int, capacity_factor: float | None = None
) -> MoEBackend:
    """The backend that runs on the current mesh, or a `ZooError` that names a setting which would."""
    devices = axis_size(EXPERT)
    if num_experts % devices:
        total = devices * axis_size(DATA)
        fits = math.gcd(num_experts, total)
        remedy = f"--mesh.data {total // fits} --mesh.expert {fits}"
        if fits == 1 and (backend.expert_parallel or capacity_factor is not None):
            remedy = f"--model.moe.num_experts {math.ceil(num_experts / devices) * devices}"
        raise ZooError(f"{num_experts} experts do not divide over mesh.expert {devices}: use {remedy}")
    if devices == 1 and capacity_factor is not None:
        raise ZooError(
            "capacity_factor applies only with mesh.expert above 1, and it is 1: set capacity_factor to null"
        )
    if backend is MoEBackend.AUTO:
        if devices == 1:
            return MoEBackend.FUSED
        # Per token, the ring moves D - 1 rows each way and the all-to-all K (D - 1) / D.
        return MoEBackend.RING if top_k >= devices else MoEBackend.RAGGED_ALL_TO_ALL
    if backend.expert_parallel and devices == 1:
        raise ZooError(
            f"backend {backend} needs an expert axis, and mesh.expert is 1: use backend auto, or set mesh.expert to "
            f"2 or more devices that divide the {num_experts} experts"
        )
    if not backend.expert_parallel and devices > 1:
        raise ZooError(
            f"backend {backend} is local, and mesh.expert is {devices}: use backend auto, ring or ragged_all_to_all"
        )
    return backend


@eqx.filter_jit
def moe_mlp(
    x: Float[ArrayLike, "T H"],
    experts: Integer[ArrayLike, "T K"],
    weights: Float[ArrayLike, "T K"],
    w13: Float[ArrayLike, "E H two_I"],
    w_down: Float[ArrayLike, "E I H"],
    *,
    backend: MoEBackend = MoEBackend.AUTO,
    b13: Float[ArrayLike, "E two_I"] | None = None,
    b_down: Float[ArrayLike, "E H"] | None = None,
    activation: Activation = swiglu,
    matmul: GroupedMatmul = GroupedMatmul.AUTO,
    capacity_factor: float | None = None,
) -> Float[Array, "T H"]:
    """`y[t] = Σ_k weights[t,k] · expert(experts[t,k], x[t])`, computed in `x`'s dtype.

    `w13` and `b13` are in the backend's layout. An id outside `0 … E-1` picks no expert, which suits padding. Under
    `jax.set_mesh`, tokens are split over the `data` and `expert` axes, and experts over `expert`.
    """
    x, choices, weights, w13, w_down = map(jnp.asarray, (x, experts, weights, w13, w_down))
    num_experts = len(w13)
    if w13.shape[2] != 2 * w_down.shape[1]:
        raise TypeError(
            f"w13 is {w13.shape}, and w_down {w_down.shape} needs its last axis to be {2 * w_down.shape[1]}"
        )
    backend = resolve_backend(backend, num_experts, choices.shape[1], capacity_factor)
    if choices.size == 0:
        return jnp.zeros_like(x)

    def on_device(tokens: tuple[Array, Array, Array], shared: tuple[Experts, Array | None]) -> Array:
        (x, choices, weights), (held, b_down) = tokens, shared
        capacity = None
        if capacity_factor is not None:
            capacity = parallel.expert_capacity(capacity_factor, choices.size * lax.axis_size(EXPERT), num_experts)
            choices = parallel.drop_overflow(choices, num_experts, capacity)
        weights = jnp.where(choices < num_experts, weights, 0)
        match backend:
            case MoEBackend.SCATTER:
                y = local.scatter(x, choices, weights, held)
            case MoEBackend.SONIC_XLA | MoEBackend.SONIC_XLA_INTERLEAVED_W13:
                y = local.sonic_xla(x, choices, weights, held)
            case MoEBackend.SONIC_XLA_INTERLEAVED_W13_CUSTOM_VJP_DOWN:
                y = local.sonic_xla_custom_vjp_down(x, choices, weights, held)
            case MoEBackend.FUSED | MoEBackend.AUTO:
                y = fused(x, choices, weights, held)
            case MoEBackend.RING:
                y = parallel.ring(x, choices, weights, held, capacity)
            case MoEBackend.RAGGED_ALL_TO_ALL:
                y = parallel.ragged_all_to_all(x, choices, weights, held, capacity)
        return y if b_down is None else y + _down_bias(choices, weights, b_down).astype(y.dtype)

    b13, b_down = (None if bias is None else jnp.asarray(bias) for bias in (b13, b_down))
    held = Experts(w13.astype(x.dtype), w_down.astype(x.dtype), b13, W13Layout.of(backend), activation, Product(matmul))
    choices = choices.astype(jnp.int32)
    choices = jnp.where((choices >= 0) & (choices < num_experts), choices, num_experts)
    specs = (P(EXPERT) if backend.expert_parallel else P(), P())
    return per_shard(
        on_device, (x, choices, weights.astype(jnp.float32)), (held, b_down), specs, fill=(0, num_experts, 0)
    )


def _down_bias(
    choices: Int[Array, "T K"], weights: Float[Array, "T K"], b_down: Float[Array, "E H"]
) -> Float[Array, "T H"]:
    tokens = jnp.arange(len(choices))[:, None]
    shares = jnp.zeros((len(choices), len(b_down))).at[tokens, choices].add(weights, mode="drop")
    busy = count_assignments(choices, len(b_down)) > 0
    return shares @ jnp.where(busy[:, None], b_down.astype(jnp.float32), 0)
