"""Lends torch's tensors, streams, allocator and threads to the extension."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

from quaver import _native
from quaver._context import Context
from quaver._names import DTYPES, dtype_index, parse_device
from quaver._ops import Ops
from quaver.errors import ArgumentError, DeviceError, DTypeError
from quaver.torch._library import record_launch

_Function = TypeVar("_Function", bound=Callable[..., Any])

_TORCH_DTYPES = [getattr(torch, name) for name in DTYPES]


def _describe(
    tensor: Tensor, name: str
) -> tuple[int, int, tuple[int, int], tuple[int, ...], tuple[int, ...]]:
    """The slow way to read a tensor: for subclasses, older torch, and saying what is wrong."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise ArgumentError(f"{name} is sparse, nested or lazily negated; it must be dense")
    if not (tensor.is_cpu or tensor.is_cuda) or (tensor.is_cuda and torch.version.hip):
        raise DeviceError(f"{name} is on {tensor.device}; Quaver runs on the CPU and CUDA")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise DTypeError(f"{name} is a {type(tensor).__name__}; it must hold its own values")
    dtype = dtype_index(tensor.dtype, f"the dtype of {name}")
    return tensor.data_ptr(), dtype, parse_device(tensor.device), tensor.shape, tensor.stride()


def _cuda_function(name: str) -> Any:
    return getattr(torch._C, f"_cuda_{name}", None)  # absent from CPU-only builds


_current_gpu = _cuda_function("getDevice")
_allocate_on_current_gpu = _cuda_function("cudaCachingAllocator_raw_alloc")


def _allocate(size: int, gpu: int, stream: int) -> int:
    if gpu == _current_gpu():
        address: int = _allocate_on_current_gpu(size, stream)
        return address
    with torch.cuda.device(gpu):
        return _allocate(size, gpu, stream)


def _thread_count() -> Callable[[], int]:
    if not os.environ.get("QUAVER_NUM_THREADS"):
        return torch.get_num_threads
    cap = Context("cpu").info()["threads"]
    return lambda: min(cap, torch.get_num_threads())


def attach(exchange: object) -> tuple[bool, bool, bool]:
    """Returns whether `exchange` is usable, and torch's OpenMP and C getters were found."""
    return _native.attach_torch(
        Tensor,
        torch.nn.Parameter,
        Tensor(),
        exchange,
        torch._C.__file__,
        _describe,
        _thread_count(),
        _cuda_function("getCurrentRawStream"),
        _allocate,
        _cuda_function("cudaCachingAllocator_raw_delete"),
    )


attach(None if torch.version.hip else getattr(Tensor, "__dlpack_c_exchange_api__", None))


def uncompiled(function: _Function) -> _Function:
    """torch.compiler.disable, without importing the compiler before it is used."""
    disabled = _disable_dynamo(function)

    def call(*arguments: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*arguments)

    return cast(_Function, call)


_is_jit_tracing = torch._C._is_tracing
_dispatch_mode_count = torch._C._len_torch_dispatch_stack
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def is_recorded() -> bool:
    """Whether a tracer needs to see Quaver's ops. One that would silently miss them is refused."""
    if _is_jit_tracing():
        raise ArgumentError("torch.jit.trace can't record Quaver's ops")
    if forward_ad._current_level >= 0:
        raise ArgumentError("Quaver's ops have no forward-mode derivative")
    return bool(_dispatch_mode_count()) and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a matrix product on x's device, if it is on."""
    if not torch._C._is_any_autocast_enabled():
        return None
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """A product's operands as autocast would cast them."""
    dtype = autocast_dtype(tensors[0])
    if dtype is None:
        return tensors
    return tuple(each.to(dtype) if each.is_floating_point() else each for each in tensors)


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


@uncompiled
def _run_op(op: str, arguments: tuple[Any, ...]) -> None:
    if is_recorded():
        record_launch(op, arguments)
    else:
        _native.ops[op](None, *arguments)


class TorchOps(Ops[Tensor, Tensor]):
    def _new(self, like: Tensor, shape: Sequence[int], dtype: Any = None) -> Tensor:
        if not isinstance(like, Tensor):
            raise DTypeError(f"expected a torch.Tensor, got {type(like).__name__}")
        if isinstance(dtype, str):
            dtype = _TORCH_DTYPES[dtype_index(dtype)]
        sizes: Any = shape or [()]  # torch parses separate sizes faster than a sequence
        return like.new_empty(*sizes, dtype=dtype)

    def _new_like(self, like: Tensor | None, wanted: bool = True) -> Tensor | None:
        if wanted and isinstance(like, Tensor) and like.is_contiguous():
            return torch.empty_like(like)
        return super()._new_like(like, wanted)

    def _run(self, op: str, *arguments: Any) -> None:
        if not getattr(arguments[0], "is_meta", False):  # there the outputs' shapes are the result
            _run_op(op, arguments)
