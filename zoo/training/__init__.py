"""Training: the step, the loop, the optimizers and the run folder."""
