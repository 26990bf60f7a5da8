"""The settings that decide which function a model's weights stand for."""

from zoo.config import ModelConfig
from zoo.hub.family import Settings

TRAINING_SETTINGS = (
    *("dtype", "remat", "z_loss_weight", "max_seq_len", "moe.backend", "moe.matmul", "moe.capacity_factor"),
    *(f"moe.router.{name}" for name in ("balancing", "balance_weight", "bias_rate", "z_loss_weight")),
)
"""These say only how to run or train the weights."""


def derived(config: ModelConfig) -> Settings:
    """The settings where null stands for a value that follows from others, with that value."""
    return {
        "attention.num_kv_heads": config.attention.kv_heads,
        "attention.head_dim": config.head_dim,
        "attention.value_dim": config.value_dim,
        "attention.scale": config.attention.scale or config.head_dim**-0.5,
    }


def architecture(config: ModelConfig) -> Settings:
    """The settings that reach the logits, spelled so that two configs for one function give the same."""
    rope, router = config.attention.rope, config.moe.router
    windows = tuple(map(config.window, range(config.num_layers)))
    settings = config.flat() | derived(config)
    settings |= {
        "dense_layers": tuple(sorted(set(config.dense_layers))),
        "attention.window": windows,
        "attention.rope.fraction": config.rope_dim / config.head_dim,
        "attention.rope.global_layers": rope.global_layers or None not in windows,
    }
    if router.top_groups == router.num_groups:
        settings |= {"moe.router.num_groups": 1, "moe.router.top_groups": 1}
    idle = {
        "attention.global_": True,
        "attention.rope.yarn_": rope.yarn_factor is None,
        "attention.rope.llama3_": rope.llama3_factor is None,
        "dense_dim": not config.dense_layers,
        "moe.": not config.moe_layers,
    }
    unused = (*TRAINING_SETTINGS, *(prefix for prefix, is_idle in idle.items() if is_idle))
    return {key: value for key, value in settings.items() if not key.startswith(unused)}
