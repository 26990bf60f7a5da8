"""How rows move under each backend: four tokens, each with two of four experts, drawn as SVG."""

from itertools import pairwise
from typing import NamedTuple

from zoo.config import MoEBackend

CHOICES = [(0, 2), (1, 0), (3, 0), (2, 1)]
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]
WIDTH, HEIGHT, PITCH, ROW = 700, 250, 20, 44


class Row(NamedTuple):
    token: int
    expert: int | None = None
    device: int = 0


class Stage(NamedTuple):
    """An array, and the step that makes it from the one before."""

    step: str
    name: str
    rows: list[Row]
    kept: bool = False
    whole: bool = True


def _stages(backend: MoEBackend) -> list[Stage]:
    spread = backend.expert_parallel
    tokens = [Row(token, None, spread * token // 2) for token in range(4)]
    pairs = sorted((expert, token) for token, experts in enumerate(CHOICES) for expert in experts)
    rows = [Row(token, expert, spread * expert // 2) for expert, token in pairs]
    if backend is MoEBackend.RING:
        copies = [Row(token, None, device) for device in range(2) for token in range(4)]
        return [
            Stage("", "x", tokens),
            Stage("all-gather", "all tokens", copies),
            Stage("sort", "own rows", rows, kept=True),
            Stage("experts", "outputs", rows, kept=True),
            Stage("scatter-add", "partial sums", copies),
            Stage("reduce-scatter", "y", tokens),
        ]
    if backend is MoEBackend.RAGGED_ALL_TO_ALL:
        at_home = [row._replace(device=row.token // 2) for row in rows]
        return [
            Stage("", "x", tokens),
            Stage("sort", "rows", at_home),
            Stage("all-to-all", "received", rows, kept=True),
            Stage("experts", "outputs", rows),
            Stage("all-to-all", "returned", at_home, kept=True),
            Stage("gather-sum", "y", tokens),
        ]
    fused = backend is MoEBackend.FUSED
    return [
        Stage("", "x", tokens, kept=fused),
        Stage("sort", "rows", rows, kept=not fused, whole=not fused),
        Stage("W13", "g0 u0 g1 u1" if "interleaved" in backend else "gate | up", rows, kept=True),
        Stage("SwiGLU", "hidden", rows, kept=not fused and "custom_vjp" not in backend, whole=not fused),
        Stage("W2", "outputs", rows, kept=not fused, whole=not fused),
        Stage("scatter-add" if fused or backend is MoEBackend.SCATTER else "gather-sum", "y", tokens),
    ]


def diagram(name: str) -> str:
    backend = MoEBackend(name)
    stages, parts = _stages(backend), []
    gap = (WIDTH - 100) / (len(stages) - 1)

    def top(stage: Stage, row: Row) -> float:
        beside = [other for other in stage.rows if other.device == row.device]
        middle = (82 + 108 * row.device) if backend.expert_parallel else 136
        return middle + PITCH * (beside.index(row) - len(beside) / 2)

    def text(x: float, y: float, label: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="middle" {style}>{label}</text>')

    if backend.expert_parallel:
        parts += [f'<rect y="{28 + 108 * device}" width="{WIDTH}" height="105" fill="#f0f1f5"/>' for device in range(2)]
        for device in range(2):
            text(50, 42 + 108 * device, f"device {device}", 'fill="#666"')
    if backend is MoEBackend.FUSED or "custom_vjp" in backend:
        left = 50 + ROW / 2 + 6 + (0 if backend is MoEBackend.FUSED else 2 * gap)
        box = f'x="{left}" y="40" width="{WIDTH - 78 - left}" height="200" rx="8"'
        parts.append(f'<rect {box} fill="none" stroke="#444" stroke-dasharray="5 4"/>')
        text((left + WIDTH - 78) / 2, 233, "one custom VJP")
    for index, (before, after) in enumerate(pairwise(stages)):
        x = 50 + index * gap
        text(x + gap / 2, 24, after.step, 'font-style="italic" fill="#666"')
        for one in before.rows:
            for other in after.rows:
                local = one.device == other.device or after.step in ("all-gather", "reduce-scatter", "all-to-all")
                same_expert = None in (one.expert, other.expert) or one.expert == other.expert
                if one.token == other.token and same_expert and local:
                    ends = f"M{x + ROW / 2} {top(before, one) + 8}L{x + gap - ROW / 2} {top(after, other) + 8}"
                    parts.append(f'<path d="{ends}" stroke="#999"/>')
    for index, stage in enumerate(stages):
        x = 50 + index * gap
        text(x, 11, stage.name, 'font-weight="bold"')
        for row in stage.rows:
            colour = "#8a919e" if row.expert is None else COLOURS[row.expert]
            style = f'fill="{colour}" fill-opacity="{0.6 if stage.whole else 0.15}"'
            style += ' stroke="#000" stroke-width="2"' if stage.kept else ""
            parts.append(
                f'<rect x="{x - ROW / 2:.0f}" y="{top(stage, row):.0f}" width="{ROW}" height="16" rx="3" {style}/>'
            )
            text(x, top(stage, row) + 12, "ABCD"[row.token])
    label = ", then ".join(stage.step for stage in stages[1:])
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    return f'<div class="diagram">{svg}</div>'
