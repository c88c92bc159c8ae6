"""transformers' key-value caches as C's.

C wants a row for each token. So a layer's `keys` and `values` become transposed views of such rows,
which have the shape that transformers expects: either path can go on from what the other left.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from quaver.hf._fusing.operands import Block, NotFusedError

Rows = tuple[Tensor, Tensor]  # keys and values, each [batch * places, heads, size]

_ROOM = "_quaver_room"
_SPARE_ROWS = 256  # so that a short answer never moves the cache


class _Room(tuple[Any, ...]):
    """The `keys` that a layer shows carry this: the values that go with them, the rows, both
    tensors with all their places, and where the next key goes."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no room, as pickle would give each of these views memory of its own. What
        stands in its place is empty, and of a class that `torch.load` trusts."""
        return OrderedDict, ()


class Cache:
    """One pass's use of a cache."""

    def __init__(self, cache: Any) -> None:
        if getattr(type(cache), "update", None) is not cache_utils.Cache.update or cache.offloading:
            kind = type(cache).__name__
            raise NotFusedError(f"the cache, a {kind}, offloads or has its own update")
        self.given = cache
        self._lengths: dict[int, int] = {}

    def layer(self, block: Block, x: Tensor) -> "CacheLayer":
        cache = self.given
        while cache.layer_class_to_replicate and len(cache.layers) <= block.number:
            cache.layers.append(cache.layer_class_to_replicate())
        layer = cache.layers[block.number]
        if type(layer) not in _KINDS:
            raise NotFusedError(f"the cache's layer is a {type(layer).__name__}")
        return _KINDS[type(layer)](layer, self.lengths(block.number)[1], block, x)

    def lengths(self, number: int) -> tuple[int, int]:
        """How many tokens a block's layer has had, and how many of those a new one may see."""
        layer = self.given.layers[number]
        is_static = type(layer) is cache_utils.StaticLayer
        length = self._static_length(layer) if is_static else int(layer.get_seq_length())
        return length, min(length, layer.get_max_length() - 1) if layer.is_sliding else length

    def free_place(self, number: int) -> tuple[Rows, int] | None:
        """Where a block's next key will go, if that takes no copy. Nobody can see that place."""
        layers = self.given.layers
        layer: Any = layers[number] if number < len(layers) else None
        room = type(layer) in _KINDS and layer.keys is not None and vars(layer.keys).get(_ROOM)
        if not room or room[0] is not layer.values:
            return None
        _, rows, whole, end = room
        place = self._static_length(layer) if type(layer) is cache_utils.StaticLayer else end
        return (rows, place) if place is not None and place < whole[0].shape[2] else None

    def fill_free_place(self, number: int) -> None:
        """Shows the key that has been written there."""
        layer = self.given.layers[number]
        if type(layer) is cache_utils.StaticLayer:
            layer.cumulative_length.add_(1)
        else:
            _show_new_keys(layer, vars(layer.keys).pop(_ROOM)[1:], layer.keys.shape[2], 1)

    def _static_length(self, layer: Any) -> int:
        """Those lie on the device, so the first request reads them all at once."""
        if not layer.is_initialized:
            return 0
        if id(layer) not in self._lengths:
            layers = [e for e in self.given.layers if type(e) is type(layer) and e.is_initialized]
            lengths = [each.cumulative_length for each in layers]
            if len({each.device for each in lengths}) > 1:
                lengths = [each.to(lengths[0].device) for each in lengths]
            self._lengths = dict(zip(map(id, layers), torch.stack(lengths).tolist(), strict=True))
        return self._lengths[id(layer)]


class CacheLayer:
    """One block's use of a cache, in one call: `open` rows for C to fill, and then `commit`.

    Attributes:
        past: how many cached keys come before the new ones.
        first: once it is open, the place of the first of those in each row of the batch.
    """

    first = 0

    def __init__(self, layer: Any, past: int, block: Block, x: Tensor) -> None:
        self._layer, self._x = layer, x
        self._batch, self._new, _ = x.shape
        self._head = block.key_heads, block.head_size
        self.past = past
        self._held = 0  # the places that the layer shows
        if layer.is_initialized and layer.keys.numel():
            batch, heads, self._held, size = layer.keys.shape
            if (batch, heads, size) != (self._batch, *self._head):
                raise NotFusedError("the cache was made for another batch or model")
            if layer.keys.requires_grad and torch.is_grad_enabled():
                raise NotFusedError("the cache takes gradients")

    def open(self) -> Rows:
        raise NotImplementedError

    def commit(self) -> None:
        raise NotImplementedError

    def _initialize(self) -> None:
        if not self._layer.is_initialized:
            none = self._x.new_empty(self._batch, self._head[0], 0, self._head[1])
            self._layer.lazy_initialization(none, none)

    def _copies(self, places: int, start: int, count: int) -> tuple[Tensor, Tensor]:
        """New tensors in the cache's shape, which begin with some of its places."""
        keys, values = (
            self._x.new_empty(self._batch, places, *self._head).transpose(1, 2) for _ in range(2)
        )
        if count:
            keys.narrow(2, 0, count).copy_(self._layer.keys.narrow(2, start, count))
            values.narrow(2, 0, count).copy_(self._layer.values.narrow(2, start, count))
        return keys, values


def _as_rows(keys: Tensor, values: Tensor) -> Rows:
    shape = -1, keys.shape[1], keys.shape[3]
    return keys.transpose(1, 2).view(shape), values.transpose(1, 2).view(shape)


def _show_new_keys(layer: Any, room: tuple[Any, ...], held: int, new: int) -> None:
    rows, whole, end = room
    end, kept = end + new, held + new
    if layer.is_sliding:
        layer.cumulative_length += new
        kept = kept if layer.record_past else min(kept, layer.sliding_window - 1)
    layer.keys = whole[0].narrow(2, end - kept, kept)
    layer.values = whole[1].narrow(2, end - kept, kept)
    vars(layer.keys)[_ROOM] = _Room((layer.values, rows, whole, end))


class _Growing(CacheLayer):
    """Keeps spare places after the keys, where the ordinary path copies them all for each token.

    The view that the cache shows gives its room up once. So whatever replaces or shares the view,
    as beam search and copies of the cache do, gets a new room. A window slides along its room.
    """

    def open(self) -> Rows:
        layer, held = self._layer, self._held
        self._initialize()
        room: tuple[Any, ...] = vars(layer.keys).pop(_ROOM, None) or 4 * (None,)
        shown_values, rows, whole, end = room
        if (
            shown_values is not layer.values
            or end is None
            or whole[0].shape[2] < end + self._new
            or whole[0].dtype != self._x.dtype
        ):
            needed = held + self._new
            spare = max(_SPARE_ROWS // self._batch, 8 + needed // 4 if held else 0)
            whole, end = self._copies(needed + spare, 0, held), held
            rows = _as_rows(*whole)
        self._room, self.first = (rows, whole, end), end - self.past
        return rows  # type: ignore[no-any-return]

    def commit(self) -> None:
        _show_new_keys(self._layer, self._room, self._held, self._new)


class _Static(CacheLayer):
    def open(self) -> Rows:
        layer = self._layer
        self._initialize()
        if {layer.keys.dtype, layer.values.dtype} != {self._x.dtype}:
            raise NotFusedError("the static cache has another dtype than the block's input")
        if layer.keys.device != self._x.device:
            raise NotFusedError("the static cache is on another device than the block's input")
        if self.past + self._new > layer.max_cache_len:
            raise NotFusedError("the static cache is full")
        room = vars(layer.keys).get(_ROOM)
        if not room or room[0] is not layer.values:
            with torch.inference_mode(layer.keys.is_inference()):
                whole = self._laid_out("keys"), self._laid_out("values")
                room = _Room((layer.values, _as_rows(*whole), whole, None))
                vars(layer.keys)[_ROOM] = room
        return room[1]  # type: ignore[no-any-return]

    def _laid_out(self, name: str) -> Tensor:
        """Gives an alias, as the tensor itself would hold its own room in a cycle."""
        held: Tensor = getattr(self._layer, name)
        if not held.transpose(1, 2).is_contiguous():
            held = held.transpose(1, 2).contiguous().transpose(1, 2).detach()
            torch._dynamo.mark_static_address(held)  # as transformers did, for torch.compile
            setattr(self._layer, name, held)
        return held.detach()

    def commit(self) -> None:
        self._layer.cumulative_length.add_(self._new)


class _StaticSliding(CacheLayer):
    """C works on a copy of the window, and the layer's own `update` slides it."""

    def open(self) -> Rows:
        end = min(self._layer.get_seq_length(), self._held)
        self._copy = self._copies(self.past + self._new, end - self.past, self.past)
        return _as_rows(*self._copy)

    def commit(self) -> None:
        layer = self._layer
        dtype = layer.keys.dtype if layer.is_initialized else self._x.dtype
        layer.update(*(each[:, :, self.past :].to(dtype) for each in self._copy))


_KINDS: dict[type, type[CacheLayer]] = {
    cache_utils.DynamicLayer: _Growing,
    cache_utils.DynamicSlidingWindowLayer: _Growing,
    cache_utils.StaticLayer: _Static,
    cache_utils.StaticSlidingWindowLayer: _StaticSliding,
}
