"""The parts behind a `QuantizedWeight`, in plain tensors."""

import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quaver._formats import WeightSpec
from quaver.errors import DTypeError, ShapeError
from quaver.torch import functional as ops
from quaver.torch._weights.formats import (
    BITSANDBYTES_FORMAT,
    KERNEL_FLOATS,
    Form,
    Weight,
    coding_options,
    fitted,
    format_of,
    is_bitsandbytes,
)
from quaver.torch._weights.saved_codes import SavedCodes
from quaver.torch._weights.scales import plain_scales, remember_write

_FLOAT_NOISE = 2**-21  # a few units of float32's last place
_ALL = slice(None)


class Storage:
    """A whole matrix in one of the formats.

    Attributes:
        weight: the form and the parts, as the ops take them.
        dtype: what a `QuantizedWeight` over it reports.
        lacks: names what a loader has yet to bring.
        draws: counts the writes, to seed their rounding. Each layer of a model starts elsewhere.
        source: gives the storage that this is a copy of, so that an error can name its layer.
    """

    def __init__(self, form: Form, codes: Tensor, *rest: Any, draws: int = 0) -> None:
        self.form, self.format, self.draws = form, format_of(form), draws
        self.is_packed = not isinstance(form, str)
        if not self.is_packed and codes.ndim != 2:
            raise ShapeError(f"the codes have shape {tuple(codes.shape)}; they must be a matrix")
        self.spec = WeightSpec(*form) if self.is_packed else WeightSpec(form, *codes.shape)
        self.shape = self.spec.out_features, self.spec.in_features
        self.lacks = "scales" if rest[0] is None else None
        if self.lacks:
            rest = (codes.new_full(codes.shape[:1], torch.nan, dtype=torch.float32),)
        if type(codes) in (nn.Parameter, SavedCodes):
            codes = codes.detach().as_subclass(Tensor)
        self.parts = _checked_parts(self.spec, codes.contiguous(), *rest)
        self.weight: Weight = form, *self.parts
        self.codes, self.scales = self.parts[:2]
        self.float_dtype: torch.dtype = getattr(torch, self.spec.dtype)
        self.dtype = self.float_dtype if self.is_packed else self.codes.dtype
        self.source: Callable[[], Storage | None] = weakref.ref(self)

    @functools.cached_property
    def grid(self) -> Tensor:
        """A tensor of the matrix's shape, on which views are worked out."""
        if not self.is_packed:
            return self.codes
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            return torch.empty(self.shape, dtype=torch.int8, device="meta")

    @functools.cached_property
    def saved_codes(self) -> Tensor:
        """Always the same tensor, by which a save finds the layers that share it."""
        codes = as_saved(self.format, self.codes)
        return Tensor._make_subclass(SavedCodes, codes) if type(codes) is Tensor else codes

    @functools.cached_property
    def saved_layout(self) -> Tensor | None:
        """The same for bitsandbytes' `weight_format`."""
        has_one = self.format == BITSANDBYTES_FORMAT
        return self.codes.new_zeros((), dtype=torch.uint8) if has_one else None

    def map(self, move: Callable[[Tensor], Tensor]) -> "Storage":
        """With each part moved or copied. A cast changes only the dtype that is reported."""
        form = self.form
        if self.is_packed:
            form = fitted(form, self.shape, move(self.codes.new_empty(0, dtype=self.dtype)).dtype)
        moved = Storage(form, *(uncast(move, part) for part in self.parts), draws=self.draws)
        moved.lacks, moved.source = self.lacks, weakref.ref(self)
        return moved

    def has_layout_of(self, other: "Storage") -> bool:
        return self.spec == other.spec._replace(dtype=self.spec.dtype)

    def decode(self, rows: slice, dtype: torch.dtype) -> Tensor:
        if not self.is_packed:
            return dequantize(self._part_of(rows), dtype)
        first, stop, _ = rows.indices(self.shape[0])
        indices = torch.arange(first, stop, dtype=torch.int32, device=self.codes.device)
        return dequantize(self.weight, dtype, indices)

    def encode(self, rows: slice, values: Tensor) -> None:
        """Every change of the values comes through here, and is kept on average.

        What is only float32's noise is no change: averaging a weight with itself would otherwise
        make its scales wander.
        """
        if self.codes.is_meta:
            return
        values = values.detach().float()
        if self.is_packed:  # its blocks may run across rows, so all of them are encoded
            whole = self.decode(_ALL, torch.float32)
            if torch.allclose(values, whole[rows], rtol=_FLOAT_NOISE, atol=0):
                return
            whole[rows] = values
            values, rows = whole, _ALL
        previous = self._part_of(rows)
        _, *parts = quantize(self.form, values, previous=previous, seed=self._next_seed(rows))
        if not self.is_packed:
            is_noise = torch.isclose(parts[1], previous[2], rtol=_FLOAT_NOISE, atol=0)
            parts[1] = torch.where(is_noise, previous[2], parts[1])
        self._store(rows, *parts)

    def copy_(self, source: "Storage") -> None:
        self._store(_ALL, *source.parts)
        self.lacks = source.lacks

    def _part_of(self, rows: slice) -> Weight:
        return self.weight if rows == _ALL else (self.form, *(part[rows] for part in self.parts))

    def _store(self, rows: slice, *parts: Tensor) -> None:
        for own, part in zip(self._part_of(rows)[1:], parts, strict=True):
            own.copy_(part)
        if not self.is_packed:
            remember_write(self.codes, self.scales)

    def _next_seed(self, rows: slice) -> int:
        """The contents count too: `draws` starts again in a run resumed from a checkpoint."""
        self.draws += 1
        contents = self.scales[rows].cpu().numpy().tobytes()
        position = f"{self.draws} {rows.start} {int(self.codes[rows][:1].sum())}"
        return zlib.crc32(position.encode()) << 32 | zlib.crc32(contents)


def _checked_parts(spec: WeightSpec, *parts: Tensor) -> tuple[Tensor, ...]:
    """On the codes' device. A float part may come in any float dtype."""
    checked = []
    for (info, shape), part in zip(spec.parts(), parts, strict=True):
        name, dtype = info.key or info.name, getattr(torch, info.dtype)
        if part.dtype != dtype and not (part.is_floating_point() and dtype.is_floating_point):
            raise DTypeError(f"{name} is {part.dtype}; it must be {info.dtype}")
        if part.shape != tuple(shape):
            raise ShapeError(f"{name} has shape {tuple(part.shape)}; it must be {tuple(shape)}")
        checked.append(plain_scales(part).to(parts[0].device, dtype))
    return tuple(checked)


def quantize(form: Form, matrix: Tensor, **options: Any) -> Weight:
    """With the nearest codes, unless `weight_quantize`'s options say otherwise."""
    matrix = matrix.detach()
    matrix = matrix.float() if matrix.dtype == torch.float64 else matrix
    if isinstance(form, str):
        return form, *ops.weight_quantize(matrix, format_of(form), **options)
    parts = ops.weight_quantize(matrix, **coding_options(form), **options)
    return fitted(form, matrix.shape, matrix.dtype), *parts


def freeze(form: Form, matrix: Tensor) -> Weight:
    """The weight that takes a float matrix's place for good."""
    return quantize(form, matrix, keep_small_changes=True)


def dequantize(weight: Weight, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """All of the matrix, or the rows with these int32 indices."""
    computed = dtype if dtype in KERNEL_FLOATS else torch.float32
    if rows is None:
        return ops.weight_dequantize(weight, dtype=computed).to(dtype)
    return ops.weight_embedding(weight, rows, dtype=computed).to(dtype)


def as_saved(format: str, codes: Tensor) -> Tensor:
    """Codes that aren't bitsandbytes' are saved as [N, K, 1], as in Quaver's files. So a loader
    that doesn't know the format fails on their shape, and can't take them for something else."""
    return codes if is_bitsandbytes(format) else codes.unsqueeze(-1)


def uncast(move: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """move(tensor), but in the tensor's own dtype."""
    result = move(tensor)
    return result if result.dtype == tensor.dtype else tensor.to(result.device)
