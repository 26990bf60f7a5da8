"""The shape of the source, and whether the manual keeps up with it."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from zoo.cli.presets import presets
from zoo.config import MoEBackend, RunConfig
from zoo.hub.families import FAMILIES

ROOT = Path(__file__).parent.parent
COMMANDS = ["train", "generate", "evaluate", "export", "bench", "report"]
# Each may import only those after it. Nothing imports a command.
LAYERS = ["cli", "benchmarking", "training", "reporting", "inference", "hub", "data", "model", "moe", "kernels"]
LAYERS += ["mesh", "config_file", "config", "files", "errors", "typecheck"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in (ROOT / "zoo").rglob("*.py"):
        own = path.relative_to(ROOT / "zoo").parts[0].removesuffix(".py")
        allowed = LAYERS if own in (*COMMANDS, "__init__") else LAYERS[LAYERS.index(own) :]
        for name in imports(path):
            library, *inner = name.split(".")
            assert library != "zoo" or inner[0] in allowed, f"{path} imports {name}"
            assert library not in ("torch", "transformers", "pickle"), f"{path} imports {name}"
            assert own != "config" or library in {"zoo", *sys.stdlib_module_names}, f"{path} imports {name}"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_wait_for_jax(command):
    line = [sys.executable, "-X", "importtime", "-m", f"zoo.{command}", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"usage: python -m zoo.{command}")
    assert not re.search(r"\| +(jax|orbax|grain|plotly|pyarrow)$", done.stderr, re.M)


def page(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs" / "site")
    import hooks

    return hooks.on_page_markdown((ROOT / "docs" / name).read_text("utf-8"))


def test_the_site_has_every_backend_family_and_setting(monkeypatch):
    guide, families, settings = (page(name, monkeypatch) for name in ("backends.md", "pretrained.md", "settings.md"))
    for backend in set(MoEBackend) - {MoEBackend.AUTO}:
        assert f'### `{backend}`\n\n<div class="diagram">' in guide
    for family in FAMILIES:
        assert f"| `{family}` |" in families
    for key in RunConfig().flat():
        assert re.search(rf"^\| `{key}` \| `.+` \| \w.* Takes ", settings, re.M), key


def test_commands_in_the_docs_name_real_presets_and_settings(monkeypatch):
    known = set(re.findall(r"^\| `([\w.]+)` \|", page("settings.md", monkeypatch), re.M)) | {"config", "help"}
    text = "".join(path.read_text("utf-8") for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    lines = re.findall(r"python -m zoo\.\w+([^`\n]*)", text.replace("\\\n", ""))
    assert len(lines) > 20
    for line in lines:
        assert set(re.findall(r" --([\w.]+)", line.partition("#")[0])) <= known, line
        assert all(name in presets() or (ROOT / name).exists() for name in re.findall(r"--config (\S+)", line)), line


@pytest.mark.parametrize("name", ["library", "add-a-backend", "data", "training", "pretrained", "generate"])
def test_the_examples_run(name, tmp_path, monkeypatch):
    """A small stored run stands in for the pretrained model."""
    run_dir = shutil.copytree(ROOT / "tests/training/fixtures/format-1/run", tmp_path / "source")
    config = run_dir / "config.yaml"
    config.write_text(config.read_text().replace("max_seq_len: 16", "max_seq_len: 128"))
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{name}.md").read_text("utf-8")
    blocks = [block for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) if "transformers" not in block]
    assert blocks
    exec("".join(blocks).replace("ibm-granite/granite-3.1-1b-a400m-instruct", "source"), {"__name__": "example"})
