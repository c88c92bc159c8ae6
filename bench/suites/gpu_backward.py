"""The backward passes between a decoder's layers on a GPU, against PyTorch's, in bf16."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F

from bench.case import OURS, Case, Row, Settings, speedup
from bench.timing import capture_stream, replayed, time_in_turns
from quaver.torch import functional

BASELINE = "PyTorch"
ERROR_LIMIT = 1e-2
HEADS, KV_HEADS, HEAD_SIZE, WIDTH, VOCABULARY = 32, 8, 128, 4096, 128256
TOKENS, LOSS_ROWS = 2048, 512
COPIES = 3  # of the operands, which together outgrow the GPU's cache

Pass = Callable[[], torch.Tensor]
Forward = Callable[..., torch.Tensor]


def _random(settings: Settings, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=settings.device, dtype=torch.bfloat16)


def _autograd(forward: Forward, inputs: Sequence[torch.Tensor], grad_y: torch.Tensor) -> Pass:
    """PyTorch's backward pass alone, which gives the first input's gradient."""
    # It runs on the stream that the forward pass had, which must be the one that is captured.
    if grad_y.is_cuda:
        torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream() if grad_y.is_cuda else None):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        y = forward(*leaves)
    return lambda: torch.autograd.grad(y, leaves, grad_y, retain_graph=True)[0]


def _compare(
    settings: Settings,
    inputs: Sequence[torch.Tensor],
    grad_y: torch.Tensor,
    forward: Forward,
    ours: Callable[..., Pass],
) -> Iterator[Row]:
    exact = [tensor.float().requires_grad_() for tensor in inputs]
    reference = torch.autograd.grad(forward(*exact), exact[0], grad_y.float())[0]
    copies = [([tensor.clone() for tensor in inputs], grad_y.clone()) for _ in range(COPIES)]
    contenders = {
        OURS: replayed([ours(grad, *tensors) for tensors, grad in copies], reference),
        BASELINE: replayed([_autograd(forward, *copy) for copy in copies], reference),
    }
    results = time_in_turns(settings, contenders, turn=0.02)
    yield speedup("", results[OURS], results[BASELINE]).checked(ERROR_LIMIT)


def _attention(settings: Settings, sequences: int, length: int, size: int) -> Iterator[Row]:
    def forward(*tensors: torch.Tensor) -> torch.Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return y.transpose(1, 2)

    def ours(grad_y: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Pass:
        sums = q.new_empty(q.shape[:-1], dtype=torch.float32)
        y = functional.attention(q, k, v, log_sum_exp=sums, causal=True)
        return lambda: functional.attention_backward(grad_y, q, k, v, y, sums, causal=True)[0]

    grad_y, *inputs = (
        _random(settings, sequences, settings.size(length), heads, size)
        for heads in (HEADS, HEADS, KV_HEADS, KV_HEADS)
    )
    yield from _compare(settings, inputs, grad_y, forward, ours)


def _norm(settings: Settings) -> Iterator[Row]:
    rows, width = settings.size(TOKENS), settings.size(WIDTH)
    weight = _random(settings, width)

    def forward(x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, (width,), weight.to(x.dtype), 1e-5)

    def ours(grad_y: torch.Tensor, x: torch.Tensor) -> Pass:
        return partial(functional.rms_norm_backward, grad_y, x, weight)

    x, grad_y = _random(settings, 2, rows, width)
    yield from _compare(settings, [x], grad_y, forward, ours)


def _rope(settings: Settings) -> Iterator[Row]:
    rows, pairs = settings.size(TOKENS), HEAD_SIZE // 2
    positions = torch.arange(rows, dtype=torch.int32, device=settings.device)
    frequencies = 5e5 ** -(torch.arange(pairs, device=settings.device) / pairs)
    angles = (positions[:, None, None] * frequencies).repeat(1, 1, 2)

    def forward(x: torch.Tensor) -> torch.Tensor:
        partners = torch.cat((-x[..., pairs:], x[..., :pairs]), -1)
        return x * angles.cos().to(x.dtype) + partners * angles.sin().to(x.dtype)

    def ours(grad_y: torch.Tensor, _x: torch.Tensor) -> Pass:
        return partial(functional.rope_backward, grad_y, positions, frequencies)

    x, grad_y = _random(settings, 2, rows, HEADS, HEAD_SIZE)
    yield from _compare(settings, [x], grad_y, forward, ours)


def _loss(settings: Settings) -> Iterator[Row]:
    """Quaver's time includes the loss itself, and PyTorch's doesn't."""
    logits = _random(settings, settings.size(LOSS_ROWS), settings.size(VOCABULARY))
    targets = torch.randint(logits.shape[1], logits.shape[:1], device=settings.device)
    narrow = targets.int()

    def ours(_grad_y: torch.Tensor, x: torch.Tensor) -> Pass:
        return lambda: functional.cross_entropy_with_grad(x, narrow)[1]

    forward = partial(F.cross_entropy, target=targets)
    yield from _compare(settings, [logits], logits.new_ones(()), forward, ours)


def cases(settings: Settings) -> Iterator[Case]:
    """Llama-3-8B's sizes, and attention with Llama-3.2-1B's smaller heads too."""
    for sequences, length, size in (4, 512, HEAD_SIZE), (1, 4096, HEAD_SIZE), (4, 512, 64):
        yield Case(
            f"attention/{sequences}x{length} D={size}",
            partial(_attention, settings, sequences, length, size),
        )
    for name, run in ("norm", _norm), ("rope", _rope), ("loss", _loss):
        yield Case(name, partial(run, settings))
