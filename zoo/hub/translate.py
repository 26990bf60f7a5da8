"""A family's config.json as a `ModelConfig`, and back."""

import json
import logging

from zoo.config import Balancing, ModelConfig
from zoo.errors import ZooError
from zoo.hub.families import FAMILIES
from zoo.hub.family import Family, Json, tidy
from zoo.hub.rope import older_spelling, read_rope, with_rope_parameters, write_rope

logger = logging.getLogger(__name__)

_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_dim",
    "num_hidden_layers": "num_layers",
    "max_position_embeddings": "max_seq_len",
    "rms_norm_eps": "norm_eps",
    "tie_word_embeddings": "tie_embeddings",
    "num_attention_heads": "attention.num_heads",
}
_DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "num_key_value_heads": None,
    "head_dim": None,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "rope_parameters": None,
}
_REQUIRED = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "is_causal": True,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "original_max_position_embeddings": None,
    "per_layer_config": None,
}
# Keys that never reach the maths, or that the loader reads itself.
_INERT = {
    *("model_type", "architectures", "auto_map", "transformers_version", "dtype", "torch_dtype", "is_llama_config"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "initializer_range", "output_router_logits"),
    *("pretraining_tp", "ep_size", "quantization_config", "transformers.js_config", "router_aux_loss_coef"),
    *("max_window_layers", "num_nextn_predict_layers", "num_mtp_layers", "qk_head_dim"),
    *("experts_per_token", "initial_context_length"),
}


def family_of(hf: Json) -> Family:
    family = FAMILIES.get(str(hf.get("model_type")))
    if family is None:
        raise ZooError(f"model_type {hf.get('model_type')!r} is not implemented: use one of {', '.join(FAMILIES)}")
    return family


def read_config(family: Family, hf: Json) -> ModelConfig:
    try:
        hf = _DEFAULTS | dict(family.defaults) | {family.aliases.get(key, key): value for key, value in hf.items()}
        hf = with_rope_parameters(hf)
        for key, value in (_REQUIRED | dict(family.required)).items():
            if key not in family.keys and hf.get(key) not in (None, value):
                raise ZooError(
                    f"{key} is {json.dumps(hf[key])}, which is not implemented: "
                    f"use a checkpoint where it is {json.dumps(value)}"
                )
        settings = {ours: hf[theirs] for theirs, ours in _pairs(family)} | read_rope(hf)
        settings["attention.num_kv_heads"] = hf["num_key_value_heads"] or hf["num_attention_heads"]
        settings["attention.head_dim"] = hf["head_dim"] or hf["hidden_size"] // hf["num_attention_heads"]
        if "router_aux_loss_coef" in family.defaults:
            # transformers' loss is K at perfect balance, and ours is 1.
            settings["moe.router.balance_weight"] = tidy(hf["router_aux_loss_coef"] * hf["num_experts_per_tok"])
        return ModelConfig().updated(settings | dict(family.fixed) | family.read(hf))
    except ZooError:
        raise
    except KeyError as error:
        raise ZooError(f"the key {error} is missing: add it") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ZooError(f"a value is impossible ({error}): correct it") from error


def warn_of_unused_keys(family: Family, hf: Json) -> None:
    """What is left either acts only in training, like dropout, or means nothing to transformers either."""
    known = {*_KEYS, *_DEFAULTS, *_REQUIRED, *_INERT, *family.defaults, *family.keys, *family.required, *family.aliases}
    if unused := [key for key, value in hf.items() if value and key not in known and not key.startswith("_")]:
        logger.warning("config.json sets %s, which zoo does not apply. The logits do not change.", ", ".join(unused))


def write_config(family: Family, config: ModelConfig) -> Json:
    """The nearest config.json that the family has. Reading it back shows what was lost."""
    settings, router = config.flat(), config.moe.router
    hf: Json = {"architectures": [family.architecture], "model_type": family.model_type, "hidden_act": "silu"}
    hf |= {theirs: settings[ours] for theirs, ours in _pairs(family)} | write_rope(config.attention.rope)
    hf |= {"num_key_value_heads": config.attention.kv_heads, "head_dim": config.head_dim}
    hf["max_position_embeddings"] = config.max_seq_len or family.defaults["max_position_embeddings"]
    if "router_aux_loss_coef" in family.defaults:
        weight = router.balance_weight if router.balancing is Balancing.AUX_LOSS else 0.0
        hf["router_aux_loss_coef"] = tidy(weight / config.moe.top_k)
    hf |= family.write(config, hf)
    return hf | older_spelling(hf["rope_parameters"])


def _pairs(family: Family) -> list[tuple[str, str]]:
    keys = _KEYS | dict(family.keys)
    return [(theirs, one) for theirs, ours in keys.items() for one in ([ours] if isinstance(ours, str) else ours)]
