"""Packed documents on the libraries' flash kernels: cuDNN for a GPU, and splash attention for a TPU.

Both take each query's document as the position where it starts, and a window that is known when tracing.
"""

import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from zoo.kernels.flash.portable import pad_length

LENGTH_MULTIPLE = 128
# Far below any real logit, and small enough that float32 still tells one multiple of it from the next.
_OTHER_DOCUMENT = -(2.0**16)


def cudnn_attention(
    q: Float[Array, "B S heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads Dv"],
    starts: Int[Array, "B S"],
    sinks: None,
    window: int | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Float[Array, "B S heads Dv"]:
    """Plain causal attention, with the document mask folded into a few more columns of the queries and keys.

    cuDNN's own packed layout needs a bound on the documents in a row, and its memory grows with that bound.
    """
    length, value_dim = v.shape[1], v.shape[3]
    # A query holds its document's code and a key the complement of its own. Within a document every added term is
    # exactly zero, and across two at least one is not.
    codes = jnp.asarray(_codes(length))[starts][:, :, None]
    width = 16 * math.ceil(max(q.shape[3] + codes.shape[3], value_dim) / 16)

    def widened(array: Array, more: Array) -> Array:
        more = jnp.broadcast_to(more.astype(array.dtype), (*array.shape[:3], more.shape[3]))
        array = pad_length(jnp.concatenate([array, more], axis=3), LENGTH_MULTIPLE)
        return jnp.pad(array, [(0, 0)] * 3 + [(0, width - array.shape[3])])

    out = jax.nn.dot_product_attention(
        widened(q, jnp.where(codes, _OTHER_DOCUMENT, 0)),
        widened(k, ~codes),
        widened(v, codes[..., :0]),
        scale=1.0,
        is_causal=True,
        local_window_size=None if window is None else (window - 1, 0),
        implementation=implementation,
    )
    return out[:, :length, :, :value_dim]


def _codes(count: int) -> Bool[np.ndarray, "count width"]:
    """Distinct rows with half of their bits set, so that none contains another. 16 bits give 12,870 of them."""
    half = next(half for half in itertools.count(1) if math.comb(2 * half, half) >= count)
    chosen = np.array(list(itertools.islice(itertools.combinations(range(2 * half), half), count)))
    return np.eye(2 * half, dtype=bool)[chosen].max(1)


def splash_attention(
    q: Float[Array, "B S heads D"],
    k: Float[Array, "B S kv_heads D"],
    v: Float[Array, "B S kv_heads Dv"],
    starts: Int[Array, "B S"],
    sinks: Float[Array, " heads"] | None,
    window: int | None,
    interpret: bool = False,
) -> Float[Array, "B S heads Dv"]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # slow to import, and only for a TPU

    length, heads = q.shape[1:3]
    q, k, v, starts = (pad_length(array, LENGTH_MULTIPLE) for array in (q, k, v, starts))
    shape, block = (q.shape[1], q.shape[1]), math.gcd(q.shape[1], 512)
    mask = splash.CausalMask(shape) if window is None else splash.LocalMask(shape, (window - 1, 0), offset=0)
    sizes = splash.BlockSizes(block, block, block, block, block, block, block, block)  # forward, dkv and dq alike
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=sizes, interpret=interpret
    )
    sinks = None if sinks is None else sinks.astype(q.dtype)  # the kernel returns their gradient in that dtype

    def row(q: Array, k: Array, v: Array, starts: Array) -> Array:
        out = kernel(*(array.swapaxes(0, 1) for array in (q, k, v)), splash.SegmentIds(starts, starts), sinks)
        return jnp.asarray(out).swapaxes(0, 1)

    return jax.vmap(row)(q, k, v, starts)[:, :length]
