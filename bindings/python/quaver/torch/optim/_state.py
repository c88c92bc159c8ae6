"""The state that C describes for a parameter, under bitsandbytes' keys."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quaver import _native
from quaver._moments import wide_book
from quaver._names import DTYPES, Book
from quaver.torch._shards import local
from quaver.torch.functional import code_book
from quaver.torch.optim._options import Options, Run

State = dict[str, Any]

TRUST_KEYS = ("weight_norm", "step_norm", "trust_ratio")
STREAMED_KEYS = ("state1", "absmax1", "state2", "absmax2")
_OTHER_KEYS = {"step": "step", "trust": "trust", "norm_history": "gnorm_vec"}


class Slot(NamedTuple):
    """The keys of state1 or state2, and the moments of the C API that it holds, stacked if two."""

    values: str
    scales: str
    book_key: str
    moments: tuple[str, ...]

    @property
    def book(self) -> Book:
        return "unsigned" if self.moments == ("second",) else "signed"

    @property
    def stack(self) -> tuple[int, ...]:
        return (len(self.moments),) if len(self.moments) > 1 else ()


class Layout(NamedTuple):
    """All that a method's state can hold."""

    slots: tuple[Slot, ...]
    fields: dict[str, tuple[str, ...]]  # of qv_optimizer_entry, by the key that holds them
    used: tuple[str, ...]  # the keys that a step reads, the scales last
    optional: frozenset[str]  # the keys that a run may be without


def layout_of(options: Options) -> Layout:
    return _layout(_native.optimizer_describe_state(options, 8, 0))


@functools.cache
def _layout(described: tuple[tuple[str, int, int, int, int], ...]) -> Layout:
    is_used = {field: used for field, _, _, used, _ in described}
    is_optional = {field: optional for field, *_, optional in described}
    held = [tuple(filter(is_used.__contains__, each)) for each in (["first", "slow"], ["second"])]
    held = sorted(filter(None, held), key=lambda moments: is_optional[moments[0]])
    slots = [Slot(f"state{n}", f"absmax{n}", f"qmap{n}", each) for n, each in enumerate(held, 1)]
    fields: dict[str, tuple[str, ...]] = {slot.values: slot.moments for slot in slots}
    fields |= {key: (field,) for field, key in _OTHER_KEYS.items() if field in is_used}
    fields |= {slot.scales: tuple(f"{each}_scales" for each in slot.moments) for slot in slots}
    used = tuple(key for key, each in fields.items() if is_used[each[0]])
    optional = frozenset(key for key, each in fields.items() if is_optional[each[0]])
    return Layout(tuple(slots), fields, used, optional)


def slots_of(state: State, options: Options) -> list[Slot]:
    """Those that `state` must have, and a momentum if it has one, whatever beta1 is just now."""
    slots, _, _, optional = layout_of(options)
    held = state.keys()
    return [s for s in slots if s.values not in optional or held & {s.values, s.scales}]


def shapes_of(param: Tensor, run: Run, state: State) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The shape and dtype of each key on this rank. `state` keeps its width, if it has one."""
    first, part = state.get("state1"), local(param)
    bits = run.group["optim_bits"] if param.numel() >= run.group["min_8bit_size"] else 32
    if isinstance(first, Tensor):
        bits = 8 if first.dtype == torch.uint8 else 32
    described = _native.optimizer_describe_state(run.options, int(bits), part.numel())
    by_field = {row[0]: row[1:3] for row in described}
    shapes = {}
    for key, fields in layout_of(run.options).fields.items():
        if fields[0] in by_field:
            dtype, length = by_field[fields[0]]
            shape = {"step": (), "state1": part.shape, "state2": part.shape}.get(key, (length,))
            stack = (len(fields),) if len(fields) > 1 else ()
            shapes[key] = (*stack, *shape), getattr(torch, DTYPES[dtype])
    return shapes


def new_state(key: str, shape: tuple[int, ...], dtype: Any, param: Tensor, run: Run) -> Tensor:
    """Zeros, where the group keeps this key."""
    is_offloaded = key in STREAMED_KEYS and run.group["offload"] and param.is_cuda
    if is_offloaded and local(param).numel():  # torch pins no empty tensor
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)
    return torch.zeros(shape, dtype=dtype, device=local(param).device)


def step_book(kind: Book, device: torch.device | str = "cpu") -> Tensor:
    """The qmap of a moment that a step has stored. Its scales are negative (see _codes.py)."""
    if kind == "signed":
        return code_book(kind, device)
    return torch.from_numpy(-wide_book().numpy()).to(device)


def completed(
    state: State, param: Tensor, run: Run, book_on: Callable[..., Tensor] = step_book
) -> State:
    """`state` with zeros for all that a step needs of it. A cached `book_on` shares the books."""
    state, layout = dict(state), layout_of(run.options)
    for key, (shape, dtype) in shapes_of(param, run, state).items():
        if key in layout.used and key not in state:
            state[key] = new_state(key, shape, dtype, param, run)
    for slot in layout.slots:
        if slot.scales in state and slot.book_key not in state:
            state[slot.book_key] = book_on(slot.book, state[slot.values].device)
    if "trust" in state:
        state.update(zip(TRUST_KEYS, state["trust"], strict=True))
    return state


def record_current_stream(states: Iterable[State], device: torch.device) -> None:
    """Keeps torch from reusing pinned state, once freed, before the stream is done with it.

    Its pinned allocator learns of a stream only from an asynchronous copy, so make a tiny one.
    """
    for state in states:
        for tensor in map(state.get, STREAMED_KEYS):
            if tensor is not None and tensor.is_cpu:
                tensor.view(-1)[:1].to(device, non_blocking=True)
