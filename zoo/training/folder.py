"""The run folder: its format, its lock, and the record of which run it holds."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from zoo.config import ModelConfig, RunConfig
from zoo.config_file import dump_config, load_config
from zoo.data.tokenizer import Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.files import write_atomically

FORMAT = 1
"""Raise it, and add a migration, whenever an older folder would be read wrongly."""


class Record(NamedTuple):
    """What a folder says about its run."""

    config: RunConfig
    data_fingerprint: str
    generation: dict[str, Any]
    source_model: ModelConfig | None
    """The architecture of `init`, so that resuming does not need it."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints, self.metrics = self.path / "checkpoints", self.path / "metrics.jsonl"
        self._config, self._manifest = self.path / "config.yaml", self.path / "run.json"

    def holds_a_run(self) -> bool:
        return self._manifest.is_file()

    def read(self) -> Record | None:
        """The run that the folder holds; None if a new run may start in it."""
        if not self.holds_a_run():
            if self.path.is_file() or any(not path.name.startswith(".") for path in self.path.glob("*")):
                raise ZooError(f"run_dir {self.path} has other files in it: name a new or empty folder")
            return None
        try:
            manifest = json.loads(self._manifest.read_bytes())
            version, details = manifest["format"], (manifest.get("data"), manifest.get("generation"))
        except (ValueError, KeyError, TypeError):
            raise ZooError(f"{self._manifest} is damaged: restore it from a backup, or use another folder") from None
        if version != FORMAT:
            raise ZooError(f"{self.path} is in format {version}, and this zoo reads format {FORMAT}: upgrade zoo")
        if not any(self.checkpoints.glob("*")) and not (self.metrics.exists() and self.metrics.stat().st_size):
            return None  # it ended before it had anything to lose
        source_model = ModelConfig().updated(manifest["init"]) if manifest.get("init") else None
        return Record(load_config(RunConfig, self._config), *details, source_model)

    def create(self, record: Record, tokenizer: Tokenizer) -> None:
        manifest = {"format": FORMAT, "data": record.data_fingerprint, "generation": record.generation}
        manifest |= {"init": record.source_model.flat()} if record.source_model else {}
        write_atomically(self._manifest, json.dumps(manifest, indent=2) + "\n")
        tokenizer.save(self.path / "tokenizer")
        self.write_config(record.config)

    def write_config(self, config: RunConfig) -> None:
        write_atomically(self._config, dump_config(config))

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(str(self.path / "tokenizer"))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The operating system lets go when the process ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ZooError(f"another run is using {self.path}: wait for it to end, or use another run_dir") from None
        with held:
            yield
