"""The tensors of safetensors files, read lazily and dequantised."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from zoo.errors import ZooError

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_DTYPES = _FLOATS | {"F8_E4M3": jnp.float8_e4m3fn, "U8": np.uint8}
# MXFP4 (OCP Microscaling Formats 1.0): 32 E2M1 values, two to a byte and low half first, share a power of two.
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)


class _Entry(NamedTuple):
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def mapped(self) -> np.ndarray:
        # One mapping per read: its pages stop counting against this process as soon as it is dropped.
        return np.asarray(np.memmap(self.file, np.dtype(_DTYPES[self.dtype]), "r", self.offset, self.shape))


def check_quantization(quantization: Any) -> None:
    """Refuse a `quantization_config` that `Tensors` cannot undo."""
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    if quantization and method != "mxfp4" and not (method == "fp8" and _fp8_block(quantization)):
        raise ZooError(
            f"the quantisation {method!r} is not implemented, only mxfp4 and fp8 with a weight_block_size: "
            "use the unquantised checkpoint"
        )


def _fp8_block(quantization: Any) -> list[int] | None:
    return quantization.get("weight_block_size") if isinstance(quantization, dict) else None


class Tensors:
    """A checkpoint's tensors, under the names and shapes that they have when not quantised."""

    def __init__(self, files: Iterable[Path], quantization: Any) -> None:
        self._block = _fp8_block(quantization) or []
        self._entries: dict[str, _Entry] = {}
        for file in files:
            entries = _read_header(file)
            if repeated := entries.keys() & self._entries.keys():
                raise ZooError(f"the tensor {min(repeated)} is in two files: download the checkpoint again")
            self._entries |= entries
        self._scales: dict[str, _Entry] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name in list(self._entries):
            self._pair_with_scales(name)
        for name, entry in self._entries.items():
            self.shapes.setdefault(name, entry.shape)

    def _pair_with_scales(self, name: str) -> None:
        entry, stem = self._entries.get(name), name.removesuffix("_blocks")
        if entry is None:
            return
        if entry.dtype == "U8" and entry.shape[3:] == (16,) and f"{stem}_scales" in self._entries:
            self._entries[stem], scales = self._entries.pop(name), self._entries.pop(f"{stem}_scales")
            self.shapes[stem] = (entry.shape[0], 32 * entry.shape[2], entry.shape[1])
            fits = scales.dtype == "U8" and scales.shape == entry.shape[:3]
        elif entry.dtype == "F8_E4M3" and len(self._block) == 2 and f"{name}_scale_inv" in self._entries:
            scales = self._entries.pop(f"{name}_scale_inv")
            blocks = (math.ceil(size / block) for size, block in zip(entry.shape[-2:], self._block, strict=False))
            fits = scales.dtype in _FLOATS and scales.shape == (*entry.shape[:-2], *blocks)
        else:
            return
        if not fits:
            raise ZooError(f"the scales of {name} do not fit it: use the unquantised checkpoint")
        self._scales[stem] = scales

    def check_readable(self, name: str) -> None:
        dtype = self._entries[name].dtype
        if dtype not in _FLOATS and name not in self._scales:
            raise ZooError(f"the tensor {name} is {dtype}, with no scales to undo that: use the unquantised checkpoint")

    def fits_bfloat16(self, name: str) -> bool:
        return self._entries[name].dtype in ("BF16", "U8")

    def read(self, name: str, expert: int | None = None) -> np.ndarray:
        """A tensor, or one index of its first axis. Only the pages that are used get read, unless it is quantised."""
        entry, index = self._entries[name], ... if expert is None else expert
        values = entry.mapped()[index]
        if name not in self._scales:
            return values
        scales = self._scales[name].mapped()[index]
        if entry.dtype == "U8":
            values = np.ldexp(_E2M1_PAIRS[values], scales.astype(np.int32)[..., None, None] - 127)
            return values.reshape(*scales.shape[:-1], -1).swapaxes(-1, -2)
        scales = scales.astype(np.float32).repeat(self._block[0], -2).repeat(self._block[1], -1)
        return values.astype(np.float32) * scales[..., : values.shape[-2], : values.shape[-1]]


def _read_header(file: Path) -> dict[str, _Entry]:
    """The library checks the file. It has no views, nor FP8 for NumPy, so the offsets are read here."""
    try:
        with safetensors.safe_open(file, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ZooError(f"{file.name} is truncated or damaged ({error}): delete it and download it again") from error
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    return {
        name: _Entry(file, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
    }
