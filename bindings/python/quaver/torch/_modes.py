"""Which of torch's modes a call runs under: compiling, tracing, autocast and autograd."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

from quaver.errors import ArgumentError

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """torch.compiler.disable, without importing the compiler before it is used."""
    disabled = _disable_dynamo(function)

    def call(*arguments: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*arguments)

    return cast(_Function, call)


_is_jit_tracing = torch._C._is_tracing
_in_func_transform = torch._C._are_functorch_transforms_active
_dispatch_mode_count = torch._C._len_torch_dispatch_stack
_NO_TRANSFORMS = "Quaver's ops don't run under vmap or torch.func's other transforms"
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())


def is_recorded() -> bool:
    """Whether a tracer needs to see Quaver's ops. One that would silently miss them is refused."""
    if _is_jit_tracing():
        raise ArgumentError("torch.jit.trace can't record Quaver's ops")
    if forward_ad._current_level >= 0:
        raise ArgumentError("Quaver's ops have no forward-mode derivative")
    if _in_func_transform():
        raise ArgumentError(_NO_TRANSFORMS)
    return bool(_dispatch_mode_count()) and any(map(torch._C._get_dispatch_mode, _TRACING_MODES))


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """A product's operands as autocast would cast them."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(each.to(dtype) if each.is_floating_point() else each for each in tensors)


def narrowed(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """float32 in a 16-bit `dtype`, which a GPU multiplies far faster. Autocast comes first."""
    if dtype is None or x.dtype != torch.float32 or not x.is_cuda:
        return x
    return x if torch.is_autocast_enabled("cuda") else x.to(dtype)


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        if _in_func_transform():
            raise ArgumentError(_NO_TRANSFORMS)
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False
