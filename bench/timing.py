"""Times contenders in turns, so that drift in the machine's speed reaches them all alike."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from bench.case import Result, Settings

Call = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    """A call that does the measured work `repeats` times, and its output's relative error."""

    call: Call
    error: float | None = None
    repeats: int = 1
    operands: object = None  # a CUDA graph doesn't keep alive the tensors that it reads


def relative_error(output: torch.Tensor, reference: torch.Tensor) -> float:
    """The Frobenius norm of the difference over the reference's."""
    reference = reference.detach().double()
    return float(torch.dist(output.detach().double(), reference) / reference.square().sum().sqrt())


def rotating(calls: Sequence[Callable[[], torch.Tensor]], reference: torch.Tensor) -> Contender:
    """Makes one of `calls` after another; each should give `reference`."""
    error = relative_error([call() for call in calls][-1], reference)
    cycle = itertools.cycle(calls)
    return Contender(lambda: next(cycle)(), error)


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    """The stream that `replayed` records on."""
    return torch.cuda.Stream()


def replayed(calls: Sequence[Callable[[], torch.Tensor]], reference: torch.Tensor) -> Contender:
    """Replays all of `calls` from one CUDA graph. The error is that of a replay's output."""
    if not reference.is_cuda:
        return rotating(calls, reference)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        calls[0]()  # plans, workspaces and compiled code are made outside the capture
        torch.cuda.synchronize()
        gc.disable()  # collecting an older graph would break the capture
        graph.capture_begin()  # torch.cuda.graph would also empty the allocator's cache each time
        try:
            for call in calls[:-1]:
                call()
            output = calls[-1]().detach()
        finally:
            gc.enable()
            graph.capture_end()
    output.fill_(math.nan)
    graph.replay()
    return Contender(graph.replay, relative_error(output, reference), len(calls), calls)


def _wait_for_idle_threads() -> None:
    """A thread pool spins after its last job, and would take cores from the next contender."""
    pause = 0.01
    for _ in range(50):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 5:
            return


def _seconds_a_call(call: Call, count: int, device: torch.device) -> float:
    wait: Call = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in itertools.repeat(None, count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def time_in_turns(
    settings: Settings, contenders: Mapping[str, Contender], turn: float = 0.08
) -> dict[str, Result]:
    """Each contender's median over the rounds. A turn lasts about `turn` seconds, or one call."""
    device = settings.device
    counts = {}
    for name, contender in contenders.items():
        contender.call()
        once = _seconds_a_call(contender.call, 1, device)
        counts[name] = 1 if settings.smoke else math.ceil(turn / once)

    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(settings.rounds):
        order: Iterable[str] = reversed(list(contenders)) if index % 2 else contenders
        for name in order:
            contender = contenders[name]
            if device.type == "cpu":
                _wait_for_idle_threads()
                if counts[name] > 1:
                    contender.call()  # wakes the contender's own threads
            seconds = _seconds_a_call(contender.call, counts[name], device)
            samples[name].append(seconds / contender.repeats)
    return {
        name: Result(name, [statistics.median(samples[name])], contender.error)
        for name, contender in contenders.items()
    }
