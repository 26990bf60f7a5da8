"""Settings of the training text."""

from dataclasses import dataclass

from zoo.config.section import Section


@dataclass(frozen=True)
class DataConfig(Section):
    """Where the text comes from, and how it becomes sequences."""

    prefix = "data."

    train: str | None = None
    """A file, folder or glob; null is the built-in corpus, this Python's standard library."""
    tokenizer: str | None = None
    """bytes, a tokenizer.json or a hub id; null is init's own, else bytes."""
    seq_len: int = 128
    """Tokens per training sequence."""

    def validate(self) -> None:
        self.require_positive("seq_len")
