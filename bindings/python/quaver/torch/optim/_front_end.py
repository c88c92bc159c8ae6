"""What Quaver's own optimizers share with the stand-ins for bitsandbytes': steps and checkpoints.

The two differ in how their `param_groups` spell options. `_runs` gives either's in one form, on
which all here works.
"""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from quaver.errors import CheckpointError, QuaverError
from quaver.torch._modes import uncompiled
from quaver.torch._shards import split_dimensions
from quaver.torch.optim import _checkpoint, _codes, _sharded_state, _torch_optim
from quaver.torch.optim._checkpoint import Origin
from quaver.torch.optim._options import Group, Run, check_runs, run_of
from quaver.torch.optim._state import State, step_book
from quaver.torch.optim._step import Stepper

# `offload` and `update_chunk_size` say where state lives, which is the resuming machine's choice.
_NOT_RESUMED = ("params", "method", "offload", "update_chunk_size")
_SCALER_ATTRIBUTES = {"loss_scale": "grad_scale", "overflow": "found_inf"}


class FrontEnd(Optimizer):
    def __init__(self, params: ParamsT, defaults: Group) -> None:
        super().__init__(params, defaults)
        self._stepper = Stepper()
        self._next_books: dict[Tensor, State] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stepper = Stepper()
        self._note_next_books()

    def _note_next_books(self) -> None:
        """Loaded state may change its book at its first step. That mustn't wait for a GPU."""
        books = {
            p: _codes.next_books(own) for p, own in self.state.items() if isinstance(own, dict)
        }
        self._next_books = {param: each for param, each in books.items() if each}

    def _take_next_books(self) -> None:
        for param in [param for param in self._next_books if param.grad is not None]:
            state, books = self.state[param], self._next_books.pop(param)
            state.update((key, book) for key, book in books.items() if key in state)

    @property
    def _method(self) -> str:
        """The C API's name for the rule."""
        raise NotImplementedError

    def _runs(self, groups: list[Group]) -> list[Run]:
        """The same parameters in the same order, with their options."""
        return [run_of(self._method, group) for group in groups]

    def _resumed_group(self, own: Group, saved: Group, states: Sequence[State]) -> Group:
        """`own` with the options of a group that Quaver or bitsandbytes saved with `states`."""
        return {**own, **_checkpoint.with_torchs_keys(saved, self._method, states)}

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling and skipping to the step, and so needn't wait.

        Frameworks can then neither clip nor tell a skipped step, so as in torch it takes `fused`.
        """
        return bool(self.defaults.get("fused"))

    @property
    def grad_norm(self) -> Tensor | None:
        """With `max_grad_norm`, the last step's gradient norm before clipping."""
        return self._stepper.grad_norm

    @grad_norm.setter
    def grad_norm(self, value: Tensor | None) -> None:
        self._stepper.grad_norm = value

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps every parameter that has a gradient. A refused step changes nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_uncompiled()
        return loss

    @uncompiled
    def _step_uncompiled(self) -> None:
        found = {field: getattr(self, name, None) for field, name in _SCALER_ATTRIBUTES.items()}
        self._step_all({field: each for field, each in found.items() if isinstance(each, Tensor)})

    def _step_all(self, scaling: Mapping[str, Tensor]) -> None:
        self._stepper.step(self._runs(self.param_groups), self.state, scaling)
        self._take_next_books()

    def _wait_for_offloaded_state(self) -> None:
        groups = [run.group for run in self._runs(self.param_groups) if run.group["offload"]]
        for device in {p.device for group in groups for p in group["params"] if p.is_cuda}:
            torch.cuda.synchronize(device)

    def state_dict(self) -> dict[str, Any]:
        """The state of a sharded parameter comes as DTensors, for torch.distributed.checkpoint."""
        self._wait_for_offloaded_state()
        for watch in self._stepper.watches.values():
            if watch.flag.item():
                watch.report()
        packed = super().state_dict()
        states = packed["state"]
        for key, param, run in _rows(packed["param_groups"], self._runs(self.param_groups)):
            if key in states and split_dimensions(param):
                states[key] = _sharded_state.export_state(states[key], param, run.options)
        return packed

    def torch_state_dict(self) -> dict[str, Any]:
        """A state dict for torch.optim's Adam, AdamW, SGD, RMSprop or Adagrad, to go on with.

        Its moments are float32 copies. An option that torch lacks is refused by name.
        """
        self._wait_for_offloaded_state()
        keys = itertools.count()
        packed = [
            {**self._torch_group(index), "params": [next(keys) for _ in group["params"]]}
            for index, group in enumerate(self.param_groups)
        ]
        states = {
            key: _torch_optim.export_state(self.state.get(param, {}), param, run)
            for key, param, run in _rows(packed, self._runs(self.param_groups))
        }
        return {"state": {key: s for key, s in states.items() if s}, "param_groups": packed}

    def _torch_group(self, index: int) -> Group:
        return _torch_optim.export_group(self.param_groups[index], self._method)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a checkpoint of Quaver's, bitsandbytes' or torch.optim's, from any device.

        All of it is checked before anything changes. Codes and scales are copied, never cast.
        """
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        if not {"state", "param_groups"} <= state_dict.keys():
            raise CheckpointError("an optimizer's state dict must hold 'state' and 'param_groups'")
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        own_sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != own_sizes:
            raise CheckpointError(
                f"the saved groups hold {saved_sizes} parameters; the optimizer's {own_sizes}"
            )
        states = {
            key: _codes.with_negative_scales(_checkpoint.flatten(saved))
            for key, saved in state_dict["state"].items()
        }
        self.param_groups, self.state = self._read_checkpoint(state_dict["param_groups"], states)
        self._stepper.announced_stream = None
        self._note_next_books()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _read_checkpoint(
        self, saved_groups: list[Group], saved_states: Mapping[Any, State]
    ) -> tuple[list[Group], defaultdict[Tensor, State]]:
        groups, origins = [], {}
        for own, saved in zip(self.param_groups, saved_groups, strict=True):
            states = [saved_states.get(key, {}) for key in saved["params"]]
            origin = _checkpoint.origin_of(saved, states)
            groups.append(self._read_group(own, saved, states, origin))
            origins.update(dict.fromkeys(saved["params"], origin))
        check_runs(runs := self._runs(groups))

        state: defaultdict[Tensor, State] = defaultdict(dict)
        book_on = functools.cache(step_book)
        for key, param, run in _rows(saved_groups, runs):
            saved = saved_states.get(key, {})
            try:
                if saved and (own := _read_state(saved, origins[key], param, run, book_on)):
                    state[param] = own
            except QuaverError as error:
                raise CheckpointError(f"the state of parameter {key}: {error}") from None
        return groups, state

    def _read_group(self, own: Group, saved: Group, states: list[State], origin: Origin) -> Group:
        if saved.get("method", self._method) != self._method:
            raise CheckpointError(f"the saved method is {saved['method']}, not {self._method}")
        resumed = copy.deepcopy({k: v for k, v in saved.items() if k not in _NOT_RESUMED})
        if origin == "torch":
            group = {**own, **_torch_optim.import_group(resumed, self._method)}
        else:
            if "block_size" not in resumed:
                usual = own.get("block_size", 256)
                resumed["block_size"] = _checkpoint.infer_block_size(own["params"], states, usual)
            group = self._resumed_group(own, resumed, states)
        if isinstance(own["lr"], Tensor):  # a captured step needs it to stay on its device
            group["lr"] = torch.as_tensor(group["lr"]).to(own["lr"], copy=True)
        return group


def _read_state(
    saved: State, origin: Origin, param: Tensor, run: Run, book_on: Callable[..., Tensor]
) -> State:
    """This rank's state of a parameter, from what a checkpoint holds of it."""
    if origin == "torch":
        part = _torch_optim.import_state(saved, param, run)
    else:
        part = _sharded_state.import_state(saved, param, run.options)
    state = _checkpoint.read_state(part, param, run, book_on) if part else {}
    if origin == "bitsandbytes":
        _checkpoint.convert_from_bitsandbytes(state, param, run)
    if run.group.get("max_unorm") and isinstance(saved.get("unorm_vec"), Tensor):
        state["unorm_vec"] = saved["unorm_vec"].to(param.device, copy=True)
    return state


def _rows(packed_groups: Sequence[Group], runs: Sequence[Run]) -> Iterator[tuple[Any, Tensor, Run]]:
    """Each parameter's key in a state dict, itself and its run."""
    keys = (key for group in packed_groups for key in group["params"])
    return ((next(keys), param, run) for run in runs for param in run.group["params"])
