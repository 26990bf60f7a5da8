"""Causal attention within packed documents, by the best kernel for the platform being lowered to."""

from zoo.kernels.flash.dispatch import packed_attention

__all__ = ["packed_attention"]
