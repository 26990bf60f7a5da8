"""Settings of the training text."""

from dataclasses import dataclass

from zoo.config.section import Section


@dataclass(frozen=True)
class DataConfig(Section):
    """Where the text comes from, and how it becomes sequences."""

    prefix = "data."

    train: str | None = None
    """A file, folder or glob; null is the built-in corpus, this Python's standard library."""
    mixture: tuple[str, ...] = ()
    """Several files, folders or globs to mix, in place of train."""
    weights: tuple[float, ...] = ()
    """Each mixture part's share of the sequences; empty weighs the parts by size."""
    validation: str | None = None
    """A file, folder or glob to validate on; null holds out part of the training text."""
    validation_fraction: float = 0.02
    """The share of the training text to hold out, up to about a million tokens."""
    text_field: str = "text"
    """The JSONL or Parquet field that holds the text, or a list of chat messages."""
    tokenizer: str | None = None
    """bytes, a tokenizer.json or a hub id; null is init's own, else bytes."""
    seq_len: int = 128
    """Tokens per training sequence."""

    def validate(self) -> None:
        self.require_positive("seq_len")
        self.require(self.train is None or not self.mixture, "train", "set it to null and list it in data.mixture")
        self.require(
            len(self.weights) in (0, len(self.mixture)),
            "weights",
            f"give one for each of the {len(self.mixture)} parts of data.mixture",
        )
        self.require(all(weight > 0 for weight in self.weights), "weights", "set each above 0")
        self.require(0 < self.validation_fraction <= 0.5, "validation_fraction", "set it above 0 and at most 0.5")
