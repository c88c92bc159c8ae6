"""Contexts, and the choice of one for a call."""

import threading
from typing import Self, TypedDict

from quaver import _native
from quaver._cublaslt import prepare_cublaslt
from quaver._names import device_name, parse_device


class Info(TypedDict):
    """What a context runs on."""

    version: str
    device: str
    cpu_tier: str
    threads: int
    cuda_arch: int  # the capability whose kernels are used; 0 without a GPU
    cuda: str  # the GPU in use, or why none is


class Context:
    """The device, stream and threads that ops use inside `with context:`.

    Outside such a block each thread has a default context for each device, on the default stream.
    Threads that share a context take turns.

    Args:
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if one is usable.
        stream: the address of a cudaStream_t, which must outlive the context and its tensors.
        threads: the most CPU threads to use; 0 means all that the process may.
        cpu_tier: use no CPU tier past this one.
        cuda_arch: use no feature past this compute capability, such as 75.
    """

    device: str
    stream: int

    def __init__(
        self,
        device: str = "auto",
        *,
        stream: int = 0,
        threads: int = 0,
        cpu_tier: str | None = None,
        cuda_arch: int = 0,
    ) -> None:
        self._handle = _native.context_create(
            parse_device(device), stream, threads, cpu_tier, cuda_arch
        )
        self.stream = stream
        self.device = self.info()["device"]
        prepare_cublaslt(self.device)

    def info(self) -> Info:
        """What this context runs on."""
        device, threads, cuda_arch, cpu_tier, cuda = _native.context_describe(self)
        return Info(
            version=_native.version,
            device=device_name(device),
            cpu_tier=cpu_tier,
            threads=threads,
            cuda_arch=cuda_arch,
            cuda=cuda,
        )

    def synchronize(self) -> None:
        """Waits for the work queued on the context's stream."""
        _native.context_synchronize(self)

    def __enter__(self) -> Self:
        _thread.entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _thread.entered.pop()

    def __repr__(self) -> str:
        return f"quaver.Context({self.device!r})"


class _ThreadContexts(threading.local):
    def __init__(self) -> None:
        self.entered: list[Context] = []
        self.defaults: dict[str, Context] = {}


_thread = _ThreadContexts()


def context_for(device: str) -> Context:
    """The innermost entered context, or else this thread's default one for `device`."""
    if _thread.entered:
        return _thread.entered[-1]
    if device not in _thread.defaults:
        _thread.defaults[device] = Context("cpu" if device == "pinned" else device)
    return _thread.defaults[device]


def info() -> Info:
    """The version, CPU tier, thread count and GPU (or why there is none) that Quaver would use."""
    return context_for("auto").info()
