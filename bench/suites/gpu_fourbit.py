"""The NF4 layer on a GPU against bf16 F.linear and bitsandbytes' NF4, and a whole model in it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

import quaver
from bench import peers
from bench.case import OURS, Case, Row, Settings, speedup
from bench.gpu_shapes import BASELINE, LARGE, SMALL, Shapes, forward_graph, on_each_shape
from bench.linear import Weights, both_passes, standard_input
from bench.suites.gpu_model import NEW_TOKENS, PROMPT, SIZES, random_llama
from bench.timing import Contender, replayed, time_in_turns

ROW_COUNTS = (1, 16, 64, 256, 4096)
TRAINING_ROWS = 2048
ERROR_LIMIT = 0.15  # NF4's own rounding costs about 0.09 on Gaussian weights
INT8 = "int8_rotated"

Entry = Callable[[Sequence[peers.Layer]], Contender]


def _compare(
    settings: Settings, shapes: Shapes, entry_for: Callable[[Weights], Entry]
) -> Iterator[Row]:
    lineup = peers.Lineup(settings)

    def enter(weights: Weights) -> dict[str, Contender]:
        entry = entry_for(weights)
        contenders = {BASELINE: entry(weights.floats()), OURS: entry(weights.nf4())}
        theirs = partial(weights.layers, peers.bitsandbytes_nf4_linear, 0.5)
        lineup.add(contenders, peers.BITSANDBYTES, lambda: entry(theirs()))
        return contenders

    results = on_each_shape(settings, torch.bfloat16, enter, shapes)
    yield speedup("", results[OURS], results[BASELINE]).checked(ERROR_LIMIT)
    if peers.BITSANDBYTES in results:
        yield speedup(f"over {peers.BITSANDBYTES}", results[OURS], results[peers.BITSANDBYTES])
    yield from lineup.absences()


def _forward(rows: int, weights: Weights) -> Entry:
    x = standard_input(rows, weights.weight)
    return partial(forward_graph, x=x, reference=weights.output(x))


def _both_passes(rows: int, weights: Weights) -> Entry:
    x = standard_input(rows, weights.weight)
    grad_y = torch.randn(rows, len(weights.weight), dtype=x.dtype, device=x.device)
    reference = weights.input_gradient(grad_y)
    return lambda layers: replayed(
        [partial(both_passes, layer, x, grad_y) for layer in layers], reference
    )


def _decode(settings: Settings) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        random_llama(settings, SIZES["8B"]).save_pretrained(folder)
        load = partial(quaver.Model.load, folder, device=settings.device.type)
        models = {OURS: load(format="nf4"), INT8: load(format="int8_rotated")}
    prompt = torch.randint(models[OURS].vocabulary, (PROMPT,)).tolist()
    # After the first call the prompt is in the cache, so a call is NEW_TOKENS steps.
    contenders = {
        name: Contender(partial(model.generate, prompt, NEW_TOKENS, stop=[]), None, NEW_TOKENS)
        for name, model in models.items()
    }
    results = time_in_turns(settings, contenders, turn=0.05)
    return [speedup("", results[OURS], results[INT8])]


def cases(settings: Settings) -> Iterator[Case]:
    """Forward at each batch size, both passes of training, and `Model` against itself in int8."""
    for label, shapes in ("large", LARGE), ("small", SMALL):
        compare = partial(_compare, settings, shapes)
        for rows in ROW_COUNTS:
            forward = partial(_forward, settings.size(rows))
            yield Case(f"{label}/M={rows}", partial(compare, forward))
        training = partial(_both_passes, settings.size(TRAINING_ROWS))
        yield Case(f"{label}/backward", partial(compare, training))
    yield Case("8B/decode", partial(_decode, settings))
