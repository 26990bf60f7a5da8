"""Tables and charts of the results in `docs/results`. No figure is typed in."""

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tables import Bar, table

__all__ = [
    "bench",
    "decode",
    "gpu",
    "growth",
    "layer",
    "levanter",
    "recipe",
    "start_up",
    "step",
    "tokenize",
    "upcycling",
]

RESULTS = Path(__file__).parent.parent / "results"


def _read(pattern: str) -> list[dict[str, Any]]:
    results = [json.loads(path.read_text()) for path in sorted(RESULTS.glob(f"{pattern}.json"))]
    if not results:
        raise FileNotFoundError(f"no {pattern}.json in {RESULTS}")
    return results


def _hardware(results: list[dict[str, Any]]) -> str:
    machines = dict.fromkeys(f"{each['machine']['device']}, {each['machine']['cores']} cores" for each in results)
    versions = [own for each in results for library, own in each.get("versions", {}).items() if library != "zoo"]
    peers = dict.fromkeys(f"{name} {version}" for own in versions for name, version in own.items() if name != "jax")
    return f"*Measured on {'; '.join([*machines, *peers])}.*"


def _jax(result: dict[str, Any]) -> str:
    return f"JAX {result['machine']['jax']}"


def _shape(row: dict[str, Any]) -> str:
    return ", ".join(map(str, row["shape"].values())) + (" skewed" if row.get("skewed") else "")


def _best(row: dict[str, Any], library: str) -> float:
    return min(seconds for name, seconds in row["seconds"].items() if name.startswith(library))


def bench(name: str) -> str:
    """One `zoo.bench` result, a line for each backend."""
    (result,) = _read(f"bench-{name}")
    timed = {(row["backend"], row["routing"]): row for row in result["rows"] if row["status"] == "ok"}
    longest, lines = max(row["forward_backward_s"] for row in timed.values()), []
    for backend in dict.fromkeys(backend for backend, _ in timed):
        even, skewed = timed[backend, "uniform"], timed[backend, "skewed"]
        times = [row["forward_backward_s"] for row in (even, skewed)]
        bars = [Bar(f"{time * 1e3:.0f}", time / longest, ours=time is times[0]) for time in times]
        memory = [f"{even[key] / 1e6:.0f}" for key in ("kept_bytes", "scratch_bytes")]
        lines.append(
            [f"`{backend.replace('sonic_xla_interleaved_w13_', '…_')}`", *bars, f"{even['dense_share']:.0%}", *memory]
        )
    header = ["Backend", "Uniform, ms", "Skewed, ms", "Of dense", "Kept MB", "Scratch MB"]
    return f"T, H, I, E, K = {_shape(result)}, on {_jax(result)}:\n\n{table(header, lines)}\n\n{_hardware([result])}"


def _against_transformers(pattern: str, legend: str) -> str:
    results = _read(pattern)
    speedups = [[_best(row, "transformers") / row["seconds"]["zoo auto"] for row in each["rows"]] for each in results]
    rows, most, lines = results[0]["rows"], max(map(max, speedups)), []
    for held_out, title in ((False, "tuned on"), (True, "kept out of tuning")):
        chosen = [index for index, row in enumerate(rows) if row["held_out"] == held_out]
        for index in chosen:
            line = [_shape(rows[index])]
            for each, own in zip(results, speedups, strict=True):
                ours, theirs = each["rows"][index]["seconds"]["zoo auto"], _best(each["rows"][index], "transformers")
                line += [f"{ours * 1e3:.0f} / {theirs * 1e3:.0f}", Bar(f"{own[index]:.2f}×", own[index] / most / 1.5)]
            lines.append(line)
        means = [f"**{geometric_mean(own[index] for index in chosen):.2f}×**" for own in speedups]
        lines.append([f"**Geometric mean, {title}**", *(cell for mean in means for cell in ("", mean))])
    header = [legend, *(cell for each in results for cell in (f"{_jax(each)}: ours / theirs, ms", "Speed-up"))]
    return f"{table(header, lines)}\n\n{_hardware(results)}"


def layer() -> str:
    return _against_transformers("layer-jax*", "T, H, I, E, K")


def step() -> str:
    return _against_transformers("step-jax*", "B, S, V, H, layers, I, E, K")


def levanter() -> str:
    columns = []
    for each in _read("layer-jax*"):
        rows = [row["seconds"] for row in each["rows"] if "levanter default" in row["seconds"]]
        ours = [name for name in rows[0] if name.startswith("zoo")]
        means = {name[4:]: geometric_mean(row["levanter default"] / row[name] for row in rows) for name in ours}
        columns.append((f"{_jax(each)}, {len(rows)} shapes", means))
    most = max(max(means.values()) for _, means in columns)
    lines = [
        [f"`{name}`", *(Bar(f"{means[name]:.1f}×", means[name] / most) for _, means in columns)]
        for name in columns[0][1]
    ]
    return table(["Backend", *(title for title, _ in columns)], lines)


def recipe() -> str:
    results, lines = _read("recipe-jax*"), []
    for each in results:
        theirs, names = each["transformers"], (f"`zoo.train`, {_jax(each)}", "with more steps")
        for name, side in (*zip(names, each["zoo"], strict=True), (f"transformers at {theirs['rate']}", theirs)):
            seconds = Bar(f"{side['seconds']:.0f}", side["seconds"] / theirs["seconds"], ours=side is not theirs)
            lines.append([each["text"], name, seconds, side["steps"], f"{side['val_loss']:.3f}"])
    busiest = max(run["imbalance"] for each in results for run in each["zoo"])
    header = ["Text", "Run", "Seconds", "Steps", "Validation loss"]
    return f"{table(header, lines)}\n\nNo expert of ours ends above {busiest:.2f}× the mean load. {_hardware(results)}"


def start_up() -> str:
    results = _read("growth-jax*")
    lines = [
        [
            _jax(each),
            *(f"{value:.1f}" for value in (each["first_step_s"], each["second_start_s"], max(each["help_s"].values()))),
        ]
        for each in results
    ]
    header = ["Seconds to", "First step, empty caches", "First step, second start", "Slowest `--help`"]
    return f"{table(header, lines)}\n\n{_hardware(results)}"


def growth() -> str:
    keys, lines = ("flops", "parameters", "step_s", "scratch_bytes", "compile_s"), []
    for each in _read("growth-jax*"):
        base, *rows = each["rows"]
        lines += [[row["change"], _jax(each), *(f"{row[key] / base[key]:.1f}×" for key in keys)] for row in rows]
    return table(["Change", "On", "FLOPs", "Weights", "Step time", "Scratch memory", "Compile time"], sorted(lines))


def decode() -> str:
    results, parts = _read("decode-jax*"), []
    for each in results:
        most, lines = max(row["decode_tokens_per_s"] for row in each["rows"]), []
        for row in each["rows"]:
            starts = [row.get(key) for key in ("first_token_s", "first_token_without_compile_cache_s")]
            rate = row["decode_tokens_per_s"]
            lines.append(
                [
                    f"{row['library']}, {row['dtype']}",
                    Bar(f"{rate:.1f}", rate / most, ours=row["library"] == "zoo"),
                    f"{row['prefill_tokens_per_s']:.0f}",
                    " ".join(
                        form.format(value) for form, value in zip(("{:.1f}", "({:.1f})"), starts, strict=True) if value
                    ),
                    f"{row['peak_bytes'] / row['weight_bytes']:.2f}×",
                ]
            )
        header = [_jax(each), "Decoding, tokens/s", "Prefill, tokens/s", "First token, s", "Peak memory / weights"]
        parts.append(table(header, lines))
    return "\n\n".join([*parts, _hardware(results)])


def tokenize() -> str:
    keys = ("tokenizers", "megabytes", "cores", "library_encode_mb_per_s", "zoo_mb_per_s")
    lines = [
        [*(each[key] for key in keys), f"{each['share_of_encode']:.0%}", f"{each['peak_mb']:.0f}"]
        for each in _read("tokenize-*")
    ]
    return table(["`tokenizers`", "Corpus, MB", "Cores", "Library, MB/s", "`zoo`, MB/s", "Share", "Peak MB"], lines)


def upcycling() -> str:
    result = _read("pretrained")[0]["upcycle"]
    losses = [f"{result[f'{stage}_loss']:.5f}" for stage in ("dense", "upcycled", "trained")]
    header = ["Dense loss", "Upcycled", "Trained", "Relative error of the exported logits"]
    return table(header, [[*losses, f"{result['export_logit_error']:.0e}"]])


def gpu() -> str:
    if not (RESULTS / "gpu.json").exists():
        return "**Nothing has been measured on a GPU.** The results of `benchmarks/gpu.py` will appear here."
    (result,) = _read("gpu")
    header = list(dict.fromkeys(key for row in result["summary"] for key in row))
    cells = [[row.get(key, "") for key in header] for row in result["summary"]]
    lines = [[f"{cell:.3g}" if isinstance(cell, float) else cell for cell in line] for line in cells]
    return f"{table(header, lines)}\n\n{_hardware([result])}"
