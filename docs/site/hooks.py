"""Fills each `<!-- name argument -->` line of a page with what the function of that name draws."""

import re
from importlib import import_module
from typing import Any

import comparisons
from diagrams import diagram
from tables import table

from zoo.cli.help import field_docs
from zoo.config import RunConfig


def settings(command: str) -> str:
    """A command's settings, from its dataclass. `zoo.bench` lists only those that it adds to a run's."""
    config = RunConfig if command == "train" else getattr(import_module(f"zoo.{command}"), f"{command.title()}Config")
    listed = {doc.key for doc in field_docs(RunConfig)} if command == "bench" else set()
    sections: dict[str, list[list[str]]] = {}
    for doc in field_docs(config):
        if doc.key not in listed:
            default = "required" if doc.default is None else f"`{doc.default or repr('')}`"
            row = [f"`{doc.key}`", default, f"{doc.meaning} Takes {doc.takes}."]
            sections.setdefault(doc.key.rpartition(".")[0], []).append(row)
    return "\n\n".join(
        (f"### `{name}`\n\n" if name else "") + table(["Key", "Default", "Meaning"], rows)
        for name, rows in sections.items()
    )


def on_page_markdown(markdown: str, **_: Any) -> str:
    drawers = {"settings": settings, "diagram": diagram} | {
        name: getattr(comparisons, name) for name in comparisons.__all__
    }
    return re.sub(r"^<!-- (\w+)(.*) -->$", lambda found: drawers[found[1]](*found[2].split()), markdown, flags=re.M)
