"""The peer's hyperparameters, as the groups of one of Quaver's own optimizers."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from quaver._names import choice_index
from quaver.compat._optimizers.manager import Config
from quaver.errors import UnsupportedError
from quaver.torch import optim

# The peer's LAMB is Adam with a limit on the update's norm, and its LARS is that for SGD.
_CLASSES: dict[str, type[optim.Optimizer8bit]] = {
    "adam": optim.AdamW8bit,
    "lamb": optim.LAMB8bit,
    "ademamix": optim.AdEMAMix8bit,
    "lion": optim.Lion8bit,
    "momentum": optim.SGD8bit,
    "lars": optim.SGD8bit,
    "rmsprop": optim.RMSprop8bit,
    "adagrad": optim.Adagrad8bit,
}
NAMES = tuple(_CLASSES)
_BETAS = {
    "momentum": ("momentum", "dampening"),
    "lars": ("momentum", "dampening"),
    "rmsprop": ("alpha", "momentum"),
}
_NO_LIMIT = 1e30


@functools.cache
def _prototype(name: str) -> optim.Optimizer8bit:
    choice_index("optimizer_name", name, NAMES)
    kind: Any = _CLASSES[name]
    prototype: optim.Optimizer8bit = kind([torch.zeros(1, device="cpu")])
    return prototype


def new_engine(name: str) -> optim.Optimizer8bit:
    """An optimizer whose `state` and `param_groups` are the caller's to assign."""
    return type(_prototype(name))([torch.zeros(1, device="cpu")])  # type: ignore[call-arg]


def engine_group(name: str, config: Config, params: Iterable[Tensor]) -> Config:
    """Keys that the two share, such as lr or Quaver's own block_size, pass through."""
    if not config.get("block_wise", True):
        raise UnsupportedError("block_wise=False isn't supported: 8-bit state is always block-wise")
    if config.get("amsgrad"):
        raise UnsupportedError("amsgrad=True isn't supported")
    group = {key: config.get(key, value) for key, value in _prototype(name).defaults.items()}
    group.update(zip(_BETAS.get(name, ()), config["betas"], strict=False))
    group.update(params=list(params), offload=config.get("is_paged", False))
    if name == "lamb":
        group.update(trust_coefficient=config.get("max_unorm") or _NO_LIMIT, max_trust_ratio=1.0)
    return group


def limits_afterwards(name: str, config: Config) -> bool:
    """Whether there is a `max_unorm` that the method itself doesn't apply."""
    return name != "lamb" and config.get("max_unorm", 0.0) > 0


@torch.no_grad()
def step_with_limits(engine: optim.Optimizer8bit, limits: list[tuple[Tensor, Config]]) -> None:
    """Steps, then shortens those parameters' moves to at most lr * max_unorm * |p|."""
    starts = [param.clone() for param, _ in limits]
    engine._step()  # the facade's own step has run torch's hooks
    for start, (param, config) in zip(starts, limits, strict=True):
        move = param.float() - start
        allowed = config["lr"] * config["max_unorm"] * start.float().norm()
        share = torch.where(allowed > 0, allowed / move.norm(), 1.0).clamp(max=1.0)
        param.copy_(start + share * move)
