"""What one step of training or evaluation reads."""

from typing import Any, NamedTuple

from jaxtyping import Bool, Int32


class Batch(NamedTuple):
    """Rows of packed documents: NumPy arrays on the host, JAX arrays under `jit`."""

    tokens: Int32[Any, "*leading B S"]
    targets: Int32[Any, "*leading B S"]
    """The next token."""
    counted: Bool[Any, "*leading B S"]
    """Whether the target counts in the loss: not padding, another document, or a chat's prompt."""
    segments: Int32[Any, "*leading B S"]
    """The document's number within its row, from 1; 0 is padding. Attention stays within a segment."""
