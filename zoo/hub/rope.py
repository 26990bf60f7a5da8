"""RoPE settings, which transformers 4 and 5 spell differently."""

import math

from zoo.config import RopeConfig
from zoo.errors import ZooError
from zoo.hub.family import Json, Settings

_KEYS = {
    "default": {},
    "yarn": {
        "factor": "yarn_factor",
        "original_max_position_embeddings": "yarn_original_len",
        "beta_fast": "yarn_beta_fast",
        "beta_slow": "yarn_beta_slow",
        "truncate": "yarn_truncate",
        "attention_factor": "amplitude",
    },
    "llama3": {
        "factor": "llama3_factor",
        "original_max_position_embeddings": "llama3_original_len",
        "high_freq_factor": "llama3_fast",
        "low_freq_factor": "llama3_slow",
    },
}


def with_rope_parameters(hf: Json) -> Json:
    """`hf` with its RoPE settings in `rope_parameters`, as transformers 5 has them, whichever spelling it used."""
    rope = dict(hf["rope_scaling"] or hf["rope_parameters"] or {})
    if any(isinstance(value, dict) for value in rope.values()):
        raise ZooError("rope_parameters differ by layer type, which is not implemented: use another checkpoint")
    rope.setdefault("rope_type", rope.get("type", "default"))
    rope.setdefault("rope_theta", hf["rope_theta"])
    rope.setdefault("original_max_position_embeddings", hf["max_position_embeddings"])
    fraction = rope.get("partial_rotary_factor", hf.get("partial_rotary_factor"))
    return hf | {"rope_parameters": rope, "partial_rotary_factor": fraction or 1.0}


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    """How much YaRN sharpens attention in a context stretched `factor` times."""
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def read_rope(hf: Json) -> Settings:
    rope = {key: value for key, value in hf["rope_parameters"].items() if value is not None}
    kind = rope["rope_type"]
    if kind not in _KEYS:
        raise ZooError(f"rope_type {kind!r} is not implemented: use a checkpoint with {', '.join(_KEYS)}")
    if kind != "default":
        rope.setdefault("factor", hf["max_position_embeddings"] / rope["original_max_position_embeddings"])
    if kind == "yarn":
        factor, own, whole = rope["factor"], rope.get("mscale"), rope.get("mscale_all_dim")
        gain = yarn_gain(factor, own) / yarn_gain(factor, whole) if own and whole else yarn_gain(factor)
        rope.setdefault("attention_factor", gain)
    keys = _KEYS[kind] | {"rope_theta": "base"}
    return {f"attention.rope.{ours}": rope[theirs] for theirs, ours in keys.items() if theirs in rope}


def write_rope(rope: RopeConfig) -> Json:
    """transformers 5's spelling."""
    kind = "yarn" if rope.yarn_factor else "llama3" if rope.llama3_factor else "default"
    keys = _KEYS[kind] | {"rope_theta": "base"}
    return {"rope_parameters": {"rope_type": kind} | {theirs: getattr(rope, ours) for theirs, ours in keys.items()}}


def older_spelling(rope_parameters: Json) -> Json:
    """The same settings for transformers 4, which would otherwise fall back on its default base without a word."""
    scaling = {key: value for key, value in rope_parameters.items() if key != "rope_theta"}
    return {"rope_theta": rope_parameters["rope_theta"], "rope_scaling": scaling if "factor" in scaling else None}
