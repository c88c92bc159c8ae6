"""bitsandbytes' base classes. They keep its groups and state, and step as Quaver's own do."""

import copy
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from quaver.compat._optimizers import engine as engines
from quaver.compat._optimizers.manager import Config, GlobalOptimManager
from quaver.compat._optimizers.update import update
from quaver.compat._signatures import bind
from quaver.errors import UnsupportedError
from quaver.torch import functional as ops
from quaver.torch._shards import is_distributed
from quaver.torch.optim import _checkpoint, _codes, _torch_optim
from quaver.torch.optim._front_end import FrontEnd
from quaver.torch.optim._options import Group, Run, check_runs, defaults_of
from quaver.torch.optim._state import State, completed, step_book

_ARGS = dict(
    optim_bits=32,
    min_8bit_size=4096,
    max_unorm=0.0,
    skip_zeros=False,
    percentile_clipping=100,
    block_wise=True,
)
_GROUP_EXTRAS = dict(alpha=0.0, t_alpha=None, t_beta3=None)
_BITSANDBYTES_KEYS = ("betas", "eps", "is_paged", *_ARGS, *_GROUP_EXTRAS)


class Optimizer8bit(FrontEnd):
    """Steps all parameters in one call, or one by one if a subclass brings its own `init_state`
    or `update_step`."""

    __module__ = "quaver.compat.optim"
    optimizer_name: str = ""

    def __init__(
        self, params: ParamsT, defaults: Config, optim_bits: int = 32, is_paged: bool = False
    ) -> None:
        super().__init__(params, defaults)
        self.args: Any = SimpleNamespace(**{**_ARGS, "optim_bits": optim_bits})
        self.is_paged, self.initialized = is_paged, False
        self.name2qmap: dict[str, Tensor] = {}
        if optim_bits == 8:
            self.fill_qmap()

    @property
    def mng(self) -> GlobalOptimManager:
        """The manager whose overrides apply."""
        return GlobalOptimManager.get_instance()

    def fill_qmap(self) -> None:
        """Puts the signed and unsigned books in `name2qmap`, as "dynamic" and "udynamic"."""
        self.name2qmap.update(dynamic=ops.code_book("signed"), udynamic=ops.code_book("unsigned"))

    def get_config(self, gindex: int, pindex: int, group: Config) -> Config:
        """One parameter's options: the optimizer's, then its group's, then its overrides."""
        param = self.param_groups[gindex]["params"][pindex]
        return {**self._group_config(group), **self.mng._overrides(param, gindex, pindex)}

    def check_overrides(self) -> None:
        """Ties the overrides of modules to the parameters that they have now."""
        self.mng._resolve_module_overrides()

    def to_gpu(self) -> None:
        """Sends state after parameters that have moved to a GPU since it was made or loaded."""
        for param, state in self.state.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and param.is_cuda and not value.is_pinned():
                    state[key] = value.to(param.device)

    def prefetch_state(self, p: Tensor) -> None:
        """Does nothing: a step streams paged state by itself."""

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Zeros of a parameter's shape, on its device."""
        return torch.zeros(p.shape, dtype=dtype, device=p.device)

    def init_state(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        """Makes a parameter's state. A method that Quaver doesn't know gets Adam's or Lion's."""
        name = self.optimizer_name
        if name not in engines.METHODS:
            name = "adam" if isinstance(self, Optimizer2State) else "lion"
        run = engines.run_from(name, self.get_config(gindex, pindex, group), [p])
        # A subclass's own step may encode by these books, and expects bitsandbytes'.
        books: Callable[..., Tensor] = ops.code_book if self._has_own_steps() else step_book
        self.state[p].update(completed({"step": 0}, p, run, books))

    def update_step(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        """Steps one parameter, whose state `init_state` has made."""
        if p.grad is not None:
            config = self.get_config(gindex, pindex, group)
            position = pindex + sum(len(each["params"]) for each in self.param_groups[:gindex])
            update(self._stepper, self.optimizer_name, config, p, p.grad, self.state[p], position)

    def add_param_group(self, param_group: Config) -> None:
        """Adds a group. Its `momentum`, `dampening` or RMSprop's `alpha` go into its `betas`."""
        if self.optimizer_name == "adagrad":
            param_group.setdefault("betas", (0.0, 0.0))
        if names := engines.beta_names(self.optimizer_name):
            usual = self.defaults.get("betas") or [self.defaults[name] for name in names]
            betas = tuple(map(param_group.get, names, param_group.get("betas", usual)))
            param_group.update(zip(names, betas, strict=True), betas=betas)
        super().add_param_group(param_group)
        for name in names:
            del param_group[name]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return super()._step_supports_amp_scaling and not self._has_own_steps()

    def _step_all(self, scaling: Mapping[str, Tensor]) -> None:
        if not self.initialized:
            self.check_overrides()
            self.to_gpu()
            self.initialized = True
        if self._has_own("init_state", "update_step"):
            self._step_one_by_one()
            return
        for param, state in self.state.items():
            if isinstance(state.get("step"), int):
                state["step"] = torch.tensor(state["step"], dtype=torch.int32, device=param.device)
        engines.step(self._stepper, self._runs(self.param_groups), self.state, scaling)
        self._take_next_books()

    @torch.no_grad()
    def _step_one_by_one(self) -> None:
        for gindex, group in enumerate(self.param_groups):
            for pindex, param in enumerate(group["params"]):
                if param.grad is None:
                    continue
                if not self.state[param]:
                    self.init_state(group, param, gindex, pindex)
                self.update_step(group, param, gindex, pindex)

    def _has_own(self, *methods: str) -> bool:
        """torch wraps `step` anew in each subclass, so look beneath that."""
        return any(
            inspect.unwrap(getattr(type(self), name))
            is not inspect.unwrap(getattr(Optimizer8bit, name))
            for name in methods
        )

    def _has_own_steps(self) -> bool:
        return self._has_own("init_state", "update_step", "step")

    def _group_config(self, group: Config) -> Config:
        arguments = {key: getattr(self.args, key, default) for key, default in _ARGS.items()}
        group = engines.with_names_in_betas(self.optimizer_name, group)
        config = {**_GROUP_EXTRAS, **arguments, "is_paged": self.is_paged, **group}
        config.pop("params", None)
        return config

    def _runs(self, groups: list[Config]) -> list[Run]:
        return [run for index, group in enumerate(groups) for run in self._split(index, group)]

    def _split(self, gindex: int, group: Config) -> list[Run]:
        """A group's parameters in their order, cut wherever an override changes the options."""
        name, params, shared = self.optimizer_name, group["params"], self._group_config(group)
        if params and self._has_own("get_config"):
            changes = [self.get_config(gindex, i, group) for i in range(len(params))]
        elif params and self.mng.uses_config_override:
            changes = [self.mng._overrides(param, gindex, i) for i, param in enumerate(params)]
        else:
            return [engines.run_from(name, shared, params)]
        runs = itertools.groupby(zip(changes, params, strict=True), key=lambda pair: pair[0])
        return [
            engines.run_from(name, {**shared, **change}, (param for _, param in run))
            for change, run in runs
        ]

    @property
    def _method(self) -> str:
        return engines.method_of(self.optimizer_name)

    def _with_names_in_betas(self, groups: Sequence[Config]) -> list[Config]:
        return [engines.with_names_in_betas(self.optimizer_name, group) for group in groups]

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint that bitsandbytes loads too."""
        if self._has_own_steps():
            if self.is_paged and torch.cuda.is_initialized():
                torch.cuda.synchronize()
            packed = Optimizer.state_dict(self)
        else:
            packed = super().state_dict()
        packed["param_groups"] = self._with_names_in_betas(packed["param_groups"])
        for key, state in packed["state"].items():
            packed["state"][key] = state = _codes.with_positive_scales(state)
            if "step" in state:  # bitsandbytes would cast a tensor to the parameter's 16 bits
                state["step"] = int(state["step"])
                if "step_norm" in state and not is_distributed(state["state1"]):  # for its LAMB
                    state["unorm_vec"] = state["step_norm"].reshape(1)
        return packed

    def _torch_group(self, index: int) -> Group:
        if self._has_own("init_state"):
            raise UnsupportedError(f"{type(self).__name__} makes its own state, which torch lacks")
        group = self.param_groups[index]
        others = {key: value for key, value in group.items() if key not in _BITSANDBYTES_KEYS}
        first, *rest = (
            _torch_optim.export_group({**others, **run.group}, self._method)
            for run in self._split(index, group)
        )
        for key in (key for each in rest for key in first if each[key] != first[key]):
            raise UnsupportedError(
                f"an override sets {key} for only some parameters of group {index}, and "
                "torch.optim has one value a group"
            )
        return first

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Resumes from Quaver's, bitsandbytes' or torch.optim's checkpoint, or changes nothing.

        A subclass with its own steps gets its own state back as it is: neither checked nor cast.
        """
        self._moves_own_state = move_to_device
        super().load_state_dict(state_dict)

    def _read_checkpoint(
        self, saved_groups: list[Config], saved_states: Mapping[Any, State]
    ) -> tuple[list[Config], defaultdict[Tensor, State]]:
        self.check_overrides()
        if self._has_own_steps() and not self._converts_from_torch(saved_groups[0], saved_states):
            groups, state = self._copy_checkpoint(saved_groups, saved_states)
        else:
            groups, state = super()._read_checkpoint(saved_groups, saved_states)
        return self._with_names_in_betas(groups), state

    def _converts_from_torch(self, group: Config, states: Mapping[Any, State]) -> bool:
        """A subclass that leaves its state to `init_state` here can take torch's too."""
        if self._has_own("init_state") or self.optimizer_name not in engines.METHODS:
            return False
        is_foreign = _checkpoint.origin_of(group, list(states.values())) == "torch"
        return is_foreign and bool(_torch_optim.methods_of(group))

    def _resumed_group(self, own: Config, saved: Config, states: Sequence[State]) -> Config:
        return {**engines.with_names_in_betas(self.optimizer_name, own), **saved}

    def _copy_checkpoint(
        self, saved_groups: list[Config], states: Mapping[Any, State]
    ) -> tuple[list[Config], defaultdict[Tensor, State]]:
        groups = []
        state: defaultdict[Tensor, State] = defaultdict(dict)
        for own, saved in zip(self.param_groups, saved_groups, strict=True):
            group = self._resumed_group(own, copy.deepcopy(saved), ())
            groups.append({**group, "params": own["params"]})
            for param, key in zip(own["params"], saved["params"], strict=True):
                device = param.device if self._moves_own_state else None
                state[param] = _copied(states.get(key, {}), device)
        return groups, state

    def __getstate__(self) -> dict[str, Any]:
        public = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "step"}
        return {**public, "initialized": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._offer_momentum_to_schedulers()

    def _offer_momentum_to_schedulers(self) -> None:
        """torch's schedulers cycle betas[0] if `defaults` has betas, or else `momentum`.

        RMSprop's first beta is its alpha. Adagrad has no momentum, so they must refuse it.
        """
        if self.optimizer_name in ("rmsprop", "adagrad") and "betas" in self.defaults:
            names = engines.beta_names(self.optimizer_name)
            self.defaults.update(zip(names, self.defaults.pop("betas"), strict=False))


def _copied(saved: State, device: torch.device | None) -> State:
    return {
        key: value.to(device, copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in saved.items()
    }


class _NamedOptimizer(Optimizer8bit):
    """After `min_8bit_size` come max_unorm=0.0, skip_zeros=False and is_paged=False, with
    percentile_clipping=100 and block_wise=True before them in bitsandbytes 0.49 and older.
    """

    _default_betas: tuple[float, ...]

    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, ...] | str | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        *positional: Any,
        **named: Any,
    ) -> None:
        order = ["max_unorm", "skip_zeros", "is_paged", *_GROUP_EXTRAS]
        if positional and isinstance(positional[0], int) and positional[0] > 1:
            order = ["percentile_clipping", "block_wise", *order]
        given = bind(type(self).__name__, order, positional, named)
        given.update(optim_bits=optim_bits, min_8bit_size=min_8bit_size)
        own = {key: given.pop(key, default) for key, default in _ARGS.items()}
        is_paged = given.pop("is_paged", False)
        if isinstance(betas, str):
            betas = tuple(map(float, betas.strip("()[] ").split(",")))
        known = optimizer_name in engines.METHODS
        accepted = defaults_of(engines.method_of(optimizer_name)) if known else {}
        for key in given.keys() - accepted.keys() - _GROUP_EXTRAS.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {key!r}")
        defaults = dict(lr=lr, betas=betas or self._default_betas, eps=eps)
        defaults = {**defaults, "weight_decay": weight_decay, **given}
        self.optimizer_name = optimizer_name
        super().__init__(
            params, engines.with_names_in_betas(optimizer_name, defaults), optim_bits, is_paged
        )
        self._offer_momentum_to_schedulers()
        self.args = SimpleNamespace(**own) if args is None else args
        if known or not self._has_own("update_step", "step"):
            configs = map(self._group_config, self.param_groups)
            check_runs([engines.run_from(optimizer_name, config, []) for config in configs])


class Optimizer2State(_NamedOptimizer):
    """The base of "adam", "lamb" and "ademamix", and of a subclass's own method with two states."""

    __module__ = "quaver.compat.optim"
    _default_betas = (0.9, 0.999)


class Optimizer1State(_NamedOptimizer):
    """The base of "momentum", "lars", "lion", "rmsprop" and "adagrad"."""

    __module__ = "quaver.compat.optim"
    _default_betas = (0.9, 0.0)
