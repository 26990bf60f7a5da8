"""`python -m zoo.bench [--config FILE_OR_PRESET] [--any.field VALUE ...]`"""

import json
from dataclasses import dataclass
from pathlib import Path

from zoo.cli.errors import command
from zoo.cli.parse import parse
from zoo.cli.process import keep_freed_memory
from zoo.config import GroupedMatmul, MoEBackend, RunConfig
from zoo.files import write_atomically


@dataclass(frozen=True)
class BenchConfig(RunConfig):
    """Check each MoE backend against the reference, then time it, at the shape of a run's expert layer."""

    tokens: int | None = None
    """Tokens per call; null is one microbatch of the run."""
    backends: tuple[MoEBackend, ...] = ()
    """The backends to time; empty is model.moe.backend, or all of them if that is auto."""
    matmuls: tuple[GroupedMatmul, ...] = ()
    """The grouped products to time under each backend; empty is model.moe.matmul."""
    seconds: float = 0.5
    """About how long to spend on each timing."""
    out: str | None = None
    """A .json file for the results, the hardware and the versions. It is rewritten as each result comes."""

    def validate(self) -> None:
        self.require_positive("tokens", "seconds")
        self.require(self.out is None or self.out.lower().endswith(".json"), "out", "name a .json file")


@command
def main() -> None:
    config, chosen = parse(BenchConfig, default_config="moe")
    keep_freed_memory()  # as in training, but with no compile cache: compile time is one of the results
    import jax

    from zoo.benchmarking.layer import Shape, describe_machine, measure_backends
    from zoo.benchmarking.table import format_header, format_row
    from zoo.mesh import make_mesh
    from zoo.training.processes import join_cluster
    from zoo.training.resolve import resolve

    join_cluster(config.distributed)
    model = config.model if config.init is None else resolve(config, chosen).config.model
    moe, trainer = model.moe, config.trainer
    tokens = config.tokens or trainer.batch_size // trainer.microbatches * config.data.seq_len
    shape = Shape(tokens, model.hidden_dim, moe.expert_dim, moe.num_experts, moe.top_k)
    every = [backend for backend in MoEBackend if backend is not MoEBackend.AUTO]
    backends = config.backends or (every if moe.backend is MoEBackend.AUTO else [moe.backend])
    with jax.set_mesh(make_mesh(config.mesh)):
        results = {"machine": describe_machine(), "shape": shape._asdict(), "dtype": model.dtype, "rows": []}

        def save() -> None:
            if config.out is not None and jax.process_index() == 0:
                Path(config.out).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(Path(config.out), json.dumps(results, indent=1) + "\n")

        save()
        print(format_header(results))
        for row in measure_backends(shape, model, backends, config.matmuls or [moe.matmul], config.seconds):
            results["rows"].append(row)
            print(format_row(row), flush=True)
            save()
    if any(row["status"] == "wrong" for row in results["rows"]):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
