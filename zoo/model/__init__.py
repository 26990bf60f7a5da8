"""The one decoder-only transformer."""

from zoo.model.transformer import Transformer

__all__ = ["Transformer"]
