"""`python -m zoo.export --model SOURCE --out FOLDER`"""

from dataclasses import dataclass

from zoo.cli.errors import command
from zoo.cli.parse import parse
from zoo.cli.process import prepare_process
from zoo.config import DType
from zoo.config.section import Section


@dataclass(frozen=True)
class ExportConfig(Section):
    """Write a model as a folder that transformers opens with from_pretrained."""

    model: str
    """A run folder, a Hugging Face folder or a hub id."""
    out: str
    """A new or empty folder."""
    dtype: DType | None = None
    """The format of the weights; null is the narrowest that rounds nothing."""

    def validate(self) -> None:
        self.require(self.out != "", "out", "name a folder")


@command
def main() -> None:
    config, _ = parse(ExportConfig)
    prepare_process()
    from zoo.hub.checkpoint import HubCheckpoint
    from zoo.hub.choice import choose_family
    from zoo.hub.export import export, require_empty
    from zoo.training.source import open_source

    # Both refusals come before the wait for the weights.
    require_empty(config.out)
    source = open_source(config.model)
    choose_family(source.config)
    tokenizer = source.tokenizer()
    dtype = config.dtype or (source.exact_dtype() if isinstance(source, HubCheckpoint) else DType.FLOAT32)
    family = export(source.load(source.config, dtype), config.out, tokenizer, source.generation, dtype)
    print(f"Wrote {config.out}: {family} in {dtype}, {'with its' if tokenizer else 'without a'} tokenizer.")


if __name__ == "__main__":
    main()
