"""Groups and state, to and from those of torch.optim's Adam, AdamW, SGD, RMSprop and Adagrad."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quaver.errors import CheckpointError, UnsupportedError
from quaver.torch._shards import is_distributed, join_like
from quaver.torch.optim._checkpoint import checked_sign, checked_tensor, read_step
from quaver.torch.optim._codes import decode, encode
from quaver.torch.optim._options import KERNEL_DEFAULTS, STORAGE_DEFAULTS, UNSUPPORTED, Group, Run
from quaver.torch.optim._sharded_state import own_part
from quaver.torch.optim._state import State, completed, layout_of, shapes_of, step_book


class _Counterpart(NamedTuple):
    classes: str
    mark: str  # a key that only the groups of these classes have
    moments: tuple[str, ...]  # their keys for state1 and state2


_COUNTERPARTS = {
    "adam": _Counterpart("Adam or AdamW", "amsgrad", ("exp_avg", "exp_avg_sq")),
    "sgd": _Counterpart("SGD", "dampening", ("momentum_buffer",)),
    "rmsprop": _Counterpart("RMSprop", "centered", ("square_avg", "momentum_buffer")),
    "adagrad": _Counterpart("Adagrad", "lr_decay", ("sum",)),
}
_FLOAT_TYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64

_UNSUPPORTED = (*UNSUPPORTED.values(), "differentiable")
# Options that change the rule and that torch lacks, with the values that turn them off.
_RULE_OPTIONS = dict(max_grad_norm=None, percentile_clipping=100, skip_zeros=False, max_unorm=0.0)
_OUR_OPTIONS = (*_RULE_OPTIONS, *STORAGE_DEFAULTS, "block_size", "stochastic_rounding")


def methods_of(group: Group) -> list[str]:
    """The methods whose torch.optim classes may have saved this group."""
    return [method for method, each in _COUNTERPARTS.items() if each.mark in group]


def import_group(saved: Group, method: str) -> Group:
    """The hyperparameters of a group that torch saved, and what schedulers keep there."""
    savers = methods_of(saved)
    if not savers:
        raise CheckpointError(
            "this isn't the checkpoint of an optimizer of Quaver's or bitsandbytes', nor of "
            f"torch.optim's Adam, AdamW, SGD, RMSprop or Adagrad: a group has {', '.join(saved)}"
        )
    if method not in savers:
        classes = _COUNTERPARTS[savers[0]].classes
        raise CheckpointError(
            f"torch.optim's {classes} saved this, and the method here is {method}"
        )
    for name in filter(saved.get, _UNSUPPORTED):
        raise CheckpointError(f"it was saved with {name}=True, which Quaver doesn't support")
    dropped = *_UNSUPPORTED, *KERNEL_DEFAULTS, *_OUR_OPTIONS
    group = {key: value for key, value in saved.items() if key not in dropped}
    if "betas" in group:  # torch takes tensors too
        group["betas"] = tuple(map(float, group["betas"]))
    return group


def export_group(group: Group, method: str) -> Group:
    if method not in _COUNTERPARTS:
        raise UnsupportedError(f"torch.optim has no optimizer for the method {method}")
    for name, off in _RULE_OPTIONS.items():
        if group.get(name, off) != off:
            raise UnsupportedError(
                f"torch.optim has no {name}, and would go on without it. To accept that, set it to "
                f"{off} in the optimizer's param_groups first"
            )
    kept = {key: value for key, value in group.items() if key not in ("params", *_OUR_OPTIONS)}
    return {**copy.deepcopy(kept), "capturable": False}  # which torch offers only on a GPU


def import_state(saved: State, param: Tensor, run: Run) -> State:
    """This rank's part of torch's state under our keys, in 8 bits where the group asks for them."""
    method, layout = run.options["method"], layout_of(run.options)
    keys = _COUNTERPARTS[method].moments
    for key in saved.keys() - {"step", *keys}:
        raise CheckpointError(f"it has {key}, which {method} doesn't keep")
    # torch's SGD counts no steps. Ours needs to know only whether the first has been taken.
    step = int(saved.get(keys[0]) is not None) if method == "sgd" else read_step(saved)
    if step == 0:  # Adagrad's sum is then its initial value, which our first step adds
        return {}
    state: State = {"step": step}
    for key, slot in zip(keys, layout.slots, strict=True):
        if slot.values in layout.optional and saved.get(key) is None:
            continue
        whole = checked_tensor(saved, key, tuple(param.shape), *_FLOAT_TYPES)
        values = own_part(whole, key, param, slot).float()
        if not values.isfinite().all():
            raise CheckpointError(f"{key} holds NaN or Inf, so the saved run had diverged")
        state[slot.values] = checked_sign(values, key, slot)
        if slot.scales in shapes_of(param, run, {}):
            state[slot.values], state[slot.scales] = encode(values, slot, run.group["block_size"])
            state[slot.book_key] = step_book(slot.book)
    return state


def export_state(state: State, param: Tensor, run: Run) -> dict[str, Any]:
    method, step = run.options["method"], int(state.get("step", 0))
    count = torch.tensor(step, dtype=torch.float32, device="cpu")
    counted = {} if method == "sgd" else {"step": count}
    if step == 0 and method == "adagrad":  # only it has state before its first step
        initial = run.options["initial_accumulator"]
        return {**counted, "sum": torch.full_like(param, initial, dtype=torch.float32)}
    if step == 0:
        return {}
    state, moments = completed(state, param, run), {}
    for key, slot in zip(_COUNTERPARTS[method].moments, layout_of(run.options).slots, strict=True):
        values = state.get(slot.values)
        if slot.scales in state:
            values = decode(state, slot, run.group["block_size"])
            if slot.book == "signed" and "absmax2" in state:  # both codes 0: a reset, in any block
                values.masked_fill_((state["state1"] | state["state2"]).cpu() == 0, 0)
        if values is not None:
            moments[key] = values.to(param.device, copy=slot.scales not in state)
    if is_distributed(param):
        moments = {key: join_like(part, param.shape, param) for key, part in moments.items()}
    return {**counted, **moments}
