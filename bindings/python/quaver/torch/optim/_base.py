"""The base of Quaver's own optimizers, whose groups have torch.optim's keys."""

import functools
from collections.abc import Mapping
from typing import Any, Unpack

from torch.optim.optimizer import ParamsT

from quaver.errors import ArgumentError
from quaver.torch.optim import _checkpoint
from quaver.torch.optim._front_end import FrontEnd
from quaver.torch.optim._options import Group, SharedOptions, check_runs, defaults_of
from quaver.torch.optim._state import step_book


class Optimizer8bit(FrontEnd):
    """The base of Quaver's optimizers, for isinstance and annotations, with no rule of its own."""

    def __init__(
        self, params: ParamsT, defaults: Mapping[str, Any], **shared: Unpack[SharedOptions]
    ) -> None:
        for name in shared.keys() - SharedOptions.__optional_keys__:
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {name!r}")
        usual = defaults_of(self._method)  # `defaults` may be a constructor's locals()
        own = {**usual, **{key: defaults[key] for key in usual if key in defaults}, **shared}
        check_runs(self._runs([own]))
        super().__init__(params, own)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, once its options have been checked."""
        group = {**self.defaults, **param_group}
        check_runs(self._runs([*self.param_groups[:1], group]))
        if group.get("nesterov") and group["momentum"] == 0:
            raise ArgumentError("nesterov needs a momentum")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state of a sharded parameter comes as DTensors, for torch.distributed.checkpoint."""
        packed = super().state_dict()
        for saved in packed["param_groups"]:
            saved["method"] = self._method
        return packed

    def __getstate__(self) -> dict[str, Any]:
        self._wait_for_offloaded_state()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Places the state anew: a copy is no longer pinned, and its views share no memory."""
        super().__setstate__(state)
        book_on = functools.cache(step_book)
        for run in self._runs(self.param_groups):
            for param in filter(self.state.get, run.group["params"]):
                self.state[param] = _checkpoint.read_state(self.state[param], param, run, book_on)
        self._note_next_books()
