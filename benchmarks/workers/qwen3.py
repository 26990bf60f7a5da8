"""transformers' side of the training comparisons: Qwen3-MoE with fused AdamW, on batches that `zoo` laid out.

It takes one JSON argument, and prints one JSON result.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM


def batch_loss(model: Any, batch: np.ndarray, balance_weight: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The objective and the cross-entropy. `batch` stacks tokens and targets, with -100 for a target not counted."""
    tokens, targets = torch.tensor(batch).long()
    output = model(input_ids=tokens, use_cache=False, output_router_logits=balance_weight > 0)
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    return loss + (balance_weight * output.aux_loss if balance_weight else 0), loss


def main(job: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    options = {"experts_implementation": job["experts"], "attn_implementation": "sdpa", "dtype": torch.float32}
    if job["fresh"]:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job["model"]), **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(job["model"], **options)
    model.train()
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
    batches, losses, times = np.load(job["batches"], mmap_mode="r"), [], []
    began = time.time()
    for batch in batches:
        start, rate = time.perf_counter(), job["rate"]
        if "deadline" in job:  # the schedule follows the clock, so that it ends with the time allowed
            progress = (time.time() - began) / (job["deadline"] - began)
            if progress >= 1:
                break
            rate *= min(progress / 0.03, 1, (1 - progress) / 0.6)
        for group in optimizer.param_groups:
            group["lr"] = rate
        objective, loss = batch_loss(model, batch, job["balance_weight"])
        objective.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(time.perf_counter() - start)
    result: dict[str, Any] = {"losses": losses, "step_s": times}
    if "validation" in job:
        with torch.no_grad():
            held_out = np.load(job["validation"])
            means = [batch_loss(model, batch, 0)[1].item() for batch in held_out]
        result["val_loss"] = float(np.average(means, weights=(held_out[:, 1] >= 0).sum((1, 2))))
    return result


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
