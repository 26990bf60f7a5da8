"""A tokenizer's files in Hugging Face's layout: finding them, reading them, and making the byte tokenizer's."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from zoo.errors import ZooError

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_NAMES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "config.json"]


class TokenizerFiles(NamedTuple):
    definition: dict[str, Any]
    """The content of tokenizer.json."""
    special_tokens: dict[str, str]
    """Tokens by role. There is always an "eos_token"."""
    chat_template: str | None


def byte_files() -> TokenizerFiles:
    """Byte b is id b, and 256 ends a document."""
    # The byte-level alphabet of GPT-2: visible bytes stand for themselves, the rest count up from U+0100.
    invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    vocab = {chr(0x100 + invisible.index(byte) if byte in invisible else byte): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    definition = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [_special_token(_USUAL_ENDS[0], 256)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
    return TokenizerFiles(definition, {"eos_token": _USUAL_ENDS[0]}, None)


def read_files(spec: str) -> TokenizerFiles:
    """Read a tokenizer.json, the one in a folder or the one in a hub repository, and the settings beside it."""
    path = _locate(spec)
    definition = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
    settings = _optional(path.with_name("special_tokens_map.json")) | _optional(path.with_name("tokenizer_config.json"))
    named = {role: token.get("content") if isinstance(token, dict) else token for role, token in settings.items()}
    special = {role: token for role, token in named.items() if role.endswith("_token") and isinstance(token, str)}

    vocab, added = definition["model"]["vocab"], definition.setdefault("added_tokens", [])
    ids = vocab if isinstance(vocab, dict) else {token: n for n, (token, _) in enumerate(vocab)}
    ids = ids | {token["content"]: token["id"] for token in added}
    end = special["eos_token"] = special.get("eos_token") or _unnamed_end(ids, path.with_name("config.json"))
    if all(token["content"] != end for token in added):
        added.append(_special_token(end, ids.get(end, max(ids.values()) + 1)))

    template = settings.get("chat_template")
    if (file := path.with_name("chat_template.jinja")).is_file():
        template = file.read_bytes().decode("utf-8-sig")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return TokenizerFiles(definition, special, template)


def _locate(spec: str) -> Path:
    path = Path(spec).expanduser()
    if not path.exists() and path.suffix.lower() != ".json" and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", spec):
        from huggingface_hub import snapshot_download  # slow to import

        try:
            path = Path(snapshot_download(spec, allow_patterns=_NAMES))
        except Exception as error:  # the hub's client and its transport share no base class
            raise ZooError(
                f"the tokenizer {spec} is not a path, and the hub did not give it ({type(error).__name__}): "
                "check the name, the network and `hf auth login`, or use bytes"
            ) from error
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
        raise ZooError(f"there is no tokenizer.json at {spec}: give bytes, a tokenizer.json, its folder, or a hub id")
    return path


def _optional(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _unnamed_end(ids: dict[str, int], model_config: Path) -> str:
    """The end token where the settings name none: the model's, else one with a usual name, else a new one."""
    declared = _optional(model_config).get("eos_token_id")
    declared = declared[0] if declared and isinstance(declared, list) else declared
    found = [token for token, n in ids.items() if n == declared] + [token for token in _USUAL_ENDS if token in ids]
    return found[0] if found else _USUAL_ENDS[0]


def _special_token(content: str, token_id: int) -> dict[str, Any]:
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, **matching, "special": True}
