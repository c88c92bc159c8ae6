"""A slot's float values to and from its codes, and the books that its `qmap` may name.

A moment is qmap[code] * absmax, as in bitsandbytes. A step stores a second moment by the wide book
with negative scales, so its qmap is that book negated. The unsigned book, with positive scales, is
that of state from elsewhere until its first step. C tells the two apart by that sign.
"""

import functools
from typing import TypeGuard

import torch
from torch import Tensor

import quaver
from quaver._names import Book
from quaver.torch import functional as ops
from quaver.torch._shards import is_distributed
from quaver.torch.optim._state import Slot, State, step_book

_KEYS = ("absmax1", "qmap1"), ("absmax2", "qmap2")


def encode(values: Tensor, slot: Slot, block_size: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of a slot's values, in host memory."""
    rows = values.cpu().numpy() if slot.stack else [values.cpu().numpy()]
    second = slot.book == "unsigned"
    parts = [quaver.encode_moment(row, second=second, block_size=block_size) for row in rows]
    codes, scales = (_joined(list(each), slot) for each in zip(*parts, strict=True))
    return codes, scales


def decode(state: State, slot: Slot, block_size: int) -> Tensor:
    """The values that a step reads from a slot, in host memory."""
    codes, scales = state[slot.values].cpu().numpy(), state[slot.scales].cpu().numpy()
    rows = zip(codes, scales, strict=True) if slot.stack else [(codes, scales)]
    second = slot.book == "unsigned"
    parts = [quaver.decode_moment(*row, second=second, block_size=block_size) for row in rows]
    return _joined(parts, slot)


def _joined(parts: list[quaver.Tensor], slot: Slot) -> Tensor:
    tensors = [torch.from_numpy(part.numpy()) for part in parts]
    return torch.stack(tensors) if slot.stack else tensors[0]


def decode_by(book: Tensor, codes: Tensor, scales: Tensor, block_size: int) -> Tensor:
    """book[code] * scale, for any book. A moment that has only code 0 has been reset."""
    if scales.ndim > 1:
        rows = zip(codes, scales, strict=True)
        return torch.stack([decode_by(book, *row, block_size) for row in rows])
    scales = scales * codes.any()
    return ops.blockwise_dequantize(codes, scales, block_size=block_size, custom_book=book)


def steps_read(book: object, kind: Book) -> bool:
    """Whether C reads this book. Its versions differ in their last bits, which doesn't matter."""
    return _is_book(book) and any(
        torch.allclose(book.cpu(), known, rtol=1e-6, atol=0) for known in _known_books(kind)
    )


@functools.cache
def _known_books(kind: Book) -> tuple[Tensor, Tensor]:
    return step_book(kind), ops.code_book(kind)


def _is_book(book: object) -> TypeGuard[Tensor]:
    if not isinstance(book, Tensor) or book.is_meta:
        return False
    return book.shape == (256,) and book.dtype == torch.float32


def second_book(scales: Tensor) -> Tensor:
    """The book of a second moment that C reads."""
    return step_book("unsigned") if (scales < 0).any() else ops.code_book("unsigned")


def next_books(state: State) -> State:
    """The qmaps that this state's next step will make right."""
    return {
        key: step_book("unsigned", state[key].device)
        for _, key in _KEYS
        if steps_read(state.get(key), "unsigned") and state[key][-1] > 0
    }


def with_positive_scales(state: State) -> State:
    """The same values as bitsandbytes takes them, which needs an ascending book."""
    state = dict(state)
    for scales_key, key in _KEYS:
        scales = state.get(scales_key)
        is_whole = isinstance(scales, Tensor) and not is_distributed(scales)
        if is_whole and steps_read(state.get(key), "unsigned"):
            book = second_book(state[scales_key]).abs().to(state[key].device)
            state |= {scales_key: state[scales_key].abs(), key: book}
    return state


def with_negative_scales(saved: State) -> State:
    """Undoes `with_positive_scales`."""
    saved = dict(saved)
    for scales_key, key in _KEYS:
        book, scales = saved.get(key), saved.get(scales_key)
        is_wide = _is_book(book) and torch.equal(-book.cpu(), step_book("unsigned"))
        if is_wide and isinstance(scales, Tensor):
            saved |= {scales_key: 0 - scales, key: -saved[key]}  # 0 stays positive
    return saved
