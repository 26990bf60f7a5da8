"""A command's arguments as its config: a preset or YAML file, then dotted overrides."""

import sys
import typing
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import yaml

from zoo.cli.help import field_docs, help_text
from zoo.cli.presets import find_config, presets
from zoo.config.section import Section
from zoo.config_file import (
    BOOLEANS,
    Setting,
    build_config,
    compose,
    decode,
    read_settings,
    settings_of,
    unknown_key,
)
from zoo.errors import ZooError

__all__ = ["field_docs", "parse"]

T = TypeVar("T", bound=Section)


def parse(
    cls: type[T], argv: Sequence[str] | None = None, *, default_config: str | None = None, positional: str | None = None
) -> tuple[T, dict[str, Any]]:
    """The config, and what the user set with `--config` or on the command line, by dotted key.

    `default_config` names the preset that stands in for a missing `--config`. `positional` names a
    `tuple[str, ...]` field that takes the bare arguments. `--help` prints and exits.

    With `init`, the `model.*` settings are in the second result alone: only the source can say if they are valid.
    """
    settings = settings_of(cls)
    words = _split(sys.argv[1:] if argv is None else argv, settings, positional)
    preset = read_settings(cls, presets()[default_config]) if default_config and "config" not in words else {}
    if "help" in words:
        print(help_text(cls, preset, default_config, positional))
        raise SystemExit(0)
    chosen = read_settings(cls, find_config(words.pop("config")[0])) if "config" in words else {}
    for key, texts in words.items():
        chosen[key] = texts if key == positional else _decode_words(key, settings[key], texts)
    if positional and not chosen.get(positional) and not isinstance(settings[positional].default, tuple):
        raise ZooError(f"{positional.upper()} is missing: give at least one, or see --help")
    values = preset | chosen
    if chosen.get("init") is not None:  # the source brings its own architecture and tokenizer, and needs a gentler rate
        unsuited = {"data.tokenizer", "optimizer.learning_rate"} - chosen.keys()
        values = {key: value for key, value in values.items() if key not in unsuited and not key.startswith("model.")}
    return build_config(cls, values), chosen


def _split(argv: Sequence[str], settings: Mapping[str, Setting], positional: str | None) -> dict[str, list[str]]:
    """The words given for each key. Not argparse, which keeps the last of two flags and refuses `-1e-3`."""
    if "--help" in argv:
        return {"help": []}
    words: dict[str, list[str]] = {}
    bare: list[str] = []
    rest = deque(argv)
    while rest:
        word = rest.popleft()
        if word == "-h":
            return {"help": []}
        if word == "--":
            bare += rest
            break
        if not word.startswith("--"):
            bare.append(word)
            continue
        flag, equals, value = word[2:].partition("=")
        key = flag.replace("-", "_")
        if key != "config" and (key not in settings or key == positional):
            raise unknown_key(flag, [name for name in (*settings, "config") if name != positional])
        if key in words:
            raise ZooError(f"--{key} is given twice: keep one")
        kind = settings[key].kind if key in settings else str
        words[key] = [value] if equals else _take_values(key, kind, rest, positional is not None)
    if bare:
        if positional is None:
            raise ZooError(f"{bare[0]!r} belongs to no key: write --KEY VALUE, and quote a value that has spaces")
        words[positional] = bare
    return words


def _take_values(key: str, kind: Any, rest: deque[str], bare_allowed: bool) -> list[str]:
    def value_follows() -> bool:
        return bool(rest) and not rest[0].startswith("--")

    if kind is bool and (not value_follows() or (bare_allowed and rest[0].lower() not in BOOLEANS)):
        return ["true"]
    if not value_follows():
        raise ZooError(f"--{key} has no value: give one, as --{key}=VALUE if it starts with two dashes")
    values = [rest.popleft()]
    while typing.get_origin(kind) is tuple and not bare_allowed and value_follows():
        values.append(rest.popleft())
    return values


def _decode_words(key: str, setting: Setting, texts: list[str]) -> Any:
    """A list is `[a, b]`, `a b` or, unless its items are text, `a,b`. Text is never read as YAML."""
    text = texts[0]
    if typing.get_origin(setting.kind) is not tuple:
        node = _scalar(text, literal=setting.kind is str and not (setting.optional and text))
    elif text.startswith("["):
        try:
            node = compose(" ".join(texts)) or _scalar("", literal=False)
        except ZooError:
            raise ZooError(f"{key} is {' '.join(texts)!r}: write a list as [a, b]") from None
    elif setting.optional and text.lower() in ("null", "none"):
        return None
    else:
        is_text = typing.get_args(setting.kind)[0] is str
        items = texts if is_text else " ".join(texts).replace(",", " ").split()
        node = yaml.SequenceNode("", [_scalar(item, literal=is_text) for item in items])
    return decode(key, setting.kind, node, optional=setting.optional)


def _scalar(text: str, *, literal: bool) -> yaml.ScalarNode:
    return yaml.ScalarNode("", text, style="'" if literal else None)
