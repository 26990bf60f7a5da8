"""One side of the expert-layer comparison, in its own process and perhaps its own environment.

It reads a JSON request per line, and answers each with a line. It needs only NumPy and its own library.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

Step = Callable[[], list[Any]]
LONG_CALL_S = 2
"""A call this long is timed once."""


def jax_step(layer: Callable[..., Any], problem: dict[str, np.ndarray], w13: np.ndarray) -> Step:
    import jax

    @jax.jit
    def both(x: Any, experts: Any, weights: Any, w13: Any, w_down: Any, dout: Any) -> list[Any]:
        y, pullback = jax.vjp(lambda x, *rest: layer(x, experts, *rest), x, weights, w13, w_down)
        return [y, *pullback(dout)]

    args = jax.device_put(
        [problem["x"], problem["experts"], problem["weights"], w13, problem["w_down"], problem["dout"]]
    )
    return lambda: jax.block_until_ready(both(*args))


def zoo_step(variant: str, problem: dict[str, np.ndarray]) -> Step:
    from zoo.moe import MoEBackend, MoEExpertMlp, moe_mlp

    mlp = MoEExpertMlp.from_weights(problem["w_gate"], problem["w_up"], problem["w_down"], backend=MoEBackend(variant))
    return jax_step(lambda *args: moe_mlp(*args, backend=mlp.backend), problem, np.asarray(mlp.w13))


def levanter_step(_: str, problem: dict[str, np.ndarray]) -> Step:
    from levanter.grug.grug_moe import moe_mlp

    return jax_step(moe_mlp, problem, np.concatenate([problem["w_gate"], problem["w_up"]], axis=-1))


def transformers_step(variant: str, problem: dict[str, np.ndarray]) -> Step:
    import torch
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    count, hidden_dim, expert_dim = problem["w_gate"].shape
    config = Qwen3MoeConfig(
        hidden_size=hidden_dim, moe_intermediate_size=expert_dim, num_experts=count, experts_implementation=variant
    )
    module = Qwen3MoeExperts(config)
    module.gate_up_proj.data = torch.tensor(np.concatenate([problem["w_gate"], problem["w_up"]], -1)).mT.contiguous()
    module.down_proj.data = torch.tensor(problem["w_down"]).mT.contiguous()
    x, weights = (torch.tensor(problem[name], requires_grad=True) for name in ("x", "weights"))
    experts, dout = torch.tensor(problem["experts"]).long(), torch.tensor(problem["dout"])

    def step() -> list[Any]:
        y = module(x, experts, weights)
        return [y.detach(), *torch.autograd.grad(y, [x, weights, module.gate_up_proj, module.down_proj], dout)]

    return step


def seconds(step: Step, budget: float) -> float:
    """The median call. The first finds the caches and the allocator as another process left them, so it is left out."""
    times: list[float] = []
    while sum(times[1:]) < budget and sum(times[:1]) < LONG_CALL_S:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def main(library: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    build = {"zoo": zoo_step, "levanter": levanter_step, "transformers": transformers_step}[library]
    packages = {"zoo": ["jax"], "levanter": ["marin-levanter", "jax"], "transformers": ["transformers", "torch"]}[
        library
    ]
    steps: dict[str, Step] = {}
    for line in sys.stdin:
        match json.loads(line):
            case ["versions"]:
                answer: Any = {name: version(name) for name in packages}
            case ["prepare", variant, path]:
                try:
                    steps[variant] = build(variant, dict(np.load(path)))
                    answer = [float(np.linalg.norm(np.asarray(array, np.float64))) for array in steps[variant]()]
                except RuntimeError as error:  # torch's grouped_mm refuses some widths
                    answer = str(error).splitlines()[0]
            case ["time", variant, budget]:
                answer = seconds(steps[variant], budget)
            case _:
                steps.clear()
                answer = None
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
