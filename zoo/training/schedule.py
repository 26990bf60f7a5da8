"""The learning rate. The host works it out, so the compiled step does not depend on the rate or the run's length."""

from zoo.config import Optimizer, RunConfig


def peak_rate(config: RunConfig) -> float:
    """The user's rate, or one that suits the model's width."""
    if config.optimizer.learning_rate is not None:
        return config.optimizer.learning_rate
    narrowness = 128 / config.model.hidden_dim
    rate = 0.01 * narrowness**0.5 if config.optimizer.name is Optimizer.MUON else 0.004 * narrowness**0.75
    return float(f"{rate if config.init is None else rate / 30:.2g}")


def learning_rate(config: RunConfig, step: int) -> float:
    """The rate of a step, from 1.

    From where it was extended, a run climbs at the warm-up's pace to the schedule of its new length, and follows it.
    """
    trainer, peak = config.trainer, peak_rate(config)
    totals = [*trainer.extended_from, trainer.steps]
    warmup = max(config.optimizer.warmup * totals[0], 1)
    share = 0.0
    for start, stop, total in zip([0, *trainer.extended_at], [*trainer.extended_at, step], totals, strict=True):
        reached = min(step, stop)
        if reached > start:
            decay = (total - reached + 1) / max(config.optimizer.decay * total, 1)
            share = min(share + (reached - start) / warmup, 1, decay)
    return peak * share
