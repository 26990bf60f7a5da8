"""A training run, from its config to its last checkpoint."""

import contextlib
import logging
import signal
import sys
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from zoo.config import GroupedMatmul, RunConfig
from zoo.data.corpus import Corpus, open_corpus
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.inference import score, stream_text
from zoo.mesh import barrier, make_mesh
from zoo.model import Transformer
from zoo.training.checkpoints import Checkpoints
from zoo.training.cost import count_parameters, flops_per_token, peak_flops
from zoo.training.folder import Record, RunFolder
from zoo.training.metrics import Meter, MetricsLog, require_finite
from zoo.training.processes import deferred_signals, join_cluster, own_rows, place
from zoo.training.resolve import check_mesh, continued, overridden, require_same_run, resolve
from zoo.training.schedule import learning_rate
from zoo.training.step import TrainState, abstract_state, compile_step, init_state

log = logging.getLogger("zoo")


class Result(NamedTuple):
    """How a run ended."""

    model: Transformer
    step: int
    metrics: dict[str, Any]
    """The last line of `metrics.jsonl`. Like `summary`, it is empty on every process but the first."""
    summary: str
    signal: int | None
    """The signal that stopped the run early, if one did."""


def train(config: RunConfig, overrides: Mapping[str, Any] | None = None) -> Result:
    """Train, or go on with the run in `config.run_dir`.

    `overrides` are settings by dotted key. Only they, and those of `config` that differ from their defaults, can
    contradict `init`.
    """
    config, _ = overridden(config, overrides)
    if config.dry_run:
        raise ZooError("dry_run is true: call zoo.training.plan, or turn it off to train")
    join_cluster(config.distributed)
    folder, leads = RunFolder(config.run_dir), jax.process_index() == 0
    with jax.set_mesh(make_mesh(config.mesh)), contextlib.ExitStack() as stack:
        stored = folder.read()
        config, tokenizer, generation, source_model, first_model = resolve(config, overrides, stored)
        if config.model.moe.matmul is GroupedMatmul.MOSAIC and jax.default_backend() != "gpu":
            raise ZooError("model.moe.matmul is mosaic, which needs a Hopper GPU: set it to auto")
        backend = check_mesh(config)
        if stored is not None:
            require_same_run(config, stored, folder)
        corpus = open_corpus(config.data, tokenizer, config.model.vocab_size or 0, config.trainer.batch_size)
        if stored is not None and corpus.fingerprint != stored.data_fingerprint:
            text = "data.train" if config.data.validation is None else "data.train or data.validation"
            key = text if tokenizer.fingerprint == folder.tokenizer().fingerprint else "data.tokenizer"
            raise ZooError(
                f"{key} is not what the run in {folder.path} began with: put it back, or use another run_dir"
            )

        checkpoints = Checkpoints(folder.checkpoints, config.trainer.keep_checkpoints)
        # Weights come before the folder, so that a source which does not load leaves nothing behind.
        state = None if checkpoints.steps() else jax.jit(partial(init_state, config), donate_argnums=0)(first_model())
        barrier()
        if leads:
            stack.enter_context(folder.locked())
            if folder.read() != stored:
                raise ZooError(f"another run has just written to {folder.path}: use another run_dir")
            checkpoints.remove_unfinished()
        start = 0
        if state is None:
            start, state = checkpoints.restore(abstract_state(config), repair=True)
            log.info("Resuming %s after step %d.", folder.path, start)
        elif stored is not None:
            log.info("%s has no checkpoint, so its run starts again.", folder.path)
        elif config.trainer.extended_at:
            log.info("As in the run that this config records, the rate warms up again after trainer.extended_at.")
        if stored is not None:
            config = continued(config, stored.config, start)
        metrics = None
        if leads:
            if stored is None:
                folder.create(Record(config, corpus.fingerprint, generation, source_model), tokenizer)
            else:
                folder.write_config(config)
            metrics = stack.enter_context(contextlib.closing(MetricsLog(folder.metrics, start)))
            total, active = count_parameters(state.model)
            shape = ", ".join(f"{name} {size}" for name, size in jax.sharding.get_abstract_mesh().shape.items())
            log.info(
                f"{total:,} parameters, {active:,} active. Backend {backend}, on {jax.default_backend()} ({shape})."
            )
        barrier()

        state, step, stopped_by = _run_steps(config, state, start, corpus, folder, checkpoints, metrics)
        last = metrics.last if metrics else {}
        if stopped_by is not None:
            log.info("Stopped and saved after step %d. The same command continues the run.", step)
            return Result(state.model, step, last, "", stopped_by)
        sample = _sample(config, state.model, tokenizer, corpus)
        loss = f": validation loss {last['val_loss']:.4f}" if "val_loss" in last else ""
        summary = f"Step {step}{loss}. Saved in {folder.path}\n\n{sample}"
        return Result(state.model, step, last, summary if leads else "", None)


def _run_steps(
    config: RunConfig,
    state: TrainState,
    start: int,
    corpus: Corpus,
    folder: RunFolder,
    checkpoints: Checkpoints,
    metrics: MetricsLog | None,
) -> tuple[TrainState, int, int | None]:
    trainer, size = config.trainer, config.trainer.batch_size
    if start == trainer.steps:
        return state, start, None
    rows = own_rows(size)
    batches = corpus.train_batches(trainer.seed, start, rows)

    def inputs(step: int, stop: bool) -> tuple[Any, ...]:
        batch = next(batches)
        batch, flags = place((batch, np.full(len(batch.tokens), stop)), size)
        return batch, np.float32(learning_rate(config, step)), flags

    args = inputs(start + 1, False)
    step_function = compile_step(config, state, *args)
    peak, flops = peak_flops(config.model.dtype), flops_per_token(state.model, config.data.seq_len)
    bar = tqdm(
        total=trainer.steps,
        initial=start,
        unit="step",
        dynamic_ncols=True,
        disable=metrics is None,
        mininterval=0.5 if sys.stderr.isatty() else 10,
    )
    meter, pending, stopping, step = Meter(size * config.data.seq_len), deque(), False, start
    with bar, deferred_signals() as signals, contextlib.ExitStack() as stack:
        stack.callback(checkpoints.wait)  # a save in flight finishes, however the loop ends
        while step < trainer.steps and not stopping:
            step += 1
            state, step_metrics = step_function(state, *args)
            pending.append((step, step_metrics))
            args = inputs(step + 1, bool(signals))
            evaluates = step % trainer.eval_every == 0 or step == trainer.steps
            saves = step % trainer.checkpoint_every == 0 or step == trainer.steps
            logs = step % trainer.log_every == 0 or evaluates or saves
            # Between lines the host reads one step behind, so the device never waits for it.
            while len(pending) > (0 if logs or stopping else 1):
                done, values = jax.device_get(pending.popleft())
                meter.add(done, values)
                stopping |= bool(values.stop)
            bar.update()
            if not (logs or stopping):
                continue

            line = meter.line() | {"learning_rate": learning_rate(config, step)}
            if peak is not None:
                line["mfu"] = line["tokens_per_s"] * flops / peak
            if evaluates:
                held_out = (place(batch, size) for batch in corpus.validation_batches(trainer.eval_batches, rows))
                if (scored := score(state.model, held_out)).tokens:
                    line["val_loss"] = scored.loss
                    require_finite(step, val_loss=scored.loss)
                else:
                    log.warning("The evaluated text has no reply to score: raise trainer.eval_batches.")
            checkpoints.check()
            if metrics is not None:
                metrics.write(line, durable=saves or stopping)
                shown = {name: line[name] for name in ("loss", "val_loss", "dropped") if line.get(name)}
                bar.set_postfix(shown, refresh=False)
            if saves or stopping:
                checkpoints.save(step, state)
                if metrics is not None:
                    _write_report(folder)
            meter.restart()
    return state, step, None if step == trainer.steps else (signals or [signal.SIGTERM])[0]


def _write_report(folder: RunFolder) -> None:
    from zoo.reporting import write_report  # kept off the way to the first step

    try:
        write_report([folder.path], folder.path / "report.html")
    except (OSError, ZooError) as error:
        log.warning("report.html was not updated: %s", error)


def _sample(config: RunConfig, model: Transformer, tokenizer: Tokenizer, corpus: Corpus) -> str:
    """A few held-out tokens, and how the model goes on from them."""
    length = min(config.data.seq_len, 128)
    prompt = next(corpus.validation_batches(1, slice(1))).tokens[0, : max(length // 8, 1)].tolist()
    options = {"max_new_tokens": max(length - len(prompt), 1), "temperature": 0.7, "seed": config.trainer.seed}
    text = tokenizer.decode(prompt) + "".join(stream_text(model, tokenizer, prompt, **options))
    # An untrained model writes control characters, which a terminal would obey.
    return "".join(char if char.isprintable() or char in "\n\t" else "\N{REPLACEMENT CHARACTER}" for char in text)
