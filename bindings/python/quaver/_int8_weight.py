"""The handle of a quantized weight."""

from typing import Never, Self

from quaver import _native
from quaver._context import context_for
from quaver._names import device_name
from quaver._tensor import Array, Tensor, asarray, zeros
from quaver.errors import DTypeError


class Int8Weight:
    """An immutable [N, K] matrix of int8 codes with a scale a row: W = codes * scale / 127.

    Threads may share one.
    """

    shape: tuple[int, int]
    device: str
    nbytes: int  # of codes and scales
    _handle: object

    def __init__(self, *arguments: Never) -> None:
        raise DTypeError("make an Int8Weight with Int8Weight.quantize or Int8Weight.borrow")

    @classmethod
    def _adopt(cls, handle: object) -> Self:
        self = object.__new__(cls)
        self._handle = handle
        self.shape, device, self.nbytes = _native.weight_describe(self)
        self.device = device_name(device)
        return self

    @classmethod
    def quantize(cls, matrix: Array) -> Self:
        """Quantizes a float matrix into memory of the weight's own, on the same device."""
        tensor = asarray(matrix)
        return cls._adopt(_native.weight_quantize(context_for(tensor.device), tensor))

    @classmethod
    def borrow(cls, codes: Array, scales: Array) -> Self:
        """A weight over int8 codes [N, K] and float32 scales [N], without a copy."""
        return cls._adopt(_native.weight_borrow(asarray(codes), asarray(scales)))

    def export(self) -> tuple[Tensor, Tensor]:
        """Copies of the row-major codes and the scales."""
        codes = zeros(self.shape, "int8", self.device)
        scales = zeros(self.shape[:1], "float32", self.device)
        _native.ops["int8_weight_export"](context_for(self.device), self, codes, scales)
        return codes, scales

    def dequantize(self, dtype: object = "float32") -> Tensor:
        """The float matrix that the weight stands for."""
        matrix = zeros(self.shape, dtype, self.device)
        _native.ops["int8_weight_dequantize"](context_for(self.device), self, matrix)
        return matrix

    def __repr__(self) -> str:
        return f"quaver.Int8Weight(shape={self.shape}, device={self.device!r})"
