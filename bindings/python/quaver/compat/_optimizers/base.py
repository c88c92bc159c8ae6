"""The peer's base classes. They keep its groups and state, and lend both to one of Quaver's."""

import copy
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from quaver.compat._optimizers import engine as engines
from quaver.compat._optimizers.manager import Config, GlobalOptimManager
from quaver.compat._optimizers.update import update
from quaver.compat._peer_arguments import bind
from quaver.errors import CheckpointError
from quaver.torch import functional as ops
from quaver.torch import optim
from quaver.torch.optim import _checkpoint
from quaver.torch.optim._state import StateMaker

_ARGS = dict(
    optim_bits=32,
    min_8bit_size=4096,
    max_unorm=0.0,
    skip_zeros=False,
    percentile_clipping=100,
    block_wise=True,
)
_GROUP_EXTRAS = dict(alpha=0.0, t_alpha=None, t_beta3=None)


class Optimizer8bit(Optimizer):
    """Steps all parameters in one call, or one by one if a subclass brings its own `init_state`
    or `update_step`."""

    optimizer_name: str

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
        if name not in engines.NAMES:
            name = "adam" if isinstance(self, Optimizer2State) else "lion"
        own = engines.engine_group(name, self.get_config(gindex, pindex, group), [p])
        options = engines.new_engine(name)._options(own)
        self.state[p].update(StateMaker().complete({"step": 0}, p, own, options))

    def update_step(self, group: Config, p: Tensor, gindex: int, pindex: int) -> None:
        """Steps one parameter, whose state `init_state` has made."""
        if p.grad is not None:
            config = self.get_config(gindex, pindex, group)
            update(self.optimizer_name, config, p, p.grad, self.state[p])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every parameter that has a gradient, and returns the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self.initialized:
            self.check_overrides()
            self.to_gpu()
            self.initialized = True
        if self._has_own("init_state", "update_step"):
            self._step_one_by_one()
        else:
            self._step_together()
        return loss

    @torch.no_grad()
    def _step_one_by_one(self) -> None:
        for gindex, group in enumerate(self.param_groups):
            for pindex, param in enumerate(group["params"]):
                if param.grad is None:
                    continue
                if not self.state[param]:
                    self.init_state(group, param, gindex, pindex)
                self.update_step(group, param, gindex, pindex)

    def _step_together(self) -> None:
        for param, state in self.state.items():
            if isinstance(state.get("step"), int):
                state["step"] = torch.tensor(state["step"], dtype=torch.int32, device=param.device)
        runs = self._runs(self.param_groups)
        limits = [
            (param, config)
            for config, params in runs
            if engines.limits_afterwards(self.optimizer_name, config)
            for param in params
            if param.grad is not None
        ]
        engines.step_with_limits(self._engine_for(runs), limits)

    def _has_own(self, *methods: str) -> bool:
        """torch wraps `step` anew in each subclass, so look beneath that."""
        return any(
            inspect.unwrap(getattr(type(self), name))
            is not inspect.unwrap(getattr(Optimizer8bit, name))
            for name in methods
        )

    def _group_config(self, group: Config) -> Config:
        arguments = {key: getattr(self.args, key, default) for key, default in _ARGS.items()}
        config = {**_GROUP_EXTRAS, **arguments, "is_paged": self.is_paged, **group}
        config.pop("params", None)
        return config

    def _runs(self, groups: list[Config]) -> list[tuple[Config, list[Tensor]]]:
        """The parameters in their order, cut wherever their options change."""
        manager, is_custom = self.mng, self._has_own("get_config")
        runs = []
        for gindex, group in enumerate(groups):
            params, shared = group["params"], self._group_config(group)
            if not (is_custom or manager.uses_config_override):
                runs.append((shared, params))
                continue
            if is_custom:
                changes = [self.get_config(gindex, i, group) for i in range(len(params))]
            else:
                changes = [manager._overrides(param, gindex, i) for i, param in enumerate(params)]
            pairs = zip(changes, params, strict=True)
            for change, run in itertools.groupby(pairs, key=lambda pair: pair[0]):
                runs.append(({**shared, **change}, [param for _, param in run]))
        return runs

    def _engine_for(self, runs: list[tuple[Config, list[Tensor]]]) -> optim.Optimizer8bit:
        if "_engine" not in vars(self):
            self._engine = engines.new_engine(self.optimizer_name)
        groups = [engines.engine_group(self.optimizer_name, *run) for run in runs]
        self._engine.state, self._engine.param_groups = self.state, groups
        return self._engine

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint that the peer loads too."""
        result = super().state_dict()
        if not self._has_own("init_state", "update_step", "step"):
            # It waits for paged state, and describes sharded state.
            result["state"] = self._engine_for(self._runs(self.param_groups)).state_dict()["state"]
        elif self.is_paged and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        for key, state in result["state"].items():
            if "step" in state:  # the peer would cast a tensor to the parameter's 16 bits
                result["state"][key] = {**state, "step": int(state["step"])}
        return result

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Resumes from Quaver's or the peer's checkpoint. A refused one changes nothing.

        A subclass with its own steps gets its state back as it is: neither checked nor cast.
        """
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
        sizes = [
            [len(group["params"]) for group in groups]
            for groups in (state_dict.get("param_groups", ()), self.param_groups)
        ]
        if sizes[0] != sizes[1]:
            raise CheckpointError(
                f"the saved groups hold {sizes[0]} parameters; the optimizer's {sizes[1]}"
            )
        is_custom = self._has_own("init_state", "update_step", "step")
        groups, states = [], []
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            found = [_flat(state_dict["state"].get(key, {})) for key in saved["params"]]
            group = {**own, **copy.deepcopy(saved), "params": own["params"]}
            if "block_size" not in saved and not is_custom:
                group["block_size"] = _checkpoint.infer_block_size(own["params"], found, 256)
            groups.append(group)
            states += found
        self.check_overrides()
        if is_custom:
            params = [param for group in groups for param in group["params"]]
            state: Any = defaultdict(dict)
            for param, saved in zip(params, states, strict=True):
                state[param].update(_copied(saved, param.device if move_to_device else None))
        else:
            state = self._read_state(groups, states)
        self.state, self.param_groups = state, groups
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _read_state(self, groups: list[Config], states: list[Config]) -> Any:
        engine, keys = self._engine_for(self._runs(groups)), itertools.count()
        saved = [
            {**group, "params": [next(keys) for _ in group["params"]]}
            for group in engine.param_groups
        ]
        engine.load_state_dict({"state": dict(enumerate(states)), "param_groups": saved})
        return engine.state

    def __getstate__(self) -> dict[str, Any]:
        public = {k: v for k, v in vars(self).items() if k[0] != "_" and k != "step"}
        return {**public, "initialized": False}


def _flat(saved: Config) -> Config:
    return {k: v for k, v in _checkpoint.flatten(saved).items() if not k.startswith("__bnb")}


def _copied(saved: Config, device: torch.device | None) -> Config:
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
        known = optimizer_name in engines.NAMES
        accepted = engines.new_engine(optimizer_name).defaults if known else {}
        for key in given.keys() - accepted.keys() - _GROUP_EXTRAS.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {key!r}")
        defaults = dict(lr=lr, betas=betas or self._default_betas, eps=eps)
        super().__init__(
            params, {**defaults, "weight_decay": weight_decay, **given}, optim_bits, is_paged
        )
        self.optimizer_name = optimizer_name
        self.args = SimpleNamespace(**own) if args is None else args
        if known or not self._has_own("update_step", "step"):
            engine = self._engine_for([])
            for group in self.param_groups:
                config = self._group_config(group)
                engine._check_group(engines.engine_group(optimizer_name, config, []))


class Optimizer2State(_NamedOptimizer):
    """The base of "adam", "lamb" and "ademamix", and of a subclass's own method with two states."""

    _default_betas = (0.9, 0.999)


class Optimizer1State(_NamedOptimizer):
    """The base of "momentum", "lars", "lion", "rmsprop" and "adagrad"."""

    _default_betas = (0.9, 0.0)
