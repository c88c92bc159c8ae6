"""A step: the parameters of all groups, as columns, in one call into C for each device.

There may be thousands of parameters, so few loops over them run in Python.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from itertools import islice, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from quaver import _native
from quaver._non_finite import NonFiniteWatch
from quaver._optimizer import entry_seed
from quaver.errors import ArgumentError, DeviceError
from quaver.torch._shards import is_distributed
from quaver.torch.optim._options import Options, Run, step_options_of
from quaver.torch.optim._sharded_step import share_norms
from quaver.torch.optim._state import State, completed, layout_of, record_current_stream, step_book


class _Watch(NonFiniteWatch):
    source = "quaver.torch.optim"
    advice = " torch.autograd.detect_anomaly() finds the operation that made them."

    def __init__(self, device: torch.device) -> None:
        self.flag = torch.zeros((), dtype=torch.float32, device=device)
        self._on_host = self.flag if self.flag.is_cpu else None

    def after_step(self) -> None:
        # Replays of a graph set the flag, and a later call outside of one finds it.
        if self.flag.is_cpu or not torch.cuda.is_current_stream_capturing():
            super().after_step()

    def _read(self, fetch: bool) -> Tensor:
        if self._on_host is None:
            self._on_host = torch.zeros((), dtype=torch.float32, device="cpu", pin_memory=True)
        if fetch and self.flag.is_cuda:
            self._on_host.copy_(self.flag, non_blocking=True)
        return self._on_host

    def _clear(self) -> None:
        self.flag.zero_()


class Stepper:
    """Holds what one step leaves for the next, none of which belongs in a checkpoint."""

    def __init__(self) -> None:
        self.grad_norm: Tensor | None = None
        self.watches: dict[torch.device, _Watch] = {}
        self.announced_stream: object = None  # the last one that torch's pinned allocator knows of
        self._column_caches: dict[torch.device, object] = defaultdict(_native.column_cache)
        self._last_position = 0

    def step(
        self,
        runs: Sequence[Run],
        state: MutableMapping[Tensor, State],
        scaling: Mapping[str, Tensor],
        position: int = 0,
    ) -> None:
        """Steps every parameter that has a gradient. A refused step changes nothing.

        Args:
            scaling: the `loss_scale` and `overflow` of qv_step_options, where there are any.
            position: of the first parameter among the optimizer's, which picks their draws.
        """
        step_options = step_options_of([run.group for run in runs])
        fresh: dict[Tensor, State] = {}
        tables: dict[torch.device, list[Options]] = defaultdict(list)
        offloaded: dict[torch.device, list[State]] = defaultdict(list)
        sharded: set[torch.device] = set()
        # A subclass of the facade's may call once for each parameter, in their order.
        begins_a_step, self._last_position = position <= self._last_position, position
        stepped = 0
        for run in runs:
            group = run.group
            by_device, has_shards = _rows_by_device(group["params"], group["seed"], position)
            for table in by_device:
                device = table["param"][0].device
                states = _add_state(table, run, _states_of(state, table["param"], stepped), fresh)
                stepped += len(states)
                tables[device].append(table)
                if has_shards:
                    sharded.add(device)
                if group["offload"] and device.type == "cuda":
                    offloaded[device] += states
            position += len(group["params"])
        if len(tables) > 1 and step_options["max_grad_norm"]:
            raise DeviceError("max_grad_norm needs all parameters on one device")

        for device, entries in tables.items():
            if device in offloaded:
                self._announce_stream(offloaded[device], device, bool(fresh))
            options = {**step_options, **self._outputs(step_options, device)}
            for field, tensor in scaling.items():
                options[field] = tensor.to(device, torch.float32)
            wholes = [table["param"] for table in entries]
            if device in sharded:
                share_norms(entries, options)
            _native.ops["optimizer_step"](None, (entries, self._column_caches[device]), options)
            for params in wholes:
                torch.autograd.graph.increment_version(params)
            if fresh:
                state.update(pair for pair in fresh.items() if pair[0].device == device)
        if begins_a_step:  # checked last, since a filter may turn the warning into an error
            for watch in self.watches.values():
                watch.after_step()

    def _outputs(self, step_options: Options, device: torch.device) -> dict[str, Tensor]:
        if device not in self.watches:
            self.watches[device] = _Watch(device)
        outputs = {"non_finite": self.watches[device].flag}
        if step_options["max_grad_norm"]:
            if self.grad_norm is None or self.grad_norm.device != device:
                self.grad_norm = torch.zeros((), dtype=torch.float32, device=device)
            outputs["grad_norm"] = self.grad_norm
        return outputs

    def _announce_stream(self, states: list[State], device: torch.device, is_new: bool) -> None:
        stream = torch.cuda.current_stream(device), len(states)
        has_changed = is_new or stream != self.announced_stream
        if has_changed and not torch.cuda.is_current_stream_capturing():
            record_current_stream(states, device)
            self.announced_stream = stream


@functools.lru_cache(maxsize=64)
def _seeds(first: int, count: int) -> list[int]:
    return list(range(first, first + count))


def _rows_by_device(params: list[Tensor], seed: int, position: int) -> tuple[list[Options], bool]:
    """A table for each device's parameters that have a gradient, and whether any is sharded."""
    grads = [param.grad for param in params]
    # The parameters come first: they tell the extension that host state may be pinned.
    table: dict[str, list[Any]] = {"param": params.copy(), "grad": grads}
    table["seed"] = _seeds(entry_seed(seed, position), len(params))
    if grads and _native.is_uniform(grads):
        return [table], False
    rows: dict[int, list[int]] = defaultdict(list)
    for row, gpu in enumerate(map(Tensor.get_device, params)):
        if grads[row] is not None:
            rows[gpu].append(row)
    has_subclass = bool(set(map(type, grads)) - {Tensor, type(None)})
    return [
        {field: list(map(column.__getitem__, chosen)) for field, column in table.items()}
        for chosen in rows.values()
    ], has_subclass and any(map(is_distributed, grads))


def _states_of(state: Mapping[Tensor, State], params: list[Tensor], start: int) -> list[State]:
    """Hashing a tensor runs Python, so first see if `state` has them in order from `start`."""
    stop = start + len(params)
    if stop <= len(state) and all(map(is_, islice(state, start, stop), params)):
        return list(islice(state.values(), start, stop))
    return list(map(state.get, params, repeat({})))


def _add_state(
    table: Options, run: Run, states: list[State], fresh: dict[Tensor, State]
) -> list[State]:
    """Gives the table its options and state, which it returns. New state also goes in `fresh`."""
    params, options = table["param"], run.options
    if isinstance(lr := options["lr"], Tensor) and not lr.is_cpu:
        options = {**options, "lr": None, "lr_tensor": lr.to(params[0].device, torch.float32)}
    _, fields, used, _ = layout_of(options)
    required = len(used) - ("absmax1" in used) - ("absmax2" in used)  # 32-bit state has no scales
    try:
        picked = _native.pick_columns(states, used, required)
    except KeyError:
        if params[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise ArgumentError(
                "take a step before capturing one: each replay would zero the new state"
            ) from None
        run, book_on = Run(run.group, options), functools.cache(step_book)
        states = list(map(completed, states, params, repeat(run), repeat(book_on)))
        fresh.update(zip(params, states, strict=True))
        picked = _native.pick_columns(states, used, required)
    table["options"] = options
    if "unsigned_second" in run.group:
        table["unsigned_second"] = [run.group["unsigned_second"]] * len(params)
    for key, column in picked.items():
        if len(fields[key]) == 1:
            table[fields[key][0]] = column
            continue
        for index, field in enumerate(fields[key]):  # the extension takes a pair for a slice
            table[field] = [None if stack is None else (stack, index) for stack in column]
    return states
