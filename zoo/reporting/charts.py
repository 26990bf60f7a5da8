"""The page's charts, as Plotly figures. Plain dicts, because Plotly's Python classes are slow to import and check."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.reporting.run import Load, Run

# Translucent greys and mid-tone hues read on both a light and a dark page.
NEUTRAL = "rgba(128,128,128,0.14)"
LOAD_COLOURS = [[0, "#2b74d9"], [0.5, NEUTRAL], [1, "#e8590c"]]
HEAT_COLOURS = [[0, NEUTRAL], [1, "#e8590c"]]
FROM_ZERO = {"rangemode": "tozero"}
LOG = {"type": "log", "minorloglabels": "complete", "nticks": 6}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]


def training_charts(runs: Sequence[Run]) -> list[Chart]:
    """Loss first, then speed and the optimizer, with the runs overlaid."""
    validation = _lines(runs, "val_loss", "validation", mode="lines+markers")
    loss = [*_lines(runs, "loss", "training", opacity=0.5 if validation else 1), *validation]
    return _with_data(
        _over_steps("Loss", "Cross-entropy in nats. The pale line is training, the dots are validation.", loss, LOG),
        _over_steps("Throughput", "Tokens per second.", _lines(runs, "tokens_per_s"), FROM_ZERO),
        _over_steps("FLOPs utilisation", "Share of the peak.", _lines(runs, "mfu"), FROM_ZERO | {"tickformat": ".0%"}),
        _over_steps("Gradient norm", "Over all weights.", _lines(runs, "grad_norm"), FROM_ZERO),
        _over_steps("Learning rate", "As scheduled.", _lines(runs, "learning_rate"), FROM_ZERO),
    )


def router_charts(runs: Sequence[Run]) -> list[Chart]:
    def layers(key: str, worst: Callable[..., Any]) -> list[dict[str, Any]]:
        return [*_lines(runs, key, "worst layer", worst), *_lines(runs, key, "mean", np.mean, dash="dot")]

    imbalance = "The busiest expert's load over the mean; 1 is even. Solid: the worst layer. Dotted: the mean."
    entropy = "In nats; ln(experts) is the most. Solid: the lowest layer. Dotted: the mean."
    return _with_data(
        _over_steps("Imbalance", imbalance, layers("imbalance", np.max), LOG),
        _over_steps("Router entropy", entropy, layers("router_entropy", np.min), FROM_ZERO),
        _over_steps("Balance loss", "1 at perfect balance.", _lines(runs, "balance_loss"), {}),
        _over_steps("Router z-loss", "Grows with the router's logits.", _lines(runs, "router_z_loss"), FROM_ZERO),
    )


def layer_charts(run: Run) -> list[Chart]:
    """Imbalance and entropy for each layer over time. Orange is the worse end of both."""
    charts = []
    for key, title, caption, scale in (
        (
            "imbalance",
            "Imbalance by layer",
            "The busiest expert's load over the mean, shown up to 4.",
            {"zmin": 1, "zmax": 4},
        ),
        ("router_entropy", "Router entropy by layer", "In nats.", {"reversescale": True}),
    ):
        if key in run.history.curves:
            steps, values = run.history.curves[key].points()
            hover = "layer %{y}, step %{x:,.0f}: %{z:.3f}"
            trace = _heat_map(run.config.model.moe_layers, steps, values.T, hover, {})
            trace |= {"colorscale": HEAT_COLOURS, **scale}
            charts.append(Chart(title, caption, [trace], _by_layer("step", len(values.T))))
    return charts


def load_chart(load: Load) -> Chart:
    """The colours are on a log scale, so that half and double an even share look equally far from it."""
    num_layers, num_experts = load.counts.shape
    ticks = {"tickvals": [-2, -1, 0, 1, 2], "ticktext": ["≤ ¼×", "½×", "even", "2×", "≥ 4×"]}
    hover = "layer %{y}, expert %{x}: %{customdata:.2f}× an even share"
    heat = _heat_map(load.layers, np.arange(num_experts), np.log2(load.shares.clip(1 / 4, 4)), hover, ticks)
    gap = 1 if num_experts <= 64 else 0
    heat |= {"customdata": _plain(load.shares), "colorscale": LOAD_COLOURS, "zmin": -2, "zmax": 2}
    dead = [(str(layer), expert) for layer, experts in load.dead.items() for expert in experts]
    crosses = {
        "x": [expert for _, expert in dead],
        "y": [layer for layer, _ in dead],
        "mode": "markers",
        "marker": {"symbol": "x", "size": 11 if gap else 8},
        "hoverinfo": "skip",
    }
    layout = _by_layer("expert", num_layers)
    layout["xaxis"] |= {"range": [-0.5, num_experts - 0.5], **({"dtick": 1} if num_experts <= 8 else {})}
    caption = (
        f"Steps {load.first_step:,} to {load.last_step:,}, in which an even share is {load.counts.mean():,.0f} "
        "assignments. A cross marks a dead expert."
    )
    return Chart("Expert load", caption, [heat | {"xgap": gap, "ygap": gap}, crosses], layout)


def _lines(
    runs: Sequence[Run],
    key: str,
    label: str = "",
    over_layers: Callable[..., Any] | None = None,
    dash: str = "solid",
    **style: Any,
) -> list[dict[str, Any]]:
    traces = []
    for run in runs:
        if key in run.history.curves:
            steps, values = run.history.curves[key].points()
            trace = {
                "name": html.escape(f"{run.name} {label}", quote=False),  # Plotly reads names as markup
                "x": _plain(steps),
                "y": _plain(over_layers(values, axis=1) if over_layers else values),
                "mode": "lines" if len(steps) > 1 else "markers",
                "line": {"color": run.colour, "width": 1.6, "dash": dash},
                "hovertemplate": "%{y:.4~g} at step %{x:,.0f}<br>%{fullData.name}<extra></extra>",
            }
            traces.append(trace | style)
    return traces


def _over_steps(title: str, caption: str, traces: list[dict[str, Any]], y_axis: dict[str, Any]) -> Chart:
    return Chart(title, caption, traces, {"height": 260, "xaxis": {"title": {"text": "step"}}, "yaxis": y_axis})


def _with_data(*charts: Chart) -> list[Chart]:
    return [chart for chart in charts if chart.data]


def _heat_map(layers: Sequence[int], x: np.ndarray, z: np.ndarray, hover: str, ticks: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "heatmap",
        "x": _plain(x),
        "y": [str(layer) for layer in layers],
        "z": _plain(z),
        "hovertemplate": hover + "<extra></extra>",
        "colorbar": {"thickness": 10, "outlinewidth": 0, **ticks},
    }


def _by_layer(x_title: str, num_layers: int) -> dict[str, Any]:
    y_axis = {"title": {"text": "layer"}, "type": "category", "range": [num_layers - 0.5, -0.5], "showgrid": False}
    x_axis = {"title": {"text": x_title}, "showgrid": False}
    return {"height": min(max(60 + 24 * num_layers, 190), 560), "xaxis": x_axis, "yaxis": y_axis}


def _plain(values: np.ndarray) -> list[Any]:
    """Numbers for JSON: rounded, to keep the page small, and null where they are not finite."""
    return np.where(np.isfinite(values), values.round(3 if values.ndim > 1 else 10), np.array(None)).tolist()
