"""The int8 layer on a GPU against 16-bit F.linear, on the three shapes of Llama-3-8B."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from bench import peers
from bench.case import Case, Result, Row, Settings, cost, speedup
from bench.gpu_shapes import BASELINE, LARGE, forward_graph, on_each_shape, weights_of
from bench.linear import BACKWARDS, ERROR_LIMIT, Weights, both_passes, forward_calls, standard_input
from bench.peers import Layer
from bench.timing import Contender, replayed, rotating
from quaver import Mode

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
ROW_COUNTS = (1, 16, 64, 256, 1024, 4096)
FIXED_MODES: tuple[Mode, ...] = ("llm_int8", "weight_only")


def _forward(settings: Settings, dtype: torch.dtype, rows: int, outliers: int) -> Iterator[Row]:
    lineup = peers.Lineup(settings)

    def enter(weights: Weights) -> dict[str, Contender]:
        x = standard_input(settings.size(rows), weights.weight, outliers)
        reference = weights.output(x)

        graph = partial(forward_graph, x=x, reference=reference)

        def eager(layers: Sequence[Layer]) -> Contender:
            return rotating(forward_calls(layers, x), reference)

        contenders = {BASELINE: graph(weights.floats()), "auto": graph(weights.int8())}
        contenders |= {mode: graph(weights.int8(mode)) for mode in FIXED_MODES}
        compiled, bitsandbytes = peers.compiled_rowwise_linear, peers.bitsandbytes_linear
        lineup.add(contenders, peers.COMPILE, lambda: graph(weights.layers(compiled)))
        # Its outlier search reads back to the host, so it can't be captured.
        lineup.add(contenders, peers.BITSANDBYTES, lambda: eager(weights.layers(bitsandbytes)))
        return contenders

    results = on_each_shape(settings, dtype, enter)
    ours, baseline = results["auto"], results[BASELINE]
    yield speedup("", ours, baseline).checked(ERROR_LIMIT)
    for mode in FIXED_MODES:
        yield speedup(mode, results[mode], baseline).checked(ERROR_LIMIT)
    for name in peers.NAMES:
        if name in results:
            yield speedup(f"over {name}", ours, results[name])
    yield from lineup.absences()


def _backward(settings: Settings, dtype: torch.dtype) -> Iterator[Row]:
    def enter(weights: Weights) -> dict[str, Contender]:
        x = standard_input(settings.size(4096), weights.weight)
        grad_y = torch.randn(len(x), len(weights.weight), dtype=dtype, device=x.device)
        reference = weights.input_gradient(grad_y)
        layers = {BASELINE: weights.floats()}
        layers |= {kind: weights.int8(backward=kind) for kind in BACKWARDS}
        return {
            name: replayed([partial(both_passes, layer, x, grad_y) for layer in each], reference)
            for name, each in layers.items()
        }

    results = on_each_shape(settings, dtype, enter)
    for kind in BACKWARDS:
        yield speedup(kind, results[kind], results[BASELINE]).checked(ERROR_LIMIT)


def _eager(settings: Settings, dtype: torch.dtype) -> Iterator[Row]:
    def enter(weights: Weights) -> dict[str, Contender]:
        x = standard_input(1, weights.weight)
        layers = {BASELINE: weights.floats(), "auto": weights.int8()}
        return {
            name: rotating(forward_calls(each, x), weights.output(x))
            for name, each in layers.items()
        }

    results = on_each_shape(settings, dtype, enter)
    yield speedup("M=1", results["auto"], results[BASELINE]).checked(ERROR_LIMIT)


def _bytes_held(settings: Settings) -> Iterator[Row]:
    """What stays allocated after a layer has run, whether or not the module shows it."""
    weights = weights_of(settings, torch.bfloat16, LARGE)[0]
    x = standard_input(settings.size(4096), weights.weight)
    weights.int8()[0](x)  # lasting workspaces belong to the device, not to a layer
    before = torch.cuda.memory_allocated()
    layer = weights.int8_layer()
    layer(x)
    shown = sum(tensor.nbytes for tensor in layer.state_dict().values())
    ours = Result("auto", [max(shown, torch.cuda.memory_allocated() - before)])
    yield cost("", ours, Result("16-bit", [weights.weight.nbytes]), "B")


def cases(settings: Settings) -> Iterator[Case]:
    """Forward at each batch size, both passes, eager calls and memory."""
    for label, dtype in DTYPES.items():
        for rows in ROW_COUNTS:
            yield Case(f"{label}/M={rows}", partial(_forward, settings, dtype, rows, 8))
        many = partial(_forward, settings, dtype, 4096, 256)
        yield Case(f"{label}/256-outliers", many)
        yield Case(f"{label}/backward", partial(_backward, settings, dtype))
        yield Case(f"{label}/eager", partial(_eager, settings, dtype))
    yield Case("bytes", partial(_bytes_held, settings))
