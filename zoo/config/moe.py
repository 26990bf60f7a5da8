"""Settings of the expert layer and its router."""

from dataclasses import dataclass
from enum import StrEnum

from zoo.config.section import Section


class MoEBackend(StrEnum):
    """How tokens reach their experts and come back. Every backend computes the same function."""

    AUTO = "auto"
    SCATTER = "scatter"
    SONIC_XLA = "sonic_xla"
    SONIC_XLA_INTERLEAVED_W13 = "sonic_xla_interleaved_w13"
    SONIC_XLA_INTERLEAVED_W13_CUSTOM_VJP_DOWN = "sonic_xla_interleaved_w13_custom_vjp_down"
    FUSED = "fused"
    RING = "ring"
    RAGGED_ALL_TO_ALL = "ragged_all_to_all"

    @property
    def expert_parallel(self) -> bool:
        """Whether the backend spreads experts over the mesh's `expert` axis."""
        return self in (MoEBackend.RING, MoEBackend.RAGGED_ALL_TO_ALL)


class GroupedMatmul(StrEnum):
    """The implementation of the grouped product beneath every backend."""

    AUTO = "auto"
    TILED = "tiled"
    BATCHED = "batched"
    RAGGED_DOT = "ragged_dot"
    MOSAIC = "mosaic"


class Scoring(StrEnum):
    """How router logits become scores."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"


class Balancing(StrEnum):
    """What keeps the experts' loads even during training."""

    AUX_LOSS = "aux_loss"
    BIAS = "bias"
    QUANTILE = "quantile"
    NONE = "none"


class Selection(StrEnum):
    """What the selection bias is added to before the top K are picked."""

    SCORES = "scores"
    LOGITS = "logits"


@dataclass(frozen=True)
class RouterConfig(Section):
    """How each token picks and weights its experts."""

    prefix = "model.moe.router."

    scoring: Scoring = Scoring.SOFTMAX
    """How logits become scores."""
    renormalize: bool = True
    """Rescale a token's K weights to sum to 1."""
    scale: float = 1.0
    """Multiplies the weights, after any renormalising."""
    linear_bias: bool = False
    """Give the logits a trained bias (gpt-oss)."""
    selection: Selection = Selection.SCORES
    """What the selection bias is added to: scores (DeepSeek) or logits (Grug)."""
    num_groups: int = 1
    """Split the experts into this many groups, each ranked by its two best experts (DeepSeek)."""
    top_groups: int = 1
    """Groups that a token may pick its experts from."""
    balancing: Balancing = Balancing.AUX_LOSS
    """What evens out the load: a loss term, DeepSeek's selection bias, Grug's quantile rule, or nothing."""
    balance_weight: float = 0.03
    """Weight of the balance loss under aux_loss. The loss is 1 at perfect balance, and is averaged over layers."""
    bias_rate: float = 0.001
    """How far the selection bias moves each step under bias balancing."""
    z_loss_weight: float = 0.0
    """Weight of the mean squared log-sum-exp of the router logits."""

    def validate(self) -> None:
        self.require_positive("scale", "num_groups", "top_groups")
        self.require_non_negative("balance_weight", "bias_rate", "z_loss_weight")
        self.require(
            self.top_groups <= self.num_groups, "top_groups", f"set it to num_groups ({self.num_groups}) or less"
        )


@dataclass(frozen=True)
class MoEConfig(Section):
    """The routed and shared experts of each MoE layer."""

    prefix = "model.moe."

    backend: MoEBackend = MoEBackend.AUTO
    """How tokens reach their experts. It changes speed and memory, never the result."""
    matmul: GroupedMatmul = GroupedMatmul.AUTO
    """The grouped product: auto is tiled on CPU, batched on GPU and ragged_dot on TPU."""
    num_experts: int = 8
    """Routed experts per layer."""
    top_k: int = 2
    """Experts that each token uses."""
    expert_dim: int = 128
    """Width of one routed expert."""
    shared_dim: int = 0
    """Width of the shared expert that every token uses; 0 is none."""
    shared_gate: bool = False
    """Scale the shared expert by a sigmoid gate (Qwen2-MoE)."""
    expert_bias: bool = False
    """Give the routed experts gate, up and down biases (gpt-oss)."""
    swiglu_limit: float | None = None
    """Use gpt-oss's clamped activation with this limit; null is plain SwiGLU."""
    capacity_factor: float | None = None
    """Expert-parallel only: drop what an expert receives past this multiple of an even share; null drops nothing."""
    router: RouterConfig = RouterConfig()

    def validate(self) -> None:
        self.require_positive("num_experts", "top_k", "expert_dim", "swiglu_limit", "capacity_factor")
        self.require_non_negative("shared_dim")
        self.require(self.top_k <= self.num_experts, "top_k", f"set it to num_experts ({self.num_experts}) or less")
        self.require(self.shared_dim > 0 or not self.shared_gate, "shared_gate", "turn it off, or set shared_dim")
        router = self.router
        group_size, left_over = divmod(self.num_experts, router.num_groups)
        router.require(left_over == 0, "num_groups", f"set it to a divisor of num_experts ({self.num_experts})")
        router.require(
            self.top_k <= router.top_groups * group_size,
            "top_groups",
            f"those groups hold fewer than top_k ({self.top_k}) experts, so raise it",
        )
