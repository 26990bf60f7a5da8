"""Filling in the template, and writing the page."""

import os
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from zoo.config.section import show
from zoo.errors import ZooError
from zoo.files import write_atomically
from zoo.reporting import charts
from zoo.reporting.run import DEAD_SHARE, Run, read_run

COLOURS = ("#2b7bd6", "#e8710a", "#12a07c", "#cc5fa5", "#8a6fe8", "#b59a00", "#2fb1cf", "#868e96")


def write_report(run_dirs: Sequence[Path], out: Path) -> None:
    """Write one page for these runs, finished or not. A reader sees the old page or the new one, never a part."""
    folders = list(dict.fromkeys(folder.resolve() for folder in run_dirs))
    if not folders:
        raise ZooError("there is no run to report on: give at least one run folder")
    parent = os.path.commonpath([folder.parent for folder in folders])
    runs = [
        read_run(folder, str(folder.relative_to(parent)), colour)
        for folder, colour in zip(folders, cycle(COLOURS), strict=False)
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, _render(runs).encode(errors="replace").decode())  # a folder's name need not be valid Unicode


def _render(runs: list[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("zoo.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        runs=runs,
        charts=charts,
        settings=_settings(runs),
        dead_share=DEAD_SHARE,
        plotly=get_plotlyjs(),
    )


def _settings(runs: list[Run]) -> dict[str, list[str]]:
    """Every setting of a single run; of several, the ones that differ."""
    flat = [run.config.flat() for run in runs]
    rows = {key: [show(settings[key]) for settings in flat] for key in flat[0] if key != "run_dir"}
    return {key: row for key, row in rows.items() if len(runs) == 1 or len(set(row)) > 1}
