"""What each setting means, for `--help` and the manual's config reference."""

import dataclasses
import inspect
import shutil
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from draccus.wrappers.docstring import get_attribute_docstring

from zoo.cli.presets import presets
from zoo.config.section import Section, show
from zoo.config_file import describe, settings_of


class FieldDoc(NamedTuple):
    """One setting in words. `default` is as it would be typed, or None if the setting is required."""

    key: str
    takes: str
    default: str | None
    meaning: str


def field_docs(cls: type[Section], defaults: Mapping[str, Any] | None = None) -> list[FieldDoc]:
    """Every setting of `cls` in order. `defaults`, by dotted key, replace the dataclasses' own."""
    docs = []
    for key, setting in settings_of(cls).items():
        default = (defaults or {}).get(key, setting.default)
        meaning = get_attribute_docstring(setting.owner, key.rpartition(".")[2]).docstring_below
        takes = describe(setting.kind) + (", or null" if setting.optional else "")
        docs.append(FieldDoc(key, takes, None if default is dataclasses.MISSING else show(default), meaning))
    return docs


def help_text(
    cls: type[Section], defaults: Mapping[str, Any], default_config: str | None, positional: str | None
) -> str:
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = f"python -m {spec.name}" if spec else Path(sys.argv[0]).name
    docs = field_docs(cls, defaults)
    required = [f"--{doc.key} VALUE" for doc in docs if doc.default is None and doc.key != positional]
    bare = [f"{positional.upper()} ..."] if positional else []
    config = "A YAML file of the keys below. The command line wins over it."
    if default_config:
        config += f" The presets are {', '.join(presets())}; the default is {default_config}."
    entries = [("--config FILE_OR_PRESET", config)]
    for doc in docs:
        default = "required" if doc.default is None else f"default: {doc.default or repr('')}"
        name = doc.key.upper() if doc.key == positional else f"--{doc.key}"
        entries.append((f"{name}  ({default})", f"{doc.meaning} Takes {doc.takes}."))
    width = max(40, min(shutil.get_terminal_size().columns, 120))
    lines = [" ".join(["usage:", program, *bare, *required, "[--KEY VALUE ...]"]), "", inspect.getdoc(cls) or "", ""]
    for heading, body in entries:
        lines += [f"  {heading}", textwrap.indent(textwrap.fill(body, width - 6, break_long_words=False), " " * 6)]
    return "\n".join(lines)
