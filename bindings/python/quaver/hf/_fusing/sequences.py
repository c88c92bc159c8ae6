"""transformers' attention mask as the table of sequences that C's attention takes.

The mask is what the ordinary path obeys, so padding, packing and windows need no rules here. Any
mask has a table if each token sees one unbroken range of keys. Reading a mask waits for its device
once, and the table is made on the host.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from quaver.hf._fusing.operands import NotFusedError

Integers = npt.NDArray[np.signedinteger[Any]]

_HIDDEN = -1e4  # or less, in a mask that is added to the scores
_BIASED = -1  # in place of a query's count of keys
_SMALL_MASK = 1 << 14  # values, which the host reads faster than it could launch the kernels
_CHUNK = 1 << 26  # values, as torch widens them all to sum them


class Sequences(NamedTuple):
    rows: Integers  # [S]: each one's row of the batch
    table: Integers  # [S, 4], as qv_sequence, but the first key counts from the start of that row
    window: int
    queries: int  # as in qv_block_options

    def laid_out(self, keys_a_row: int, first_key: int = 0) -> Integers:
        """The table for keys that have so many places for each row of the batch."""
        table = self.table.astype(np.int32, order="C")
        table[:, 2] += self.rows * keys_a_row + first_key
        return table


def _ranges(mask: Tensor) -> Tensor:
    """From [batch, queries, keys], how many keys each query sees, the first, and the last's end."""
    visible = mask if mask.dtype == torch.bool else mask == 0
    shown = visible.view(torch.uint8)
    count = shown.sum(-1)
    if visible is not mask:
        count = count.where((visible | (mask <= _HIDDEN)).all(-1), _BIASED)
    return torch.stack([count, shown.argmax(-1), mask.shape[-1] - shown.flip(-1).argmax(-1)])


def _read_ranges(mask: Any, batch: int, queries: int, keys: int) -> Integers:
    """[3, batch, queries]. A static cache's mask has further columns than `keys`."""
    is_dense = type(mask) is Tensor and mask.ndim == 4 and mask.shape[1:3] == (1, queries)
    if not is_dense or mask.shape[0] not in (1, batch) or mask.shape[3] < keys:
        raise NotFusedError("the attention mask isn't [batch, 1, queries, keys]")
    if mask.requires_grad:
        raise NotFusedError("the attention mask holds biases")
    if mask.numel() <= _SMALL_MASK:
        ranges = _ranges(mask.cpu()[:, 0])
    else:
        chunks = mask[:, 0].split(max(1, _CHUNK * queries // mask.numel()), 1)
        ranges = torch.cat([_ranges(each) for each in chunks], 2).cpu()
    return np.broadcast_to(ranges.numpy(), (3, batch, queries))


def read_mask(mask: Any, x: Tensor, past: int, window: int) -> Sequences:
    """For x [batch, queries, width] after `past` cached keys. No mask means a causal one."""
    batch, queries, _ = x.shape
    keys = past + queries
    if mask is None:
        table = np.array([[n * queries, queries, 0, keys] for n in range(batch)])
        return Sequences(np.arange(batch), table, 0, queries)

    count, first, end = _read_ranges(mask, batch, queries, keys)
    sees = count > 0
    if count.min() == _BIASED:
        raise NotFusedError("the attention mask holds biases")
    if (sees & (end > keys)).any():
        raise NotFusedError("the attention mask shows keys that the cache doesn't hold")
    if (sees & (end - first != count)).any():
        raise NotFusedError("the attention mask has gaps, as with padding between tokens")
    window = window if queries > 1 and count.max() <= window else 0

    # A token continues the sequence of the one before if it sees one more key, within the window.
    continues = np.zeros((batch, queries + 1), bool)
    if queries > 1:
        grows = sees[:, 1:] & sees[:, :-1] & (end[:, 1:] == end[:, :-1] + 1)
        continues[:, 1:-1] = grows & (first[:, 1:] == first[:, :-1] + (count[:, :-1] == window))
    starts, lasts = (np.flatnonzero(sees & ~each) for each in (continues[:, :-1], continues[:, 1:]))
    first_keys, lengths = first.ravel()[starts], lasts + 1 - starts
    table = np.array([starts, lengths, first_keys, end.ravel()[lasts] - first_keys]).T
    is_even = len(table) == batch and (lengths == queries).all()
    return Sequences(starts // queries, table, window, queries if is_even else 0)


def after_padding(padding: Integers, keys: int) -> Sequences:
    """For one query in each row of the batch, which sees all keys but so many at the start."""
    rows = np.arange(len(padding))
    return Sequences(rows, np.array([rows, np.ones_like(rows), padding, keys - padding]).T, 0, 1)


def without_idle_queries(table: Tensor, grad_y: Tensor) -> Tensor:
    """For a backward pass, empties each sequence of a single query whose gradient is zero.

    A token of right padding sees the tokens before the padding, so each is such a sequence.
    """
    counts = grad_y.any(-1)[table[:, 0]] | (table[:, 1] > 1)
    return table * counts[:, None]
