"""An optimizer's 8-bit moments, to and from floats."""

import math

import numpy as np

from quaver import _native
from quaver._context import context_for
from quaver._tensor import Array, Tensor, asarray, zeros


def decode_moment(
    codes: Array, scales: Array, *, second: bool = False, block_size: int = 256
) -> Tensor:
    """The float32 values that a step reads from a moment's codes and scales, in host memory."""
    codes = asarray(codes)
    values = zeros(codes.shape, "float32", "cpu")
    parts = values, codes, asarray(scales)
    _native.moment_convert(context_for("cpu"), False, *parts, second, block_size)
    return values


def encode_moment(
    values: Array, *, second: bool = False, block_size: int = 256
) -> tuple[Tensor, Tensor]:
    """The nearest codes and the scales of a float32 moment in host memory, as a step stores it."""
    values = asarray(values)
    blocks = -(-math.prod(values.shape) // max(block_size, 1))
    codes, scales = zeros(values.shape, "uint8", "cpu"), zeros([blocks], "float32", "cpu")
    _native.moment_convert(context_for("cpu"), True, values, codes, scales, second, block_size)
    return codes, scales


def wide_book() -> Tensor:
    """The 256 ascending entries by which a step stores a second moment."""
    return decode_moment(np.arange(256, dtype=np.uint8), np.full(1, -1, np.float32), second=True)
