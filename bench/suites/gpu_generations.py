"""One GPU with its own kernels, and held to those of capability 8.0 and 7.5."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch

import quaver
import quaver.torch.functional as qf
from bench.case import Case, Result, Row, Settings, cost, speedup
from bench.gpu_shapes import BASELINE, TURN, forward_graph, on_each_shape
from bench.linear import ERROR_LIMIT, Weights, standard_input
from bench.suites import gpu_model
from bench.timing import Contender, replayed, time_in_turns

OWN, AMPERE, TURING = "own kernels", "held to 8.0", "held to 7.5"
CAPS = {OWN: 0, AMPERE: 80, TURING: 75}
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
ROW_COUNTS = (1, 16, 64, 256, 4096)
OUTLIER_COUNTS = (256, 2048)


@functools.cache
def _thread_held_to(cap: int) -> ThreadPoolExecutor:
    """PyTorch's calls use their thread's context, which reads the cap when it is made."""
    thread = ThreadPoolExecutor(1)
    if cap and torch.cuda.is_available():
        with mock.patch.dict(os.environ, QUAVER_CUDA_ARCH=str(cap)):
            thread.submit(qf.activate, torch.ones(1, device="cuda"), "relu").result()
    return thread


def under_each_cap(capture: Callable[[], Contender]) -> dict[str, Contender]:
    """A graph of the same calls from each generation's kernels."""
    return {name: _thread_held_to(cap).submit(capture).result() for name, cap in CAPS.items()}


def _compare(results: Mapping[str, Result], peer: str = BASELINE) -> Iterator[Row]:
    for name in CAPS:
        yield speedup(name, results[name], results[peer]).checked(ERROR_LIMIT)
    yield cost("7.5's time over 8.0's", results[TURING], results[AMPERE])


def _forward(
    settings: Settings, dtype: torch.dtype, rows: int, outliers: int = 8, rotated: bool = False
) -> Iterator[Row]:
    def enter(weights: Weights) -> dict[str, Contender]:
        x = standard_input(settings.size(rows), weights.weight, outliers)
        graph = partial(forward_graph, x=x, reference=weights.output(x))
        layers = weights.rotated() if rotated else weights.int8()
        return {BASELINE: graph(weights.floats()), **under_each_cap(partial(graph, layers))}

    return _compare(on_each_shape(settings, dtype, enter))


def _dense(settings: Settings) -> Iterator[Row]:
    """Held to 8.0 this is still cuBLASLt with the card's own instructions, so that is left out."""

    def enter(weights: Weights) -> dict[str, Contender]:
        x = standard_input(settings.size(4096), weights.weight)
        graph = partial(forward_graph, x=x, reference=weights.output(x))
        capture = partial(graph, [partial(qf.dense, weight=weights.weight)])
        ours = _thread_held_to(CAPS[TURING]).submit(capture).result()
        return {BASELINE: graph(weights.floats()), TURING: ours}

    results = on_each_shape(settings, torch.bfloat16, enter)
    yield speedup(TURING, results[TURING], results[BASELINE]).checked(ERROR_LIMIT)


def _attention(settings: Settings, dtype: torch.dtype) -> Iterator[Row]:
    """A causal prompt with the heads of Llama-3-8B."""
    length, size = settings.size(2048), settings.size(128)
    q, k, v = (
        torch.randn(length, heads, size, dtype=dtype, device=settings.device)
        for heads in (32, 8, 8)
    )

    def attend(*inputs: torch.Tensor) -> torch.Tensor:
        q, k, v = (each.transpose(0, 1)[None] for each in inputs)
        y = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        return y[0].transpose(0, 1)

    reference = attend(q.float(), k.float(), v.float())
    ours = partial(replayed, [partial(qf.attention, q, k, v, causal=True)], reference)
    contenders = {"SDPA": replayed([partial(attend, q, k, v)], reference), **under_each_cap(ours)}
    return _compare(time_in_turns(settings, contenders, TURN), "SDPA")


def _decode(settings: Settings) -> Iterator[Row]:
    theirs, model, error = gpu_model.both_models(settings, gpu_model.SIZES["8B"])
    prompt = torch.randint(theirs.config.vocab_size, (gpu_model.PROMPT,)).tolist()

    def contender(cap: int) -> Contender:
        context = quaver.Context(settings.device.type, cuda_arch=cap)

        def generate() -> None:
            with context:
                model.generate(prompt, gpu_model.NEW_TOKENS, stop=[])

        # A thread keeps its own cache and graph, so no turn records another.
        thread = _thread_held_to(cap)
        return Contender(lambda: thread.submit(generate).result(), error, gpu_model.NEW_TOKENS)

    results = time_in_turns(settings, {name: contender(CAPS[name]) for name in (OWN, AMPERE)}, 0.05)
    yield speedup(AMPERE, results[AMPERE], results[OWN]).checked(gpu_model.ERROR_LIMIT)


def cases(settings: Settings) -> Iterator[Case]:
    """Both int8 formats on the large shapes, attention, the float layer and decoding."""
    for label, dtype in DTYPES.items():
        for rows in ROW_COUNTS:
            yield Case(f"{label}/M={rows}", partial(_forward, settings, dtype, rows))
        for count in OUTLIER_COUNTS:
            yield Case(f"{label}/{count}-outliers", partial(_forward, settings, dtype, 4096, count))
        yield Case(f"{label}/attention", partial(_attention, settings, dtype))
    yield Case("bf16/dense", partial(_dense, settings))
    for rows in 64, 4096:
        forward = partial(_forward, settings, torch.bfloat16, rows, rotated=True)
        yield Case(f"rotated/M={rows}", forward)
    yield Case("8B/decode", partial(_decode, settings))
