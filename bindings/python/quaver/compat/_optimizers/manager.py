"""Options for single parameters, set apart from any optimizer."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Self

from torch import Size, Tensor, nn

from quaver.errors import ArgumentError

Config = dict[str, Any]


class GlobalOptimManager:
    """Holds overrides, such as {"optim_bits": 32}, that beat a parameter's group.

    It keeps no parameter or module alive.
    """

    def __init__(self) -> None:
        self.initialize()

    @classmethod
    @functools.cache
    def get_instance(cls) -> Self:
        """The manager that the optimizers consult."""
        return cls()

    def initialize(self) -> None:
        """Forgets every override."""
        self.pid2config: dict[int, Config] = {}
        self._by_place: dict[tuple[int, int, Size], Config] = {}
        self._by_module = weakref.WeakKeyDictionary[nn.Module, dict[str, Config]]()

    @property
    def uses_config_override(self) -> bool:
        """Whether any parameter has an override."""
        return bool(self.pid2config or self._by_place)

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Config | None = None,
    ) -> None:
        """Sets `key` to `value`, or all of `key_value_dict`, for these parameters."""
        if (key is None) == (key_value_dict is None):
            raise ArgumentError("override_config takes either key and value, or key_value_dict")
        config = (key_value_dict or {}) if key is None else {key: value}
        for param in [parameters] if isinstance(parameters, Tensor) else parameters:
            if id(param) not in self.pid2config:
                weakref.finalize(param, self.pid2config.pop, id(param), None)  # ids get reused
            self.pid2config.setdefault(id(param), {}).update(config)

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Ties the overrides made so far to places in the optimizer, so that copies get them."""
        groups = list(params)
        if groups and not isinstance(groups[0], dict):
            groups = [{"params": groups}]
        for gindex, group in enumerate(groups):
            for pindex, param in enumerate(group["params"]):
                if id(param) in self.pid2config:
                    self._by_place[gindex, pindex, param.shape] = self.pid2config[id(param)]

    def register_module_override(self, module: nn.Module, param_name: str, config: Config) -> None:
        """Overrides whichever parameter has that name when an optimizer first steps."""
        if not isinstance(getattr(module, param_name, None), Tensor):
            raise ArgumentError(f"{type(module).__name__} has no parameter {param_name!r}")
        self._by_module.setdefault(module, {}).setdefault(param_name, {}).update(config)

    def _resolve_module_overrides(self) -> None:
        for module, configs in list(self._by_module.items()):
            for name, config in configs.items():
                self.override_config(getattr(module, name), key_value_dict=config)

    def _overrides(self, param: Tensor, gindex: int, pindex: int) -> Config:
        by_place = self._by_place.get((gindex, pindex, param.shape), {}) if self._by_place else {}
        return {**by_place, **self.pid2config.get(id(param), {})}
