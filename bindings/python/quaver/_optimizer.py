"""An optimizer over arrays, and what it shares with the PyTorch ones."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

from quaver import _native
from quaver._context import context_for
from quaver._moments import wide_book
from quaver._names import Method, choice_index
from quaver._non_finite import NonFiniteWatch
from quaver._tensor import Array, Tensor, asarray, with_handles, zeros
from quaver.errors import ArgumentError, CheckpointError, DTypeError

# In a state dict with 8-bit second moments. 0.1.0, which would misread them, refuses the key.
_BOOK_KEY = "wide_book"


class OptimizerState(NamedTuple):
    """One parameter's, by the field names of qv_optimizer_entry and qv_optimizer_options."""

    tensors: dict[str, Tensor]
    options: dict[str, Any]
    seed: int


def entry_seed(seed: int, position: int) -> int:
    """A stream of random roundings of its own for each parameter."""
    return ((seed << 32) + position) % 2**64


def check_storage(bits_name: str, bits: object, min_8bit_size: object, seed: object) -> None:
    choice_index(bits_name, bits, (8, 32))
    for name, number, least in ("min_8bit_size", min_8bit_size, 0), ("seed", seed, -(2**63)):
        if not isinstance(number, Integral) or not least <= int(number) < 2**64:
            raise ArgumentError(f"{name} is {number!r}; it must be a 64-bit integer, from {least}")


def _as_dict(name: str, value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise DTypeError(f"{name} is a {type(value).__name__}; it must be a dict")
    return dict(value)


def _overridden(shared: dict[str, Any], own: dict[str, Any] | None) -> dict[str, Any]:
    if not own:
        return shared
    return shared | ({"lr_tensor": None} if "lr" in own else {}) | own  # or the tensor would win


class _Watch(NonFiniteWatch):
    def __init__(self, param: Tensor) -> None:
        device = "cpu" if param._on_host else param.device
        self.flag, self._zero = (zeros((), "float32", device) for _ in range(2))
        with context_for(device):
            self._on_host = self.flag if param._on_host else zeros((), "float32", "pinned")
        self._arrived = self._on_host.numpy()

    def _read(self, fetch: bool) -> Any:
        if fetch and self._on_host is not self.flag:
            self.flag._context = context_for(self.flag.device)  # whose stream the step is on
            self._on_host.copy_from(self.flag)
        return self._arrived

    def _clear(self) -> None:
        self.flag.copy_from(self._zero)


class Optimizer:
    """Updates arrays in place, all in one call, keeping 8-bit or 32-bit state.

    Args:
        params: writable float arrays on one device.
        method: the rule. "adam" is AdamW unless `decoupled_decay=False`.
        bits: 8 or 32, for parameters of at least `min_8bit_size` values; others get 32.
        offload: keep the moments of GPU parameters in pinned host memory.
        seed: of stochastic rounding. Parameter number i gets (seed << 32) + i, in `self.seeds`.
        overrides: what replaces `options` for some parameters, by their position in `params`.
        step_options: what every step gets, under the options that it is given.
        options: fields of the C API's qv_optimizer_options, such as lr, beta1 or weight_decay.

    The last three are kept as attributes, which are read at every step and saved.
    """

    params: list[Tensor]
    state: list[dict[str, Tensor]]  # each parameter's, by the field names of qv_optimizer_entry
    seeds: list[int]
    options: dict[str, Any]
    overrides: dict[int, dict[str, Any]]
    step_options: dict[str, Any]

    def __init__(
        self,
        params: Iterable[Array],
        method: Method = "adam",
        *,
        bits: int = 8,
        min_8bit_size: int = 4096,
        offload: bool = False,
        seed: int = 0,
        overrides: Mapping[int, Mapping[str, Any]] | None = None,
        step_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_storage("bits", bits, min_8bit_size, seed)
        self.params = [asarray(param) for param in params]
        if not self.params:
            raise ArgumentError("params is empty")
        self.seeds = [entry_seed(int(seed), position) for position in range(len(self.params))]
        self.options = _native.optimizer_with_defaults({"method": method}) | options
        self.overrides = self._checked_overrides({} if overrides is None else overrides)
        self.step_options = _as_dict("step_options", {} if step_options is None else step_options)
        _native.step_check_options(with_handles(self.step_options))
        context, storage = (
            context_for(self.params[0].device),
            (int(bits), min(min_8bit_size, 2**63 - 1)),
        )
        self.state = []
        for param, own in zip(self.params, self._entry_options(), strict=True):
            handles = _native.optimizer_state_create(context, param, own, *storage, offload)
            self.state.append({key: Tensor._adopt(each, context) for key, each in handles.items()})
        self._watch = _Watch(self.params[0])

    @classmethod
    def _resume(
        cls,
        params: Iterable[Array],
        states: Sequence[OptimizerState],
        options: dict[str, Any],
        overrides: dict[int, dict[str, Any]],
        step_options: dict[str, Any],
    ) -> Self:
        """From what a file's reader has checked, without making fresh state first."""
        self = object.__new__(cls)
        self.params = [asarray(param) for param in params]
        self.state = [state.tensors for state in states]
        self.seeds = [state.seed for state in states]
        self.options, self.overrides, self.step_options = options, overrides, step_options
        self._watch = _Watch(self.params[0])
        return self

    def step(self, grads: Sequence[Array | None], **step_options: Any) -> None:
        """Steps each parameter whose gradient isn't None.

        `step_options` are fields of qv_step_options, such as max_grad_norm or loss_scale.

        An element whose gradient isn't finite stays as it was. That shows in `grad_norm`, and a
        RuntimeWarning follows within a few steps, unless you pass your own `non_finite` flag.
        """
        if len(grads) != len(self.params):
            raise ArgumentError(f"got {len(grads)} gradients for {len(self.params)} parameters")
        if any(param._is_dropped for param in self.params):
            raise ArgumentError(
                "the optimizer's adapter was removed or merged, so a step would change no model; "
                "make a new optimizer from parameters()"
            )
        fields = {field for state in self.state for field in state}
        table = {
            "param": self.params,
            "options": self._entry_options() if self.overrides else with_handles(self.options),
            "grad": [with_handles(grad) for grad in grads],
            "seed": self.seeds,
            **{field: [state.get(field) for state in self.state] for field in fields},
        }
        context = context_for(self.params[0].device)
        merged = with_handles({**self.step_options, **step_options})
        if merged.get("non_finite") is None:
            merged["non_finite"] = self._watch.flag
        _native.ops["optimizer_step"](context, [table], merged)
        for tensor in (*self.params, *(each for state in self.state for each in state.values())):
            tensor._context = context
        self._watch.after_step()

    def state_dict(self) -> dict[str, Tensor]:
        """Host copies of all state, named as "0.first", ready for `numpy.savez`."""
        context_for(self.params[0].device).synchronize()
        saved = {name: tensor.to("cpu") for name, tensor in self._named_state().items()}
        if any("second_scales" in state for state in self.state):
            saved[_BOOK_KEY] = wide_book()
        return saved

    def load_state_dict(self, saved: Mapping[str, Array]) -> None:
        """Resumes from the `state_dict` of a like optimizer. A misfit changes nothing."""
        own = self._named_state()
        if misfits := (own.keys() ^ set(saved)) - {_BOOK_KEY}:
            raise CheckpointError(f"missing or unexpected state: {sorted(misfits)}")
        sources = {name: asarray(saved[name]) for name in own}
        for name, source in sources.items():
            if (source.shape, source.dtype) != (own[name].shape, own[name].dtype):
                raise CheckpointError(f"{name} is {source}; the optimizer has {own[name]}")
        context_for(self.params[0].device).synchronize()
        for name, source in sources.items():
            own[name].copy_from(source)

    def _checked_overrides(self, overrides: object) -> dict[int, dict[str, Any]]:
        checked = {}
        for position, own in _as_dict("overrides", overrides).items():
            if position not in range(len(self.params)):
                raise ArgumentError(
                    f"overrides has the key {position!r}; it must be a parameter's position, "
                    f"from 0 to {len(self.params) - 1}"
                )
            checked[int(position)] = _as_dict(f"overrides[{position}]", own)
            for field in (field for field, value in own.items() if value is None):
                raise ArgumentError(f"overrides[{position}][{field!r}] is None; leave it out")
        return checked

    def _entry_options(self) -> list[dict[str, Any]]:
        """Each parameter's options, as they are now."""
        shared = with_handles(self.options)
        own = with_handles(self._checked_overrides(self.overrides))
        return [_overridden(shared, own.get(n)) for n in range(len(self.params))]

    def _named_state(self) -> dict[str, Tensor]:
        return {
            f"{position}.{field}": tensor
            for position, state in enumerate(self.state)
            for field, tensor in state.items()
        }
