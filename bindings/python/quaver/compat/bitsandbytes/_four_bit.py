"""bitsandbytes' 4-bit functions: its packed data and QuantState, as Quaver's weights."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from quaver._formats import WeightSpec
from quaver._names import choice_index, dtype_name
from quaver.compat.bitsandbytes._blockwise import QuantState, deliver, dequantize_blockwise
from quaver.errors import ArgumentError, ShapeError
from quaver.torch._layers.traceable import quantized_linear
from quaver.torch._modes import autocast
from quaver.torch._weights.formats import KERNEL_FLOATS, Form, Weight, new_form
from quaver.torch._weights.packed_entries import table_of
from quaver.torch._weights.storage import quantize
from quaver.torch._weights.traced import decode

NESTED_BLOCK_SIZE = 256


def form_for(quant_type: str, blocksize: int | None, nested: bool | None) -> Form:
    choice_index("quant_type", quant_type, ("fp4", "nf4"))
    if blocksize == 0:  # which Quaver takes for the default
        raise ArgumentError("blocksize is 0; it must be a power of two from 32 to 4096")
    return new_form(quant_type, blocksize or 0, bool(nested))


def _matrix_shape(shape: Any) -> tuple[int, int]:
    """Blocks run across rows, so a tensor of any rank is a matrix over its last dimension."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(_matrix_shape(tensor.shape))


def bytes_of(data: Tensor) -> Tensor:
    return data.detach().reshape(-1).view(torch.uint8).view(-1, 1)


def weight_of(data: Tensor, state: Any) -> Weight:
    """Shares their memory. `state` may be bitsandbytes' own."""
    parts = [state.absmax]
    if state.state2 is not None and state.state2.blocksize == NESTED_BLOCK_SIZE:
        parts += [state.state2.absmax, state.offset]
    elif state.state2 is not None:
        parts = [dequantize_blockwise(state.absmax, state.state2) + state.offset]
    coding = state.blocksize, len(parts) > 1, dtype_name(state.dtype)
    return (state.quant_type, *_matrix_shape(state.shape), *coding), data, *parts


def state_of(weight: Weight, shape: Any = None) -> QuantState:
    form, _, scales, *nested = weight
    spec, device = WeightSpec(*form), scales.device
    shape = torch.Size(form[1:3] if shape is None else shape)
    table, dtype = table_of(spec.format, device), getattr(torch, spec.dtype)
    state = QuantState(scales, shape, table, spec.block_size, spec.format, dtype)
    if nested:
        inner_scales, state.offset = nested
        inner = table_of(None, device), NESTED_BLOCK_SIZE, None, torch.float32
        state.state2 = QuantState(inner_scales, None, *inner)
    return state


def in_storage(codes: Tensor, storage: torch.dtype) -> Tensor:
    """The same bytes as a column of another dtype."""
    if codes.numel() % storage.itemsize:
        raise ShapeError(
            f"the codes are {codes.numel()} bytes, which quant_storage={storage} can't hold"
        )
    return codes.view(-1).view(storage).view(-1, 1)


def get_4bit_type(typename: str, device: Any = None, blocksize: int = 64) -> Tensor:
    """What the 16 codes of "nf4" or "fp4" stand for."""
    choice_index("typename", typename, ("fp4", "nf4"))
    return table_of(typename, torch.get_default_device() if device is None else device)


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """Packed codes [bytes / itemsize, 1], and their state. `out` and `absmax` receive them."""
    form = form_for(quant_type, blocksize, compress_statistics)
    choice_index("A.dtype", A.dtype, KERNEL_FLOATS)
    weight = quantize(form, as_matrix(A))
    state = state_of(weight, A.shape)
    state.absmax = deliver(state.absmax, absmax)
    return deliver(in_storage(weight[1], quant_storage), out), state


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str = "fp4",
) -> Tensor:
    """Decodes by `quant_state`, or by `absmax` into `out`. Transposed codes give the transpose."""
    if quant_state is None:
        if absmax is None or out is None:
            raise ArgumentError(
                "dequantize_4bit requires both absmax and out without a quant_state"
            )
        size = form_for(quant_type, blocksize, False)[3]
        quant_state = QuantState(absmax, out.shape, None, size, quant_type, out.dtype)
    state: Any = quant_state
    values = decode(_checked_weight(A, state), dtype=state.dtype).view(state.shape)
    values = deliver(values, out)
    return values.t() if A.ndim == 2 and len(A) == 1 < A.numel() else values


def _checked_weight(data: Tensor, state: Any) -> Weight:
    choice_index("quant_type", state.quant_type, ("fp4", "nf4"))
    choice_index("the state's dtype", state.dtype, KERNEL_FLOATS)
    return weight_of(bytes_of(data), state)


def quantize_fp4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` in FP4."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "fp4", quant_storage)


def quantize_nf4(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """`quantize_4bit` in NF4."""
    return quantize_4bit(A, absmax, out, blocksize, compress_statistics, "nf4", quant_storage)


def dequantize_fp4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    """`dequantize_4bit` in FP4."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "fp4")


def dequantize_nf4(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
) -> Tensor:
    """`dequantize_4bit` in NF4."""
    return dequantize_4bit(A, quant_state, absmax, out, blocksize, "nf4")


def matmul_4bit(
    A: Tensor,
    B: Tensor,
    quant_state: QuantState,
    out: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A @ W.T + bias, differentiable in A and bias. B is W's codes, transposed or not."""
    shape = getattr(quant_state, "shape", None)
    if shape is None or len(shape) != 2:
        raise ArgumentError(
            f"quant_state is required, with a 2D shape [N, K]; its shape is {shape}"
        )
    if A.shape[-1] == shape[0] != shape[1]:
        if not torch.compiler.is_compiling():
            warnings.warn(
                "matmul_4bit: the weight was quantized from a [K, N] tensor; quantize it as [N, K]",
                DeprecationWarning,
                stacklevel=2,
            )
        matrix = dequantize_4bit(B.reshape(-1, 1), quant_state).to(A.dtype)
        return deliver(torch.nn.functional.linear(A, matrix.T, bias), out)
    options = None, "weight_only", "float", None
    y = quantized_linear(autocast(A)[0], _checked_weight(B, quant_state), bias, *options)
    return deliver(y, out)


def gemv_4bit(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    transposed_A: bool = False,
    transposed_B: bool = False,
    state: Any = None,
) -> Tensor:
    """`matmul_4bit`, for any number of rows. As in bitsandbytes, the two flags do nothing."""
    return matmul_4bit(A, B, state, out)
