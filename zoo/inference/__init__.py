"""Using a trained model: generation with a key-value cache, and scoring."""

from zoo.inference.generation import generate, stream, stream_text
from zoo.inference.scoring import Score, score

__all__ = ["Score", "generate", "score", "stream", "stream_text"]
