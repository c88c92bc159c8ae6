"""8-bit optimizers and block-wise quantization on the CPU, over 16M f32 values."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from bench import optim, peers
from bench.case import OURS, Case, Result, Row, Settings, cost, speedup
from bench.optim import COPY, FUSED, STEP_ERROR_LIMIT, Parameters
from bench.timing import time_in_turns

COUNT = 16 << 20
GAPS = 1, 30, 1e3, 1e4, 1e5, 1e6  # how many times the others' gradient one value of a block gets


def _adamw(settings: Settings) -> Iterator[Row]:
    parameters = Parameters(settings, [COUNT], torch.float32)
    contenders = {
        OURS: parameters.contender(optim.adamw),
        FUSED: parameters.contender(optim.fused_adamw),
    }
    ours, fused = time_in_turns(settings, contenders).values()
    yield speedup("", ours, fused).checked(STEP_ERROR_LIMIT)
    state = Result(OURS, [optim.state_bytes(parameters.optimizer(optim.adamw))])
    yield cost("state", state, Result("a byte a value", [parameters.count]), "B")


def _lamb(settings: Settings) -> Iterator[Row]:
    parameters = Parameters(settings, [COUNT], torch.float32)
    contenders = {
        OURS: parameters.contender(optim.lamb, trust_ratio=True),
        "our AdamW": parameters.contender(optim.adamw),
    }
    ours, adamw = time_in_turns(settings, contenders).values()
    yield cost("", ours, adamw).checked(STEP_ERROR_LIMIT)


def _blockwise(settings: Settings) -> Iterator[Row]:
    x, lineup = torch.randn(settings.size(COUNT)), peers.Lineup(settings)
    for op, results in optim.time_blockwise(settings, x, lineup, turn=0.05).items():
        ours, moved = results[OURS], optim.blockwise_bytes(x)
        if peers.BITSANDBYTES in results:
            yield speedup(op, ours, results[peers.BITSANDBYTES])
        row = optim.bandwidth_row(f"{op} share", ours, moved, results[COPY], x.nbytes)
        yield row.checked(optim.BLOCKWISE_ERROR_LIMIT)
    yield from lineup.absences()


def _largest_update(make: optim.MakeOptimizer) -> float:
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-6, 0, optim.BLOCK_SIZE).repeat(32)
    parameter = torch.zeros_like(sizes, requires_grad=True)
    optimizer, largest = make([parameter]), 0.0
    for _ in range(500):
        parameter.detach().zero_()
        parameter.grad = sizes * torch.randn(len(sizes), generator=generator)
        optimizer.step()
        largest = max(largest, float(parameter.detach().abs().max()))
    return largest / optim.LEARNING_RATE


def _wide_gradients() -> Iterator[Row]:
    """Gradients from 1e-6 to 1 within each block, where a second moment rounded to 0 blows up."""
    ours = Result(OURS, [_largest_update(optim.adamw)])
    yield cost("", ours, Result("32-bit", [_largest_update(optim.fused_adamw)]), "lr")


def _mean_quiet_steps(settings: Settings, make: optim.MakeOptimizer) -> list[float]:
    """For each gap, the quiet values' mean step in the last third of a run."""
    generator, steps = torch.Generator().manual_seed(0), 30 if settings.smoke else 3000
    sizes = torch.ones(len(GAPS), 16, optim.BLOCK_SIZE)
    sizes[..., 0] = torch.tensor(GAPS)[:, None]
    parameter = torch.zeros_like(sizes, requires_grad=True)
    optimizer, total = make([parameter]), torch.zeros(len(GAPS))
    for step in range(steps):
        parameter.detach().zero_()
        parameter.grad = sizes * torch.randn(sizes.shape, generator=generator).add_(0.3)
        optimizer.step()
        if step >= steps - steps // 3:
            total -= parameter.detach()[..., 1:].mean((1, 2))
    return [float(each) / (steps // 3) / optim.LEARNING_RATE for each in total]


def _uneven_gradients(settings: Settings) -> Iterator[Row]:
    ours, exact = (_mean_quiet_steps(settings, make) for make in (optim.adamw, optim.fused_adamw))
    for gap, step, wanted in zip(GAPS, ours, exact, strict=True):
        yield cost(f"gap {gap:g}", Result(OURS, [step]), Result("32-bit", [wanted]), "lr")


def cases(settings: Settings) -> Iterator[Case]:
    """AdamW, LAMB, the block-wise ops and the size of AdamW's updates."""
    yield Case("adamw", partial(_adamw, settings))
    yield Case("lamb", partial(_lamb, settings))
    yield Case("blockwise", partial(_blockwise, settings))
    yield Case("largest-update", _wide_gradients)
    yield Case("uneven-gradients", partial(_uneven_gradients, settings))
