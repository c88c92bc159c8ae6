"""The state of a sharded parameter in a checkpoint, which loads on any number of ranks.

A rank's blocks start at its own first value, so their borders depend on the number of ranks. A
checkpoint therefore holds a scale for each *cell*: a piece of a row that no such border can cut.
Cells are split across ranks as their parameter is. Where rows are whole blocks, cells are blocks.
"""

import math

import torch
from torch import Tensor

from quaver.errors import CheckpointError
from quaver.torch._shards import (
    is_distributed,
    is_split_like,
    join_like,
    local,
    shard_like,
    split_dimensions,
)
from quaver.torch.optim._checkpoint import checked_tensor, saved_book
from quaver.torch.optim._codes import encode, second_book, steps_read
from quaver.torch.optim._options import Options
from quaver.torch.optim._state import Slot, State, slots_of, step_book

_CELL_SIZES = [1 << power for power in range(13)]  # up to the largest block


def _cell_size(param: Tensor, block_size: int) -> int:
    by_rows = set(split_dimensions(param).values()) <= {0}
    return math.gcd(math.prod(param.shape[1:]), block_size) if by_rows else 1


def _cells_shape(shape: tuple[int, ...], cell_size: int) -> tuple[int, ...]:
    if cell_size == 1 and len(shape) > 1:
        return tuple(shape)
    return shape[0], math.prod(shape[1:]) // cell_size


def _to_cells(scales: Tensor, shape: tuple[int, ...], cell_size: int, block_size: int) -> Tensor:
    """Block scales [..., blocks] of a tensor of `shape`, by cell."""
    cells = _cells_shape(shape, cell_size)
    if cell_size < block_size:
        scales = scales.repeat_interleave(block_size // cell_size, -1)
    return scales[..., : math.prod(cells)].reshape(*scales.shape[:-1], *cells).contiguous()


def export_state(state: State, param: Tensor, options: Options) -> State:
    """`state` with its moments and scales as DTensors. The rest is the same on every rank."""
    state, block_size = dict(state), options["block_size"]
    cell_size = _cell_size(param, block_size)
    for slot in (slot for slot in slots_of(state, options) if slot.values in state):
        leading = len(slot.stack)
        state[slot.values] = join_like(
            state[slot.values], (*slot.stack, *param.shape), param, leading
        )
        if slot.scales in state:
            cells = _to_cells(state[slot.scales], local(param).shape, cell_size, block_size)
            shape = *slot.stack, *_cells_shape(param.shape, cell_size)
            state[slot.scales] = join_like(cells, shape, param, leading)
    return state


def import_state(saved: State, param: Tensor, options: Options) -> State:
    """This rank's part of a saved state, sharded or whole, with its scales by block."""
    saved, block_size = dict(saved), options["block_size"]
    for slot in slots_of(saved, options):
        shape = *slot.stack, *param.shape
        values = checked_tensor(saved, slot.values, shape, torch.uint8, torch.float32)
        saved[slot.values] = own_part(values, slot.values, param, slot)
        scales = saved.get(slot.scales)
        if not isinstance(scales, Tensor) or values.dtype != torch.uint8:
            continue
        if scales.ndim == len(slot.stack) + 1:
            if not is_distributed(param):
                continue
            shape = *slot.stack, -(-param.numel() // block_size)
            scales = checked_tensor(saved, slot.scales, shape, torch.float32)
            scales = _to_cells(scales, param.shape, _cell_size(param, block_size), block_size)
        cell_size = _saved_cell_size(scales, slot, param)
        cells = own_part(scales.detach(), slot.scales, param, slot)
        _set_blocks(saved, slot, cells, cell_size, block_size)
    return saved


def _saved_cell_size(scales: Tensor, slot: Slot, param: Tensor) -> int:
    sizes = [size for size in _CELL_SIZES if _cell_size(param, size) == size]
    for size in sizes if param.ndim and scales.dtype == torch.float32 else ():
        if scales.shape == (*slot.stack, *_cells_shape(param.shape, size)):
            return size
    raise CheckpointError(
        f"{slot.scales} is {scales.dtype} {tuple(scales.shape)}, which are no scales for a "
        f"parameter of shape {tuple(param.shape)}"
    )


def own_part(tensor: Tensor, key: str, param: Tensor, slot: Slot) -> Tensor:
    if is_distributed(tensor) and not is_split_like(tensor, param, len(slot.stack)):
        raise CheckpointError(f"{key} is sharded in another way than its parameter")
    return local(shard_like(tensor, param, len(slot.stack)))


def _set_blocks(state: State, slot: Slot, cells: Tensor, cell_size: int, block_size: int) -> None:
    """Keeps the codes if each block's cells agree, as they do unless the borders have moved."""
    codes = state[slot.values]
    cells = cells.to(codes.device).flatten(len(slot.stack))
    if cell_size <= block_size:
        scales = cells[..., :: block_size // cell_size].contiguous()
        spread = scales.repeat_interleave(block_size // cell_size, -1)[..., : cells.shape[-1]]
        if torch.equal(spread, cells):
            state[slot.scales] = scales
            return
    book = saved_book(state, slot).clone()
    if slot.book == "unsigned" and steps_read(book, slot.book):
        book = second_book(cells)
    elif (cells <= 0).all() and (codes < len(book) - 1).all():  # a step's, where code 0 is a reset
        book[0] = 0
    entries = book.to(codes.device)[codes.int()]
    values = (entries.reshape(*cells.shape, cell_size) * cells[..., None]).view(codes.shape)
    state[slot.values], state[slot.scales] = encode(values, slot, block_size)
    state[slot.book_key] = step_book(slot.book)
