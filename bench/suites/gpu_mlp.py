"""The fused MLP on a GPU, forward plus backward in bf16."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from bench import mlp, peers
from bench.case import NO_GOAL, OURS, Case, Goal, Row, Settings, cost, fastest, speedup
from quaver import Activation

ERROR_LIMIT = 1e-2
# (rows, width): the speed over PyTorch by activation, and the time over the bare GEMMs'.
GOALS = {
    (16384, 1024): ({"gelu_approx": Goal(1.05), "sqrelu": Goal(1.15)}, Goal(aim=1.08)),
    (8192, 4096): ({}, Goal(1.06, 1.02)),
}


def _speed(settings: Settings, shape: tuple[int, int], activation: Activation) -> Iterator[Row]:
    lineup = peers.Lineup(settings)
    results = mlp.Problem(settings, *shape, activation, torch.bfloat16).time(lineup, turn=0.025)
    torch_goals, gemm_goal = GOALS[shape]
    peer = fastest(results[name] for name in (mlp.EAGER, peers.COMPILE) if name in results)
    note = "" if peers.COMPILE in results else "torch.compile didn't run"
    goal = torch_goals.get(activation, NO_GOAL)
    yield speedup("", results[OURS], peer, goal, note).checked(ERROR_LIMIT)
    yield cost("time over GEMMs", results[OURS], results[mlp.GEMMS], gemm_goal)
    yield from lineup.absences()


def _memory(settings: Settings) -> Iterator[Row]:
    return mlp.Problem(settings, 16384, 1024, "gelu_approx", torch.bfloat16).memory_rows()


def cases(settings: Settings) -> Iterator[Case]:
    """Two sizes with two activations, and the memory of each checkpoint level."""
    for shape in GOALS:
        for activation in mlp.ACTIVATIONS:
            yield Case(f"d={shape[1]}/{activation}", partial(_speed, settings, shape, activation))
    yield Case("memory", partial(_memory, settings))
