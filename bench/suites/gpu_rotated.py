"""The rotated int8 layer on a GPU against bf16 F.linear, on large shapes and on small ones."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from bench import peers
from bench.case import OURS, Case, Row, Settings, speedup
from bench.gpu_shapes import BASELINE, LARGE, SMALL, Shapes, forward_graph, on_each_shape
from bench.linear import ERROR_LIMIT, Weights, standard_input
from bench.timing import Contender

ROW_COUNTS = (1, 16, 128, 512, 4096)
MORE_OUTLIERS = (64, 256)  # columns, at 512 rows
LLM_INT8 = "LLM.int8()"
PEERS = {peers.TORCH_FP8: peers.compiled_fp8_linear, peers.GEMLITE: peers.gemlite_linear}


def _forward(settings: Settings, shapes: Shapes, rows: int, outliers: int = 8) -> Iterator[Row]:
    lineup = peers.Lineup(settings)

    def enter(weights: Weights) -> dict[str, Contender]:
        x = standard_input(settings.size(rows), weights.weight, outliers)
        graph = partial(forward_graph, x=x, reference=weights.output(x))
        contenders = {
            BASELINE: graph(weights.floats()),
            OURS: graph(weights.rotated()),
            LLM_INT8: graph(weights.int8()),
        }

        def peer_graph(name: str) -> Contender:
            return graph(weights.layers(PEERS[name]))

        for name in PEERS:
            lineup.add(contenders, name, partial(peer_graph, name))
        return contenders

    results = on_each_shape(settings, torch.bfloat16, enter, shapes)
    yield speedup("", results[OURS], results[BASELINE]).checked(ERROR_LIMIT)
    yield speedup(LLM_INT8, results[LLM_INT8], results[BASELINE]).checked(ERROR_LIMIT)
    for name in PEERS:
        if name in results:
            yield speedup(f"over {name}", results[OURS], results[name])
    yield from lineup.absences()


def cases(settings: Settings) -> Iterator[Case]:
    """Forward at each batch size, with LLM.int8() in `auto` beside it."""
    for label, shapes in ("large", LARGE), ("small", SMALL):
        for rows in ROW_COUNTS:
            yield Case(f"{label}/M={rows}", partial(_forward, settings, shapes, rows))
    for outliers in MORE_OUTLIERS:
        yield Case(f"small/{outliers}-outliers", partial(_forward, settings, SMALL, 512, outliers))
