"""A graph of consecutive blocks, for one new token in each row of a batch.

It may be replayed before anyone has checked that the blocks are as they were. A replay in vain does
no harm: it starts only if all its memory is still there, and it writes only to places of the cache
that nobody sees yet. It keeps no weight alive.
"""

import operator
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from quaver import _native
from quaver.errors import CudaError
from quaver.hf._fusing.block_call import Call, options_of
from quaver.hf._fusing.caches import Cache, Rows
from quaver.hf._fusing.operands import Block, NotFusedError, read_block
from quaver.hf._fusing.shared import Layout, Pass

_record, _replay = _native.graph_record, _native.graph_replay
_IRRELEVANT = frozenset(  # nn.Module's attributes that can't change a pass without gradients
    name
    for name in vars(nn.Module())
    if any(word in name for word in ("backward", "state_dict", "_hooks_", "persistent"))
)
_PARTS = "_stored", "weight", "lacks", "exact"  # from a QuantizedWeight or Scales to plain tensors


def _stream_of(x: Tensor) -> int | None:
    """None on a device without graphs."""
    return torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else None


def _fingerprint(module: nn.Module) -> int | None:
    return _native.fingerprint(module, nn.Module, _IRRELEVANT, _PARTS)


def _setting(x: Tensor, shared: Pass) -> tuple[object, ...]:
    """What a graph depends on besides its blocks and the cache."""
    return x.shape, x.dtype, x.device, _stream_of(x), shared.rope[1], [*(shared.layer_types or ())]


def _tensors(block: Block) -> list[Tensor]:
    found: list[Any] = [*block.norms]
    for layer in block.layers:
        found += *layer[2:], *(layer.weight or ())[1:]
    return [each for each in found if each is not None]


class _Memory:
    """Watches the storages of some tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        storages = [each.untyped_storage() for each in tensors]
        self._freed: list[object] = []
        self._all = [weakref.ref(each, self._freed.append) for each in storages]
        self._resizable = [weakref.ref(each) for each in storages if each.resizable()]
        self._addresses = self._addresses_now()

    def _addresses_now(self) -> list[int]:
        storages: list[Any] = [*map(operator.call, self._resizable)]
        return [*map(UntypedStorage.data_ptr, storages)]

    def is_in_place(self) -> bool:
        return not self._freed and self._addresses_now() == self._addresses


class Step:
    """The graph, with the memory that it takes its inputs from.

    Attributes:
        first: the number of its first block. It has `count` of them.
        window: as in those blocks.
        padding: how many tokens the last mask hid at the start of each row of the batch.
        outputs: of each block, until the next replay.
    """

    def __init__(
        self, blocks: list[tuple[Block, Rows]], x: Tensor, layout: Layout, shared: Pass
    ) -> None:
        self.first, self.count, self.window = blocks[0][0].number, len(blocks), blocks[0][0].window
        self.padding: Any = 0
        with torch.inference_mode(False):  # a later step may be in another mode
            states = x.new_empty(self.count + 1, *x.shape)
            self._x, self.outputs = states[0], states[1:]
            self._positions = x.new_empty(x.shape[:2], dtype=torch.int32)
            self._frequencies = x.new_empty(shared.rope[0].shape, dtype=torch.float32)
            self._layout = x.new_empty(layout.host.shape, dtype=torch.int32)
        table, slots = layout.split(self._layout)
        inputs = self._positions.flatten(), self._frequencies, table
        matrices = states[:, :, 0].unbind()

        def work() -> None:
            for index, (block, rows) in enumerate(blocks):
                call = Call(block, *inputs, options_of(block, shared.rope[1], layout.sequences))
                call.infer(matrices[index], matrices[index + 1], rows, slots)

        self._graph = _record(x.get_device(), work)
        self._fingerprints = [_fingerprint(shared.blocks[str(b.number)]) for b, _ in blocks]
        self._setting = _setting(x, shared)
        self._rows = [weakref.ref(rows[0]) for _, rows in blocks]
        self._memory = _Memory([each for block, _ in blocks for each in _tensors(block)])

    def is_safe(self, x: Tensor, rows: Rows, place: int, cache: Cache, shared: Pass) -> bool:
        """Whether a replay can do no harm, given where the first block's next key goes."""
        if _setting(x, shared) != self._setting or rows[0] is not self._rows[0]():
            return False
        for index in range(1, self.count):
            free = cache.free_place(self.first + index)
            if not free or free[0][0] is not self._rows[index]() or free[1] != place:
                return False
        return self._memory.is_in_place()

    def replay(self, x: Tensor, positions: Tensor, layout: Layout, shared: Pass) -> None:
        self._x.copy_(x)
        self._positions.copy_(positions, non_blocking=True)
        self._frequencies.copy_(shared.rope[0])
        self._layout.copy_(layout.host, non_blocking=True)
        _replay(x.get_device(), self._graph)

    def has_recorded(self, index: int, shared: Pass) -> bool:
        """Whether nothing in that block has changed since."""
        module = shared.blocks.get(str(self.first + index))
        return module is not None and _fingerprint(module) == self._fingerprints[index]


def may_record(module: nn.Module, block: Block, x: Tensor, shared: Pass) -> bool:
    return (
        _stream_of(x) is not None and not block.drops and shared.is_called_directly(module, block)
    )


def _followers(
    first: Block, x: Tensor, rows: Rows, layout: Layout, cache: Cache, shared: Pass
) -> Iterator[tuple[Block, Rows]]:
    """The next blocks, as far as they can be expected to get the same call as the first."""
    own = cache.given.layers[first.number]
    for number in range(first.number + 1, len(shared.blocks)):
        free, module = cache.free_place(number), shared.blocks.get(str(number))
        if not free or free[1] != layout.next_place or not hasattr(module, "_is_fused"):
            return
        layer, keys = cache.given.layers[number], free[0][0]
        if type(layer) is not type(own) or layer.keys.shape != own.keys.shape:
            return
        try:
            block = read_block(shared.blocks[str(number)], with_grad=False)
        except NotFusedError:
            return
        if (
            (block.number, block.window, block.head_size) != (number, first.window, first.head_size)
            or (keys.dtype, keys.shape) != (rows[0].dtype, rows[0].shape)
            or shared.layer_type(block) != shared.layer_type(first)
            or not may_record(shared.blocks[str(number)], block, x, shared)
            or not _is_beside(x, block, free[0])
        ):
            return
        yield block, free[0]


def _is_beside(x: Tensor, block: Block, rows: Rows) -> bool:
    return {*map(Tensor.get_device, (*_tensors(block), *rows))} == {x.get_device()}


def record(
    first: Block, x: Tensor, rows: Rows, layout: Layout, cache: Cache, shared: Pass
) -> Step | None:
    """From this block on. None if no graph would be of use."""
    blocks = [(first, rows), *_followers(first, x, rows, layout, cache, shared)]
    if len(blocks) == 1 or not _is_beside(x, first, rows) or _fingerprint(nn.Module()) is None:
        return None
    try:
        return Step(blocks, x, layout, shared)
    except CudaError:  # as when another thread waits for the whole device; the next step retries
        return None
