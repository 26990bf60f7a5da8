"""Markdown tables, with bars in their cells."""

import html
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


class Bar(str):
    """A label behind a bar of `share` of the full length."""

    def __new__(cls, label: str, share: float, *, ours: bool = True) -> "Bar":
        kind = "bar" if ours else "bar other"
        return super().__new__(cls, f'<span class="{kind}" style="width:{6 * share:.2f}em"></span>{html.escape(label)}')


def _cell(value: object) -> str:
    return value if isinstance(value, Bar) else html.escape(str(value), quote=False).replace("|", "\\|")
