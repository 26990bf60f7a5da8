"""Configs to and from YAML, with the strict decoding that the command line shares.

YAML is read only as far as its nodes, and each field's type decides what the text means. YAML's own guesses
would turn `no` into false and `010` into 8, and would keep the last of two equal keys.
"""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import draccus
import yaml
from draccus.utils import ParsingError, deflatten

from zoo.config.section import Section
from zoo.errors import ZooError

T = TypeVar("T", bound=Section)

NULLS = ("null", "none", "~", "")
BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false", str: "text"}


class Setting(NamedTuple):
    """One field of a config. `kind` is its type without `| None`; `default` is MISSING if it is required."""

    owner: type[Section]
    kind: Any
    optional: bool
    default: Any


def load_config(cls: type[T], path: str | os.PathLike[str]) -> T:
    """The config in a YAML file. Keys that the file leaves out keep their defaults."""
    return build_config(cls, read_settings(cls, Path(path)))


def dump_config(config: Section) -> str:
    """Every setting as YAML, which `load_config` reads back to an equal config."""
    return yaml.dump(draccus.encode(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def settings_of(cls: type[Section], instance: Any = dataclasses.MISSING) -> dict[str, Setting]:
    """Every field below `cls`, by dotted key. A parent's default for a section wins over the section's own."""
    settings = {}
    for field in dataclasses.fields(cls):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        default = getattr(instance, field.name, default)
        optional = isinstance(field.type, types.UnionType)
        kind: Any = typing.get_args(field.type)[0] if optional else field.type
        if _is_section(kind):
            settings |= {f"{field.name}.{key}": inner for key, inner in settings_of(kind, default).items()}
        else:
            settings[field.name] = Setting(cls, kind, optional, default)
    return settings


def build_config(cls: type[T], values: Mapping[str, Any]) -> T:
    """The validated config with these decoded values, by dotted key."""
    try:
        return draccus.decode(cls, _nested(cls, values))
    except ParsingError as error:
        raise error.__cause__ or error from None  # draccus hides a section's own message


def read_settings(cls: type[Section], path: Path) -> dict[str, Any]:
    """The decoded values that a YAML file sets, by dotted key."""
    try:
        root = compose(path.read_bytes())
        return {} if root is None else _decode_mapping(cls, root)
    except OSError as error:
        raise ZooError(f"cannot read {path} ({error.strerror}): name a YAML file") from None
    except ZooError as error:
        raise ZooError(f"{path}: {error}") from None


def compose(source: str | bytes) -> yaml.Node | None:
    """The nodes of one YAML document, or None if it is empty."""
    try:
        return yaml.compose(source, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ZooError(f"broken YAML at line {line} ({cause}): check the indentation, brackets and quotes") from None
    except yaml.YAMLError:
        raise ZooError("this is not YAML text: save it as UTF-8, without control characters") from None


def decode(key: str, kind: Any, node: yaml.Node, *, optional: bool = False) -> Any:
    """A node's value as the plain form of `kind`. Quotes keep a word such as `null` a string."""
    _refuse_tag(key, node)
    choices = choices_of(kind)
    if _is_null(node) and node.value.lower() not in choices:
        if optional:
            return None
        raise ZooError(f"{key} cannot be null: give {describe(kind)}")
    if _is_section(kind):
        return _nested(kind, _decode_mapping(kind, node))
    if typing.get_origin(kind) is tuple:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [decode(key, typing.get_args(kind)[0], item) for item in items]
    if not isinstance(node, yaml.ScalarNode):
        raise ZooError(f"{key} is a {node.id}: give {describe(kind)}")  # pyright: ignore[reportAttributeAccessIssue]
    try:
        return _decode_text(kind, node.value)
    except (ValueError, KeyError, ArithmeticError):
        raise ZooError(f"{key} is {node.value!r}: {suggest(node.value, choices)}give {describe(kind)}") from None


def choices_of(kind: Any) -> tuple[str, ...]:
    return tuple(map(str, kind)) if isinstance(kind, type) and issubclass(kind, StrEnum) else ()


def describe(kind: Any) -> str:
    """What a field of this type takes, in words."""
    if typing.get_origin(kind) is tuple:
        return f"a list, each {describe(typing.get_args(kind)[0])}"
    if _is_section(kind):
        return f"a mapping of {', '.join(settings_of(kind))}"
    return TYPE_NAMES.get(kind) or f"one of {', '.join(choices_of(kind))}"


def suggest(word: str, known: Iterable[str]) -> str:
    """`did you mean X? Otherwise `, or nothing if no known word is near. The end of a dotted key stands for it."""
    known = list(known)
    tails = {key.split(".", depth)[-1]: key for depth in (3, 2, 1, 0) for key in reversed(known)}
    for attempt in (word.lower(), word.lower().rpartition(".")[2]):
        for nearest in difflib.get_close_matches(attempt, tails, n=1, cutoff=0.75):
            return f"did you mean {tails[nearest]}? Otherwise "
    return ""


def unknown_key(key: str, known: Collection[str]) -> ZooError:
    if inside := [name for name in known if name.startswith(key + ".")]:
        return ZooError(f"{key} is a section: set the keys inside it, such as {inside[0]}")
    sections = [name.rpartition(".")[0] for name in known if "." in name]
    return ZooError(f"unknown key {key!r}: {suggest(key, [*known, *sections])}see --help for the keys")


def _decode_text(kind: Any, text: str) -> Any:
    if kind is str:
        return text
    if kind is bool:
        return BOOLEANS[text.lower()]
    if kind is int:
        number = Decimal(text)  # reads 1e3 exactly
        if number.adjusted() < 19 and number == int(number):
            return int(number)
    elif kind is float:
        if math.isfinite(float(text)):
            return float(text)
    else:
        return {choice.lower(): choice for choice in choices_of(kind)}[text.lower()]
    raise ValueError(text)


def _decode_mapping(cls: type[Section], root: yaml.Node) -> dict[str, Any]:
    settings = settings_of(cls)
    values = {}
    seen = set()

    def entries(node: yaml.Node, prefix: str) -> Iterator[tuple[str, yaml.Node]]:
        _refuse_tag(prefix.rstrip(".") or "the file", node)
        if _is_null(node):
            return
        if not isinstance(node, yaml.MappingNode):
            raise unknown_key(prefix[:-1], settings) if prefix else ZooError("this is no config: write `key: value`")
        for name, child in node.value:
            key = f"{prefix}{name.value}"
            if key in seen:
                raise ZooError(f"{key} is set twice, again at line {name.start_mark.line + 1}: keep one")
            seen.add(key)
            if key in settings:
                yield key, child
            elif any(known.startswith(key + ".") for known in settings):
                yield from entries(child, key + ".")
            else:
                _refuse_tag(key, child)
                raise unknown_key(key, settings)

    for key, node in entries(root, ""):
        values[key] = decode(key, settings[key].kind, node, optional=settings[key].optional)
    return values


def _nested(cls: type[Section], values: Mapping[str, Any]) -> dict[str, Any]:
    # With every default filled in, overriding one field cannot reset its siblings.
    filled = dict(values)
    for key, setting in settings_of(cls).items():
        if key not in filled:
            if setting.default is dataclasses.MISSING:
                raise ZooError(f"{key} is required: give {describe(setting.kind)} with --{key}")
            filled[key] = draccus.encode(setting.default)
    return deflatten(filled, sep=".")


def _refuse_tag(key: str, node: yaml.Node) -> None:
    if node.tag.startswith("!"):
        raise ZooError(f"{key} has the tag {node.tag}, and tags are not read: write the value in place")


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value.lower() in NULLS


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        plain = text.isprintable() and text.lower() not in NULLS
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(StrEnum, _Dumper.represent_text)
