"""Each folder in `fixtures/` was written by a release, and must open in every later one. Never rewrite one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.training.runs import curve
from zoo.config import RunConfig
from zoo.config_file import load_config
from zoo.training import train

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("name", ["format-1"])
def test_a_stored_run_gives_its_logits_and_continues_on_its_curve(name, one_device, text, tmp_path):
    """The run was stopped at step 8 of 10. `expected.json` holds what the release that wrote it went on to do."""
    run_dir = shutil.copytree(FIXTURES / name / "run", tmp_path / "run")
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    logits = zoo.load(run_dir)(np.array([zoo.load_tokenizer(run_dir).encode("7 times 7")]))
    np.testing.assert_allclose(logits[0, :, ord(" ")], expected["logits"], atol=1e-5)

    train(load_config(RunConfig, run_dir / "config.yaml").updated({"run_dir": str(run_dir), "data.train": text}))
    np.testing.assert_allclose(curve(run_dir), expected["curve"], rtol=1e-4)
