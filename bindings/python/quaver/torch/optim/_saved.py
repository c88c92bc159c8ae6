"""An optimizer's groups and state, to and from a file's entries in the C API's terms."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quaver import _native
from quaver._file import File, OptimizerState, shared_options
from quaver._optimizer import entry_seed
from quaver._tensor import asarray
from quaver._writer import Writer
from quaver.errors import CheckpointError
from quaver.torch.functional import code_book
from quaver.torch.optim._base import Optimizer8bit
from quaver.torch.optim._state import Group, State, StateMaker, extras_of, slots_of

# What only PyTorch keeps, such as a scheduler's initial_lr. Other languages may drop it.
_GROUPS_NOTE = "quaver.torch.param_groups"

# The keys that a group may have for an option, where they aren't the option's own name.
_GROUP_KEYS = {
    "beta1": ("momentum",),
    "beta2": ("alpha",),
    "decoupled_decay": ("decoupled_weight_decay", "adam_w_mode"),
    "clip_percentile": ("percentile_clipping",),
    "initial_accumulator": ("initial_accumulator_value",),
    "alpha_warmup": ("t_alpha",),
    "beta3_warmup": ("t_beta3",),
    "max_weight_norm": ("clamp_value",),
}
_NONE_FOR_ZERO = ("t_alpha", "t_beta3", "clamp_value", "max_trust_ratio")


def add_optimizer(writer: Writer, optimizer: Optimizer8bit, names: Sequence[Sequence[str]]) -> None:
    """Lists the state of the parameters, which have these names in each group."""
    saved = optimizer.state_dict()
    for group, listed, group_names in zip(
        optimizer.param_groups, saved["param_groups"], names, strict=True
    ):
        options = _full_options(optimizer, group)
        for param, position, name in zip(
            group["params"], listed["params"], group_names, strict=True
        ):
            state = saved["state"].get(position)
            if not state and param.requires_grad:  # so that another language can start it
                state = StateMaker().complete({}, param, group, options)
            if state:
                seed = entry_seed(group["seed"], position)
                entry = {"options": options, "param": _stand_in(param), "seed": seed}
                writer.add_optimizer_state(name, entry | _entry_fields(state, options))
    first = optimizer.param_groups[0]
    writer.add_step_options({"max_grad_norm": first["max_grad_norm"]})
    writer.set_metadata(_GROUPS_NOTE, json.dumps(list(map(_plain_values, optimizer.param_groups))))


def read_optimizer(
    file: File, optimizer: Optimizer8bit, names: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """A state dict for the optimizer. The entries' options, which every language writes, win."""
    optimized = set(file.optimized)
    for name in sorted(optimized.difference(*names)):
        raise CheckpointError(f"the file has state for {name}, which the optimizer doesn't train")
    notes = _read_notes(file, len(names))
    if not optimized and _GROUPS_NOTE not in file.metadata:
        raise CheckpointError("the file holds no optimizer state")
    result: dict[str, Any] = {"state": {}, "param_groups": []}
    start = 0
    for own, note, group_names in zip(optimizer.param_groups, notes, names, strict=True):
        positions = range(start, start + len(group_names))
        start = positions.stop
        group = {**own, **note, "params": list(positions)}
        group["max_grad_norm"] = file.load_step_options()["max_grad_norm"] or None
        states = {
            position: (name, file.load_optimizer_state(name, _stand_in(param)))
            for position, name, param in zip(positions, group_names, own["params"], strict=True)
            if name in optimized
        }
        if states:
            options, seed = shared_options(dict(states.values()), list(states))
            _adopt_options(optimizer, group, options)
            if options["stochastic_rounding"] and group["seed"] % 2**32 != seed:
                group["seed"] = seed
        result["state"] |= {position: _state(saved) for position, (_, saved) in states.items()}
        result["param_groups"].append(group)
    return result


def _full_options(optimizer: Optimizer8bit, group: Group) -> dict[str, Any]:
    options = {**optimizer._options(group), "lr": float(group["lr"])}
    return _native.with_defaults("qv_optimizer_options", options)


def _stand_in(param: Tensor) -> Any:
    """A host array of the parameter's shape, which is all that the core checks state against."""
    one = np.zeros(1, np.float32)
    return asarray(np.lib.stride_tricks.as_strided(one, param.shape, (0,) * param.ndim))


def _entry_fields(state: State, options: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"step": state["step"], **{field: state[key] for key, field, _ in extras_of(options)}}
    for slot in slots_of(options):
        for key, suffix in (slot.values, ""), (slot.scales, "_scales"):
            if key in state:
                parts = state[key] if slot.stack else [state[key]]
                fields.update(zip((each + suffix for each in slot.moments), parts, strict=True))
    return {field: tensor.cpu().numpy() for field, tensor in fields.items()}


def _state(saved: OptimizerState) -> State:
    fields = {field: torch.from_numpy(tensor.numpy()) for field, tensor in saved.tensors.items()}
    state = {"step": fields["step"]}
    state |= {key: fields[field] for key, field, _ in extras_of(saved.options) if field in fields}
    for slot in slots_of(saved.options):
        for key, suffix in (slot.values, ""), (slot.scales, "_scales"):
            if slot.moments[0] + suffix in fields:
                parts = [fields[moment + suffix] for moment in slot.moments]
                state[key] = torch.stack(parts) if slot.stack else parts[0]
        if slot.scales in state:
            state[slot.book_key] = code_book(slot.book)
    return state


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _plain_values(group: Group) -> dict[str, Any]:
    values = {
        key: value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        for key, value in group.items()
    }
    return {key: value for key, value in values.items() if key != "params" and _is_plain(value)}


def _read_notes(file: File, count: int) -> list[dict[str, Any]]:
    try:
        notes = [dict(note) for note in json.loads(file.metadata.get(_GROUPS_NOTE, "[]"))]
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"the metadata {_GROUPS_NOTE} is malformed: {error}") from None
    if notes and len(notes) != count:
        raise CheckpointError(f"the file has {len(notes)} groups; the optimizer has {count}")
    for note in notes:
        if isinstance(note.get("betas"), list):
            note["betas"] = tuple(note["betas"])
    return notes or [{}] * count


def _differences(optimizer: Optimizer8bit, group: Group, options: Mapping[str, Any]) -> list[str]:
    own = _full_options(optimizer, group)
    return [field for field, value in options.items() if own[field] != value]


def _adopt_options(optimizer: Optimizer8bit, group: Group, options: Mapping[str, Any]) -> None:
    """Rewrites the group until it stands for these options."""
    differences = _differences(optimizer, group, options)
    for field in () if "method" in differences else differences:
        value = options[field] != "none" if field == "bias_correction" else options[field]
        for key in filter(group.__contains__, _GROUP_KEYS.get(field, (field,))):
            group[key] = None if key in _NONE_FOR_ZERO and value == 0 else value
    if "betas" in group and "method" not in differences:
        group["betas"] = tuple(options[f"beta{n + 1}"] for n in range(len(group["betas"])))
    for field in _differences(optimizer, group, options):
        raise CheckpointError(
            f"the state was saved with {field}={options[field]!r}, which "
            f"{type(optimizer).__name__} doesn't offer"
        )
