"""Opening the model that a command names. This imports JAX, so import it once the command line has been read."""

from zoo.config import DType
from zoo.data.tokenizer import Tokenizer, load_tokenizer
from zoo.errors import ZooError
from zoo.model import Transformer
from zoo.training.source import Source, open_source


def open_with_tokenizer(model: str, tokenizer: str | None) -> tuple[Source, Tokenizer]:
    """It reads no weights, so that a command can check its input before the wait for them."""
    source = open_source(model)
    opened = load_tokenizer(tokenizer) if tokenizer else source.tokenizer()
    if opened is None:
        raise ZooError(f"{model} has no tokenizer: name one with --tokenizer")
    return source, opened


def load_in(source: Source, dtype: DType | None) -> Transformer:
    dtype = dtype or source.config.dtype
    return source.load(source.config.updated({"dtype": dtype}), dtype)
