"""The results as lines of text."""

from typing import Any

_COLUMNS = (
    ("fwd ms", "forward_s", 1e3, ".2f"),
    ("fwd+bwd ms", "forward_backward_s", 1e3, ".2f"),
    ("GFLOP/s", "flops_per_s", 1e-9, ".0f"),
    ("of dense", "dense_share", 1, ".0%"),
    ("kept MB", "kept_bytes", 1e-6, ".1f"),
    ("scratch MB", "scratch_bytes", 1e-6, ".1f"),
    ("compile s", "compile_s", 1, ".1f"),
)
_NAMES = "{backend:<42}{matmul:<11}{routing:<8}"


def format_header(results: dict[str, Any]) -> str:
    machine, shape = results["machine"], ", ".join(f"{name} {size}" for name, size in results["shape"].items())
    titles = _NAMES.format(backend="backend", matmul="matmul", routing="routing")
    return (
        f"{machine['device']}, {machine['cores']} cores, JAX {machine['jax']}, {results['dtype']}\n{shape}\n\n"
        + titles
        + "".join(f"{title:>11}" for title, *_ in _COLUMNS)
    )


def format_row(row: dict[str, Any]) -> str:
    names = _NAMES.format(**{"routing": ""} | row)
    if row["status"] != "ok":
        return f"{names}{row['status']}: {row['reason']}"
    padding = f"  ({row['padded_flops']:.2f}x the useful FLOPs)" if "padded_flops" in row else ""
    return names + "".join(f"{row[key] * scale:>11{style}}" for _, key, scale, style in _COLUMNS) + padding
