"""One of Qwen3-30B-A3B's expert blocks, router included, through transformers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import quaver.torch as qt
from bench.case import Row, Settings, fastest, speedup
from bench.linear import sharing_weights
from bench.timing import Contender, relative_error, time_in_turns
from quaver import Format

ERROR_LIMITS: dict[Format, float] = {"int8": 0.04, "int8_rotated": 0.04, "nf4": 0.25}
INPUTS = 16  # of different routing, so that the weights come from memory and not from a cache


def _block(settings: Settings, dtype: torch.dtype) -> Any:
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen
    from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig

    kind: Any = Qwen3MoeConfig
    config = kind(
        hidden_size=settings.size(2048),
        moe_intermediate_size=settings.size(768),
        num_experts=settings.size(128),
        num_experts_per_tok=8,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    with settings.device:
        block = qwen.Qwen3MoeSparseMoeBlock(config).to(dtype).eval().requires_grad_(False)
    torch.nn.init.normal_(block.gate.weight, std=0.02)
    for stack in block.experts.parameters():
        drawn = 0.02 * torch.randn_like(stack[0])
        for index, matrix in enumerate(stack):
            matrix.copy_(drawn.roll(index, 0))
    return block


def _contender(block: Any, inputs: torch.Tensor, reference: torch.Tensor) -> Contender:
    cycle = itertools.cycle(inputs)
    return Contender(lambda: block(next(cycle)), relative_error(block(inputs[0]), reference))


def rows(
    settings: Settings, dtype: torch.dtype, token_counts: Sequence[int], turn: float = 0.08
) -> Iterator[Row]:
    """Each format against transformers' fastest way to run float experts."""
    block = _block(settings, dtype)
    kind = "f32" if dtype == torch.float32 else "bf16"
    peers = {f"{kind} grouped_mm": block}
    if settings.device.type == "cpu":  # on a GPU, it waits for each expert
        peers[f"{kind} eager"] = eager = sharing_weights(block)
        eager.experts.config._experts_implementation = "eager"
    ours = {name: qt.quantize_(sharing_weights(block), format=name) for name in ERROR_LIMITS}
    for tokens in token_counts:
        shape = INPUTS, 1, settings.size(tokens), block.experts.hidden_dim
        inputs = torch.randn(shape, dtype=dtype, device=settings.device)
        reference = block(inputs[0])
        blocks = (*peers.items(), *ours.items())
        contenders = {name: _contender(each, inputs, reference) for name, each in blocks}
        results = time_in_turns(settings, contenders, turn)
        peer = fastest(results[name] for name in peers)
        for name, limit in ERROR_LIMITS.items():
            yield speedup(f"{name}/tokens={tokens}", results[name], peer).checked(limit)
