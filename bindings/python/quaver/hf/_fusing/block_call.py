"""A decoder block's call into C, forward and backward."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import Function

from quaver import _native
from quaver._ops.base import NEW
from quaver.hf._fusing.caches import Rows
from quaver.hf._fusing.operands import Block, Linear
from quaver.hf._fusing.sequences import Sequences, without_idle_queries
from quaver.torch._layers.autograd_functions import Gradients, _first_order

_forward = _native.ops["decoder_block"]
_backward = _native.ops["decoder_block_backward"]


def options_of(block: Block, rope_factor: float, sequences: Sequences) -> dict[str, Any]:
    return {
        "eps": block.epsilon,
        "rope_factor": rope_factor,
        "window": sequences.window,
        "join": block.joins,
        "queries": sequences.queries,
    }


class Call(NamedTuple):
    block: Block
    positions: Tensor
    frequencies: Tensor
    table: Tensor
    options: dict[str, Any]

    def columns(self) -> dict[str, list[Any]]:
        """Of the list of layers."""
        columns = map(list, zip(*self.block.layers, strict=True))
        return dict(zip(Linear._fields, columns, strict=True))

    def inputs(self) -> tuple[Tensor | None, ...]:
        return *self.block.norms, self.positions, self.frequencies

    def infer(self, x: Tensor, y: Tensor, rows: Rows | None, slots: Tensor) -> None:
        """From x to y, which have a row for each token, through a cache if there are `rows`."""
        cache = (slots, self.options, *rows) if rows else (None, self.options, None, None)
        _forward(None, x, [self.columns()], *self.inputs(), self.table, *cache, y, None)


class TrainedBlock(Function):
    """`adapters` are each adapted layer's A and B, which `call` has too."""

    @staticmethod
    def forward(ctx: Any, call: Call, x: Tensor, *adapters: Tensor) -> Any:
        arguments = x.flatten(0, 1), [call.columns()], *call.inputs(), call.table, None
        *_, y, saved = _forward(None, *arguments, call.options, None, None, NEW, NEW)
        ctx.call = call
        ctx.save_for_backward(x, saved, *adapters)
        return y.resize_(x.shape)  # FSDP's hooks aren't safe on a view

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        (x, saved, *adapters), call = ctx.saved_tensors, ctx.call
        grads = [each.new_empty(each.shape) for each in adapters]
        given = dict(a=adapters[::2], b=adapters[1::2], grad_a=grads[::2], grad_b=grads[1::2])
        columns = call.columns()
        for name, tensors in given.items():
            columns[name] = [None if e.a is None else tensors.pop(0) for e in call.block.layers]
        rows = x.flatten(0, 1)
        grad_x = rows.new_empty(rows.shape) if ctx.needs_input_grad[1] else None
        grad_y, table = grad_y.flatten(0, 1), call.table
        if len(table) > len(x):
            table = without_idle_queries(table, grad_y)
        _backward(None, grad_y, rows, [columns], *call.inputs(), table, saved, call.options, grad_x)
        return None, None if grad_x is None else grad_x.view(x.shape), *grads
