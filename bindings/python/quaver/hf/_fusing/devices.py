"""Where blocks and the loss are fused, and moving small tensors there and back without waiting."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from quaver._context import Context
from quaver.errors import UnavailableError
from quaver.hf._fusing.operands import NotFusedError

_STAGED_BYTES = 1 << 16  # CUDA copies so much ordinary memory to a GPU without waiting for it


@functools.cache
def _why_unusable(gpu: int) -> str:
    try:
        Context(f"cuda:{gpu}")
    except UnavailableError as error:
        return str(error)
    return ""


def check_device(tensor: Tensor) -> None:
    if tensor.is_cpu:
        return
    if not tensor.is_cuda or torch.version.hip:
        raise NotFusedError(f"it is on {tensor.device.type}; only CPUs and CUDA have fused kernels")
    if torch.cuda.is_current_stream_capturing():  # the host can't read masks and labels then
        raise NotFusedError("a CUDA graph is being captured")
    if reason := _why_unusable(tensor.get_device()):
        raise NotFusedError(reason)


def upload(host: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and host.nbytes > _STAGED_BYTES:
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """The result gives the copy, and waits only for the work that was queued before it."""
    if not tensor.is_cuda:
        return lambda: tensor
    host = tensor.to("cpu", non_blocking=True)
    arrival = torch.cuda.current_stream(tensor.device).record_event()

    def finish() -> Tensor:
        arrival.synchronize()
        return host

    return finish
