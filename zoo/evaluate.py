"""`python -m zoo.evaluate --model SOURCE --data PATH`"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqdm import tqdm

from zoo.cli.errors import command
from zoo.cli.parse import parse
from zoo.cli.process import prepare_process
from zoo.config import DType
from zoo.config.section import Section

if TYPE_CHECKING:
    from zoo.inference import Score

_SEQ_LEN, _BATCH_TOKENS = 1024, 2048


@dataclass(frozen=True)
class EvaluateConfig(Section):
    """Print a model's loss, perplexity and bits per byte on a text, and each layer's expert load."""

    model: str
    """A run folder, a Hugging Face folder or a hub id."""
    data: str
    """A file, folder or glob of plain text, JSONL or Parquet."""
    text_field: str = "text"
    """The field of a JSONL or Parquet record that holds its text."""
    seq_len: int | None = None
    """The text is scored in pieces this long; null is the model's context, up to 1024."""
    batch_size: int | None = None
    """Pieces scored at once; null is enough for 2048 tokens."""
    dtype: DType | None = None
    """The format of weights and activations; null is a run's own, and float32 for a Hugging Face model."""
    tokenizer: str | None = None
    """bytes, a tokenizer.json or a hub id; null is the model's own."""

    def validate(self) -> None:
        self.require_positive("seq_len", "batch_size")


@command
def main() -> None:
    config, _ = parse(EvaluateConfig)
    prepare_process()
    from zoo.cli.model import load_in, open_with_tokenizer
    from zoo.data.corpus import read_batches
    from zoo.inference import score

    source, tokenizer = open_with_tokenizer(config.model, config.tokenizer)
    context = source.config.max_seq_len
    seq_len = config.seq_len or min(context or _SEQ_LEN, _SEQ_LEN)
    config.require(
        context is None or seq_len <= context, "seq_len", f"set it to the model's context, {context}, or less"
    )
    batch_size = config.batch_size or math.ceil(_BATCH_TOKENS / seq_len)
    vocab_size = source.config.vocab_size or tokenizer.vocab_size
    text = read_batches(config.data, tokenizer, seq_len, batch_size, vocab_size, config.text_field)

    model = load_in(source, config.dtype)
    result = score(model, tqdm(text.batches, total=text.num_batches, unit="batch", leave=False, disable=None))
    print(describe(result, text.num_bytes, model.config.moe_layers))


def describe(result: "Score", num_bytes: int, layers: tuple[int, ...]) -> str:
    lines = [
        f"tokens         {result.tokens}",
        f"loss           {result.loss:.4f}",
        f"perplexity     {math.inf if result.loss > 700 else math.exp(result.loss):.4f}",
        f"bits per byte  {result.nats / math.log(2) / num_bytes:.4f}",
    ]
    if layers:
        lines += ["", "layer  busiest/mean  idle  each expert's load, %"]
    for layer, counts in zip(layers, result.counts, strict=True):
        shares = " ".join(f"{share:4.1f}" for share in 100 * counts / counts.sum())
        lines += [f"{layer:5}  {counts.max() / counts.mean():12.2f}  {(counts == 0).sum():4}  {shares}"]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
