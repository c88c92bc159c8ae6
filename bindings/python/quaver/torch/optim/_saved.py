"""An optimizer's groups and state, to and from a file.

C stores each group's options. Its other keys, such as a scheduler's initial_lr, are its extra.
"""

import itertools
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quaver import _native
from quaver._file import File
from quaver._notes import malformed, note_text, read_note
from quaver._optimizer import OptimizerState, entry_seed
from quaver._tensor import asarray
from quaver._writer import Writer
from quaver.errors import CheckpointError
from quaver.torch.optim._base import Optimizer8bit
from quaver.torch.optim._options import Group, Options, group_of
from quaver.torch.optim._state import State, completed, layout_of, step_book

# The first two follow the optimizer that loads, and the last is saved with the step's options.
_NOT_NOTED = ("params", "param_names", "max_grad_norm")
_POSITION = "quaver.position"  # of a group that has no parameter to be known by
_VERSION_1_GROUPS = "quaver.torch.param_groups"  # a list of extras, each with its "params"


def add_optimizer(writer: Writer, optimizer: Optimizer8bit, names: Sequence[Sequence[str]]) -> None:
    """Lists the state of the parameters, which have these names in each group."""
    states, positions = optimizer.state_dict()["state"], itertools.count()
    runs = optimizer._runs(optimizer.param_groups)
    for index, (run, group_names) in enumerate(zip(runs, names, strict=True)):
        options, frozen = _full_options(optimizer, run.group), []
        extra = _values_to_note(run.group, group_of(options))
        text = note_text(extra)
        for param, name, position in zip(run.group["params"], group_names, positions, strict=False):
            if not states.get(position) and not param.requires_grad:
                frozen.append(name)
                continue
            # In full, so that C can step it.
            tensors = _entry_tensors(completed(states.get(position, {}), param, run), options)
            state = OptimizerState(tensors, options, entry_seed(run.group["seed"], position))
            writer._add_grouped_state(name, _like(param), state, extra=text)
        if frozen or not group_names:
            members = {"params": frozen} if frozen else {"params": [], _POSITION: index}
            writer._call(_native.writer_add_empty_group, options, note_text(extra | members))
    writer.add_step_options({"max_grad_norm": optimizer.param_groups[0]["max_grad_norm"]})


def read_optimizer(
    file: File, optimizer: Optimizer8bit, names: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """A state dict for the optimizer. The entries' options, which every language writes, win."""
    optimized = set(file.optimized)
    for name in sorted(optimized.difference(*names)):
        raise CheckpointError(f"the file has state for {name}, which the optimizer doesn't train")
    saved_groups = _saved_groups(file)
    if not optimized and not saved_groups:
        raise CheckpointError("the file holds no optimizer state")
    step_options, positions = file.load_step_options(), itertools.count()
    result: dict[str, Any] = {"state": {}, "param_groups": []}
    noted = _noted_values(saved_groups, names)
    for own, group_names, values in zip(optimizer.param_groups, names, noted, strict=True):
        rows = list(zip(group_names, own["params"], positions, strict=False))
        entries = {
            position: (name, param, file.load_optimizer_state(name, _like(param)))
            for name, param, position in rows
            if name in optimized
        }
        group = {**own, **values}
        if entries:
            group = _group_with_options(optimizer, own, values, list(entries.values()))
            _adopt_seed(group, entries)
        if "max_grad_norm" in step_options:
            group["max_grad_norm"] = step_options["max_grad_norm"] or None
        group.update(params=[position for *_, position in rows], method=optimizer._method)
        result["state"] |= {position: _state(saved) for position, (*_, saved) in entries.items()}
        result["param_groups"].append(group)
    return result


_Entry = tuple[str, Tensor, OptimizerState]  # a parameter's name, itself, and what was saved of it


def _group_with_options(
    optimizer: Optimizer8bit, own: Group, noted: Group, entries: Sequence[_Entry]
) -> Group:
    first, _, (_, options, _) = entries[0]
    for name, _, saved in entries:
        for field in _differences(saved.options, options):
            raise CheckpointError(
                f"{name} was saved with {field}={saved.options[field]} and "
                f"{first} with {options[field]}; put them in different groups"
            )
    restored = group_of(options) if options["method"] == optimizer._method else {}
    for group in {**own, **restored, **noted}, {**own, **noted, **restored}:
        if not (differences := _differences(_full_options(optimizer, group), options)):
            return group
    raise CheckpointError(
        f"the state was saved with {differences[0]}={options[differences[0]]!r}, which "
        f"{type(optimizer).__name__} doesn't offer"
    )


def _adopt_seed(group: Group, entries: Mapping[int, _Entry]) -> None:
    """A group has one seed. Other draws are as good, so a misfit costs only exact repetition."""
    if not group["stochastic_rounding"]:
        return
    rounded = {at: entry for at, entry in entries.items() if entry[1].element_size() == 2}
    seeds = {position: saved.seed for position, (*_, saved) in (rounded or entries).items()}
    for seed in group["seed"], next(iter(seeds.values())) >> 32:
        if all(saved == entry_seed(seed, position) for position, saved in seeds.items()):
            group["seed"] = seed
            return
    if rounded:
        warnings.warn(
            f"the saved seeds in the group of {rounded[min(rounded)][0]} aren't (seed << 32) + "
            "position, as after reordering parameters, so stochastic rounding takes other draws",
            stacklevel=4,
        )


def _full_options(optimizer: Optimizer8bit, group: Group) -> Options:
    ((_, options),) = optimizer._runs([group])
    return _native.optimizer_with_defaults(options)


def _differences(options: Options, others: Options) -> list[str]:
    return [field for field, value in others.items() if options[field] != value]


def _like(param: Tensor) -> Any:
    """A host array of the parameter's shape, which is all that C checks state against."""
    one = np.zeros(1, np.float32)
    return asarray(np.lib.stride_tricks.as_strided(one, param.shape, (0,) * param.ndim))


def _entry_tensors(state: State, options: Options) -> dict[str, Any]:
    return {
        field: asarray(part.cpu().numpy())
        for key, fields in layout_of(options).fields.items()
        if key in state
        for field, part in zip(fields, state[key] if fields[1:] else [state[key]], strict=True)
    }


def _state(saved: OptimizerState) -> State:
    state, layout = {}, layout_of(saved.options)
    for key, fields in layout.fields.items():
        if fields[0] in saved.tensors:
            parts = [torch.from_numpy(saved.tensors[field].numpy()) for field in fields]
            state[key] = torch.stack(parts) if fields[1:] else parts[0]
    return state | {s.book_key: step_book(s.book) for s in layout.slots if s.scales in state}


def _values_to_note(group: Group, in_entries: Group) -> Group:
    noted = {}
    for key, given in group.items():
        value = given.item() if isinstance(given, Tensor) and given.numel() == 1 else given
        is_held = key in _NOT_NOTED or (key in in_entries and in_entries[key] == value)
        if isinstance(key, str) and _fits_json(value) and not is_held:
            noted[key] = value
    return noted


def _fits_json(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_fits_json, value))
    return (
        not math.isnan(value) if isinstance(value, float) else isinstance(value, int | str | None)
    )


def _saved_groups(file: File) -> list[Group]:
    """Each one's "params", and the keys that their entries don't hold."""
    stored, owners = _native.file_groups(file._capsule)
    groups = {name: json.loads(extra) for name, (_, extra) in stored.items()}
    stateless = [
        group_of(stored[name][0]) | each for name, each in groups.items() if "params" in each
    ]
    stateless.sort(key=lambda group: at if isinstance(at := group.pop(_POSITION, 0), int) else 0)
    members: dict[str, list[str]] = {}
    for param, name in owners.items():
        if name is not None:
            members.setdefault(name, []).append(param)
    saved = [groups[name] | {"params": params} for name, params in members.items()]
    saved += stateless + read_note(file.metadata, _VERSION_1_GROUPS, list)
    for group in saved:
        listed = group.get("params") if isinstance(group, dict) else None
        if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
            key = "quaver.group" if group in stateless else _VERSION_1_GROUPS
            raise malformed(key, 'each group must list its parameters\' names as "params"')
    return saved


def _noted_values(saved: list[Group], names: Sequence[Sequence[str]]) -> list[Group]:
    """What was noted with each group's parameters. Empty groups pair up in their order."""
    owners = {name: index for index, group in enumerate(saved) for name in group["params"]}
    empty = (index for index, group in enumerate(saved) if not group["params"])
    merged: list[Group] = [{} for _ in names]
    for values, own in zip(merged, names, strict=True):
        indices = {owners[name] for name in own if name in owners}
        for index in sorted(indices) if own else itertools.islice(empty, 1):
            for key, value in saved[index].items():
                if key not in _NOT_NOTED and values.setdefault(key, value) != value:
                    raise CheckpointError(
                        f"the group of {own[0]} joins saved groups that have {key}={values[key]} "
                        f"and {key}={value}; keep them apart"
                    )
        if isinstance(values.get("betas"), list):
            values["betas"] = tuple(values["betas"])
    return merged
