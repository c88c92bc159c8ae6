"""A group's tensors as the columns that the extension takes. Few loops here run in Python."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice, repeat
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from quaver import _native
from quaver.torch._shards import is_distributed
from quaver.torch.optim._state import State, extras_of, slots_of


class Rows(NamedTuple):
    """Parameters on one device that have a gradient."""

    params: list[Tensor]
    grads: list[Any]
    positions: Sequence[int]  # among all of the optimizer's
    has_shards: bool


def rows_by_device(params: list[Tensor], first_position: int) -> list[Rows]:
    grads = [param.grad for param in params]
    gpus = list(map(Tensor.get_device, params))
    positions = range(first_position, first_position + len(params))
    kinds = set(map(type, grads))
    has_shards = bool(kinds - {Tensor, type(None)}) and any(map(is_distributed, grads))
    if len(set(gpus)) == 1 and type(None) not in kinds:
        return [Rows(params, grads, positions, has_shards)]
    rows: dict[int, list[int]] = defaultdict(list)
    for row, grad in enumerate(grads):
        if grad is not None:
            rows[gpus[row]].append(row)

    def pick(column: Sequence[Any], chosen: list[int]) -> list[Any]:
        return list(map(column.__getitem__, chosen))

    return [
        Rows(pick(params, each), pick(grads, each), pick(positions, each), has_shards)
        for each in rows.values()
    ]


def states_of(state: Mapping[Tensor, State], params: list[Tensor], start: int) -> list[State]:
    """Hashing a tensor runs Python, so first see if `state` has them in order from `start`."""
    stop = start + len(params)
    if stop <= len(state) and all(map(is_, islice(state, start, stop), params)):
        return list(islice(state.values(), start, stop))
    return list(map(state.get, params, repeat({})))


def state_columns(states: list[State], options: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Raises KeyError if some state has yet to be made."""
    slots = slots_of(options)
    fields = {"step": "step", **{key: field for key, field, _ in extras_of(options)}}
    required = *fields, *(slot.values for slot in slots)
    keys = *required, *(slot.scales for slot in slots)
    picked = _native.pick_columns(states, keys, len(required))
    columns = {field: picked[key] for key, field in fields.items()}
    for slot in slots:
        for index, moment in enumerate(slot.moments):
            for field, key in (moment, slot.values), (f"{moment}_scales", slot.scales):
                columns[field] = _slices(picked[key], index) if slot.stack else picked[key]
    return columns


def _slices(column: list[Any], index: int) -> list[Any]:
    return [None if tensor is None else (tensor, index) for tensor in column]
