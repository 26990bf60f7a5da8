"""What every section of the config shares: validation, and access by dotted key."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, ClassVar, Self

from zoo.errors import ZooError


@dataclasses.dataclass(frozen=True)
class Section:
    """A frozen group of settings that checks itself, whether it came from YAML or from Python."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(
                self, field.name, _typed(self.prefix + field.name, getattr(self, field.name), field.type)
            )
        self.validate()

    def validate(self) -> None:
        """Raise `ZooError` for an impossible value."""

    def require(self, holds: bool, name: str, remedy: str) -> None:
        if not holds:
            raise ZooError(f"{self.prefix}{name} is {show(getattr(self, name))}: {remedy}")

    def require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self.require(value is None or value > 0, name, "set it above 0")

    def require_non_negative(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self.require(value is None or value >= 0, name, "set it to 0 or more")

    def flat(self) -> dict[str, Any]:
        """Every setting below this section, by dotted key."""
        settings: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Section):
                settings |= {f"{field.name}.{key}": inner for key, inner in value.flat().items()}
            else:
                settings[field.name] = value
        return settings

    def updated(self, settings: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys changed, all at once."""
        changes = {key: value for key, value in settings.items() if "." not in key}
        for name in {key.partition(".")[0] for key in settings if "." in key}:
            inner = {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(name + ".")}
            changes[name] = getattr(self, name).updated(inner)
        return dataclasses.replace(self, **changes)


def show(value: Any) -> str:
    """A setting's value as it would be typed."""
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case tuple() | list():
            return f"[{', '.join(map(show, value))}]"
        case _:
            return str(value)


def _typed(key: str, value: Any, kind: Any) -> Any:
    """`value` as its field's type. A string may stand for a choice, a list for a tuple, an int for a float."""
    if isinstance(kind, types.UnionType):
        return None if value is None else _typed(key, value, typing.get_args(kind)[0])
    if typing.get_origin(kind) is tuple:
        if not isinstance(value, tuple | list):
            raise ZooError(f"{key} is {value!r}: give a list")
        return tuple(_typed(key, item, typing.get_args(kind)[0]) for item in value)
    if issubclass(kind, StrEnum):
        if value not in list(kind):
            raise ZooError(f"{key} is {value!r}: choose from {', '.join(kind)}")
        return kind(value)
    if kind is float and type(value) is int:
        value = float(value)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ZooError(f"{key} is {value!r}: give a value of type {kind.__name__}")
    if kind is float and not math.isfinite(value):
        raise ZooError(f"{key} is {value}: give a finite number")
    return value
