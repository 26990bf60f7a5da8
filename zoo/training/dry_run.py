"""What a run would cost, on a mesh that need not exist."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from zoo.config import MoEBackend, RunConfig
from zoo.mesh import abstract_mesh, axis_sizes
from zoo.training.cost import count_parameters, flops_per_token
from zoo.training.footprint import Memory, Traffic, memory, traffic
from zoo.training.resolve import check_mesh, overridden, resolve
from zoo.training.step import abstract_state


@dataclass(frozen=True)
class Plan:
    """The figures of a dry run. As a string, it is what `--dry_run` prints."""

    data: int
    expert: int
    platform: str
    """This machine's platform if the mesh is its devices; otherwise `accelerator`."""
    backend: MoEBackend
    total_parameters: int
    active_parameters: int
    flops_per_token: float
    tokens_per_step: int
    memory: Memory
    traffic: Traffic

    def __str__(self) -> str:
        held, sent, devices = self.memory, self.traffic, self.data * self.expert
        sections = {
            f"{devices} {self.platform} device(s): data {self.data}, expert {self.expert}. Backend {self.backend}.": {
                "total parameters": f"{self.total_parameters:,}",
                "active parameters": f"{self.active_parameters:,}",
                "FLOPs per token, training": f"{self.flops_per_token:.3e}",
                "tokens per step": f"{self.tokens_per_step:,}",
            },
            "Memory per device": {
                "parameters": _size(held.parameters),
                "optimizer state": _size(held.optimizer),
                "gradients": _size(held.gradients),
                "kept for the backward pass": _size(held.activations),
                "scratch": _size(held.scratch),
                "exchange buffers, worst case": _size(held.exchange),
                "total": _size(sum(held)),
            },
            "Bytes exchanged per step, sent by each device": {
                "tokens, to and from experts": _size(sent.tokens),
                "weights": _size(sent.weights),
                "gradients": _size(sent.gradients),
                "total": _size(sum(sent)),
            },
        }
        return "\n\n".join(
            "\n".join([title, *(f"  {name:<30}{value:>18}" for name, value in rows.items())])
            for title, rows in sections.items()
        )


def plan(config: RunConfig, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Parameters, FLOPs, memory and traffic, without weights or text. `overrides` are as for `train`."""
    config, _ = overridden(config, overrides)
    if config.init is None and config.model.vocab_size is not None:
        overrides = {**(overrides or {}), "data.tokenizer": None}  # it would be a download, for a size that is known
    data, expert = axis_sizes(config.mesh, jax.local_device_count() * (config.distributed.num_processes or 1))
    platform = jax.default_backend() if data * expert == jax.local_device_count() else "accelerator"
    config = resolve(config, overrides).config
    with jax.sharding.use_abstract_mesh(abstract_mesh(data, expert)):
        backend, state = check_mesh(config), abstract_state(config)
        costs = memory(config, state, backend, platform), traffic(config, state.model, backend)
    flops, tokens = flops_per_token(state.model, config.data.seq_len), config.trainer.batch_size * config.data.seq_len
    return Plan(data, expert, platform, backend, *count_parameters(state.model), flops, tokens, *costs)


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]:<3}"
