"""`python -m zoo.generate --model SOURCE --prompt TEXT`"""

from dataclasses import dataclass, fields

from zoo.cli.errors import command
from zoo.cli.parse import parse
from zoo.cli.process import prepare_process
from zoo.config import DType
from zoo.config.sampling import SamplingConfig


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(SamplingConfig):
    """Print a model's continuation of a prompt, as it comes."""

    model: str
    """A run folder, a Hugging Face folder or a hub id."""
    prompt: str
    """The text to continue."""
    chat: bool = False
    """Put the prompt in the model's chat template, as a user's message."""
    dtype: DType | None = None
    """The format of weights and activations; null is a run's own, and float32 for a Hugging Face model."""
    tokenizer: str | None = None
    """bytes, a tokenizer.json or a hub id; null is the model's own."""


@command
def main() -> None:
    config, _ = parse(GenerateConfig)
    prepare_process()
    from zoo.cli.model import load_in, open_with_tokenizer
    from zoo.inference.generation import checked_prompt, stream_text

    source, tokenizer = open_with_tokenizer(config.model, config.tokenizer)
    stated = source.generation.get("eos_token_id", tokenizer.eos_id)
    stop_ids = stated if isinstance(stated, list) else [stated]
    if config.chat:
        ids = tokenizer.encode_chat([{"role": "user", "content": config.prompt}])
        stop_ids = [*stop_ids, tokenizer.eos_id]  # templates close a reply with it
    else:
        ids = tokenizer.encode(config.prompt)
    ids = checked_prompt(ids or [tokenizer.eos_id], source.config)

    sampling = {field.name: getattr(config, field.name) for field in fields(SamplingConfig)}
    for text in stream_text(load_in(source, config.dtype), tokenizer, ids, stop_ids=stop_ids, **sampling):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
