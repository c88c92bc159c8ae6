"""Tensor handles, and their exchange with other libraries."""

import math
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from quaver import _native
from quaver._context import Context, context_for
from quaver._names import DTYPES, device_name, dtype_index, parse_device
from quaver.errors import DeviceError, DTypeError

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_DLPACK_DEFAULT_STREAM, _DLPACK_NO_SYNC = 1, -1


class Array(Protocol):
    """Anything that speaks DLPack, such as a NumPy, CuPy, JAX, torch or Quaver tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...


class Tensor:
    """A dtype, shape, strides (in elements) and device over memory. See `asarray` and `zeros`."""

    def __init__(self, handle: object, context: Context | None = None) -> None:
        self._handle = handle
        self._context = context  # on whose stream it was last written
        self._address, dtype, device, self.shape, self.strides, self.read_only = (
            _native.tensor_describe(self)
        )
        self.dtype = DTYPES[dtype]
        self.device = device_name(device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to(self, device: str | None = None, dtype: object = None) -> "Tensor":
        """A packed copy, on another device or in another float type if those are given."""
        return zeros(self.shape, dtype or self.dtype, device or self.device).copy_from(self)

    def copy_from(self, source: Array) -> "Tensor":
        """Overwrites the tensor with `source`, from any device; float types convert."""
        tensor = asarray(source)
        self._context = context_for(tensor.device if self._on_host else self.device)
        _native.ops["tensor_copy"](self._context, tensor, self)
        return self

    def numpy(self) -> NDArray[Any]:
        """A NumPy view of host memory, or a copy of a GPU's. bfloat16 needs ml_dtypes."""
        if not self._on_host:
            return self.to("cpu").numpy()
        if self._context:
            self._context.synchronize()
        dtype = np.dtype(_bfloat16() if self.dtype == "bfloat16" else self.dtype)
        if self.size == 0:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self._address, self.read_only),
            "typestr": f"u{dtype.itemsize}",
            "shape": self.shape,
            "strides": tuple(stride * dtype.itemsize for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).view(dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and not self._on_host:
            raise DeviceError(f"NumPy can't view memory on {self.device} without a copy")
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU if self._on_host else _DLPACK_CUDA, parse_device(self.device)[1]

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the tensor is on {self.device}; move it with .to(device) first")
        tensor = self.to() if copy else self
        versioned = max_version is not None and max_version[0] >= 1
        if tensor.read_only and not versioned:
            raise BufferError("a read-only tensor can be exported only by DLPack 1.0 or later")
        context = tensor._context
        if context and stream != _DLPACK_NO_SYNC:
            same_stream = (stream or _DLPACK_DEFAULT_STREAM) == _dlpack_stream(context)
            if tensor._on_host or not same_stream:
                context.synchronize()
        return _native.tensor_export(tensor, versioned)

    def __repr__(self) -> str:
        return f"quaver.Tensor(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    @property
    def _on_host(self) -> bool:
        return not self.device.startswith("cuda")


def _bfloat16() -> Any:
    try:
        import ml_dtypes
    except ImportError:
        raise DTypeError(
            "NumPy has no bfloat16: install ml_dtypes, or convert with .to(dtype='float32')"
        ) from None
    return ml_dtypes.bfloat16


def _dlpack_stream(context: Context) -> int:
    return context.stream or _DLPACK_DEFAULT_STREAM


def asarray(array: Array) -> Tensor:
    """A Tensor over the memory of anything that speaks DLPack, without a copy."""
    if isinstance(array, Tensor):
        return array
    source: Any = array
    if not hasattr(source, "__dlpack__"):
        raise DTypeError(f"expected an array that speaks DLPack, got {type(array).__name__}")
    holds_bf16 = isinstance(source, np.ndarray) and source.dtype.name == "bfloat16"
    if holds_bf16:
        source = source.view(np.uint16)
    kind, index = source.__dlpack_device__()
    context = context_for(f"cuda:{index}") if kind == _DLPACK_CUDA else None
    stream = _dlpack_stream(context) if context else None
    try:
        capsule = source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = source.__dlpack__(stream=stream)
    return Tensor(_native.tensor_import(capsule, holds_bf16), context)


def zeros(shape: Sequence[int], dtype: object = "float32", device: str = "auto") -> Tensor:
    """A new packed tensor on "cpu", "pinned", "cuda:N", or "auto" for the context's device."""
    place = parse_device(device)
    context = context_for("cuda" if device == "pinned" else device)
    sizes = tuple(map(operator.index, shape))
    return Tensor(_native.tensor_create(context, place, dtype_index(dtype), sizes), context)
