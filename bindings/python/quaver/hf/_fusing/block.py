"""One call of a fused block: its checks, and the choice of the way to run it."""

from typing import Any

import torch
from torch import Tensor, nn

from quaver.errors import DeviceError
from quaver.hf._fusing import decoding
from quaver.hf._fusing.block_call import Call, TrainedBlock, options_of
from quaver.hf._fusing.caches import Rows
from quaver.hf._fusing.devices import check_device
from quaver.hf._fusing.operands import Block, NotFusedError, check_tensor, read_block
from quaver.hf._fusing.shared import Layout, Pass
from quaver.torch._modes import autocast


def _check_input(x: Tensor, ids: Any, block: Block, frequencies: Tensor) -> None:
    check_tensor(x, "its input")
    if x.ndim != 3 or not x.numel():
        raise NotFusedError("its input is empty, or isn't [batch, tokens, width]")
    norm: Any = block.norms[0]
    if x.dtype != norm.dtype and not torch.is_autocast_enabled(x.device.type):
        raise NotFusedError(f"its input is {x.dtype}, and its norms {norm.dtype}")
    if 2 * frequencies.shape[0] != block.head_size:
        raise NotFusedError("RoPE turns only a part of each head")
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.ndim != 2:
        raise NotFusedError("position_ids isn't a matrix of integers")


def _dropout_seed() -> int:
    """From torch's generator, which gradient checkpointing rewinds for the second pass."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


def _run_alone(
    block: Block,
    x: Tensor,
    ids: Tensor,
    rows: Rows | None,
    layout: Layout,
    adapters: list[Tensor] | None,
    shared: Pass,
) -> Tensor:
    """`adapters` is None in a call without gradients."""
    table, slots = layout.on_device
    options = options_of(block, shared.rope[1], layout.sequences)
    if block.drops:
        options["seed"] = _dropout_seed()
    call = Call(block, shared.positions(ids, x), shared.frequencies(x), table, options)
    y: Tensor
    try:
        if adapters is None:
            y = x.new_empty(x.shape)
            call.infer(x.flatten(0, 1), y.flatten(0, 1), rows, slots)
        else:
            y = TrainedBlock.apply(call, x, *adapters)
    except DeviceError as error:
        raise NotFusedError(f"it is spread over devices: {error}") from None
    return y


def run_block(module: nn.Module, x: Tensor, shared: Pass, keywords: dict[str, Any]) -> Tensor:
    """Raises NotFusedError before it has changed anything that the ordinary path reads."""
    if shared.ahead and (done := decoding.take(module, x, shared)) is not None:
        return done
    check_device(x)
    if shared.refusal:
        raise NotFusedError(shared.refusal)
    with_grad = torch.is_grad_enabled()
    block = read_block(module, with_grad)
    ids: Any = keywords.get("position_ids")
    _check_input(x, ids, block, shared.rope[0])
    (x,) = autocast(x)
    adapters: list[Any] = []
    if with_grad:
        adapters = [m for each in block.layers if each.a is not None for m in (each.a, each.b)]
        with_grad = x.requires_grad or any(each.requires_grad for each in adapters)

    cache = shared.cache(keywords)
    if cache and with_grad:
        raise NotFusedError("gradients would have to pass through a cache; pass use_cache=False")
    layer = cache.layer(block, x) if cache else None
    past = layer.past if layer else 0
    sequences = shared.sequences(keywords.get("attention_mask"), x, past, module, block)
    rows = layer.open() if layer else None
    places = rows[0].shape[0] // x.shape[0] if rows else x.shape[1]
    layout = shared.layout(sequences, x, past, layer.first if layer else 0, places)

    y: Tensor | None = None
    if cache and rows and x.shape[1] == sequences.queries == 1:
        y = decoding.run_ahead(module, block, x, ids, rows, layout, cache, shared)
    if y is None:
        y = _run_alone(block, x, ids, rows, layout, adapters if with_grad else None, shared)
    if layer:
        layer.commit()
    return y
