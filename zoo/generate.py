"""`python -m zoo.generate --model SOURCE --prompt TEXT`"""

from dataclasses import dataclass

from zoo.cli.errors import command
from zoo.cli.parse import parse
from zoo.cli.process import prepare_process
from zoo.config import DType
from zoo.config.section import Section


@dataclass(frozen=True)
class GenerateConfig(Section):
    """Print a model's continuation of a prompt, as it comes."""

    model: str
    """A run folder, a Hugging Face folder or a hub id."""
    prompt: str
    """The text to continue."""
    chat: bool = False
    """Put the prompt in the model's chat template, as a user's message."""
    max_new_tokens: int = 128
    """The most tokens to add."""
    temperature: float = 0.0
    """Divides the logits before sampling; 0 always takes the likeliest token."""
    top_k: int | None = None
    """Sample from this many of the likeliest tokens; null is all."""
    top_p: float = 1.0
    """Sample from the fewest likeliest tokens that hold this much of the probability."""
    seed: int = 0
    """The same seed gives the same sample."""
    dtype: DType | None = None
    """The format of weights and activations; null is the model's own."""
    tokenizer: str | None = None
    """bytes, a tokenizer.json or a hub id; null is the model's own."""

    def validate(self) -> None:
        self.require_non_negative("max_new_tokens", "temperature", "seed")
        self.require_positive("top_k")
        self.require(0 < self.top_p <= 1, "top_p", "set it above 0, and to 1 at most")


@command
def main() -> None:
    config, _ = parse(GenerateConfig)
    prepare_process()
    from zoo.data.tokenizer import load_tokenizer
    from zoo.errors import ZooError
    from zoo.inference.generation import check_prompt, stream_text
    from zoo.training.source import open_source

    source = open_source(config.model)
    tokenizer = load_tokenizer(config.tokenizer) if config.tokenizer else source.tokenizer()
    if tokenizer is None:
        raise ZooError(f"{config.model} has no tokenizer: name one with --tokenizer")
    if config.chat:
        ids = tokenizer.encode_chat([{"role": "user", "content": config.prompt}])
    else:
        ids = tokenizer.encode(config.prompt)
    check_prompt(ids or [tokenizer.eos_id], source.config)  # before the wait for the weights
    stop_ids = source.generation.get("eos_token_id")
    stop_ids = stop_ids if isinstance(stop_ids, list) else [tokenizer.eos_id if stop_ids is None else stop_ids]

    dtype = config.dtype or source.config.dtype
    model = source.load(source.config.updated({"dtype": dtype}), dtype)
    options = {name: getattr(config, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "seed")}
    for text in stream_text(model, tokenizer, ids, stop_ids=stop_ids, **options):
        print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
