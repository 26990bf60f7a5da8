"""transformers as the reference. `python -m tests.hub.reference [FAMILY ...]` writes the stored fixtures."""

import copy
import shutil
import sys

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.hub.cases import CASES, FIXTURES, STORED, TOKENS

_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}


def random_model(case):
    """Every tensor is random, since zero biases and unit norms hide mistakes, and exact in bfloat16."""
    config = AutoConfig.for_model(case.partition("-")[0], **copy.deepcopy(CASES[case]))
    model, generator = AutoModelForCausalLM.from_config(config, **_PLAIN), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        values = 0.3 * torch.randn(tensor.shape, generator=generator) + name.endswith("norm.weight")
        tensor.copy_(values.bfloat16())
    return model.eval()


def open_folder(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **_PLAIN)
    assert not any(found.values()), found
    return model


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor(tokens)).logits.numpy()


if __name__ == "__main__":
    for name in sys.argv[1:] or STORED:
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        random_model(name).bfloat16().save_pretrained(FIXTURES / name)
        (FIXTURES / name / "generation_config.json").unlink()
        np.save(FIXTURES / name / "logits.npy", logits(open_folder(FIXTURES / name)))
