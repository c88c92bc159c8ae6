"""An optimizer over arrays, and what it shares with the PyTorch ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from quaver import _native
from quaver._context import context_for
from quaver._names import Method, choice_index
from quaver._ops.blockwise import block_count
from quaver._tensor import Array, Tensor, asarray, with_handles, zeros
from quaver.errors import ArgumentError, CheckpointError

NORM_HISTORY_LENGTH = 100
TRUST_METHODS = ("lamb", "lars")


def moments_of(options: Mapping[str, Any]) -> tuple[str, ...]:
    """The moments that a qv_optimizer_entry with these options holds."""
    momentum = ("first",) if options.get("beta1") else ()
    by_method = {
        "lars": ("first",),
        "lion": ("first",),
        "sgd": momentum,
        "rmsprop": ("second", *momentum),
        "adagrad": ("second",),
        "ademamix": ("first", "second", "slow"),
    }
    return by_method.get(options["method"], ("first", "second"))


def entry_seed(seed: int, position: int) -> int:
    """A stream of random roundings of its own for each parameter."""
    return (seed << 32) + position


def _fresh_state(
    param: Tensor, options: Mapping[str, Any], quantized: bool, offload: bool
) -> dict[str, Tensor]:
    home = "pinned" if offload and param.device.startswith("cuda") else param.device
    state = {"step": zeros((), "int32", param.device)}
    for moment in moments_of(options):
        state[moment] = zeros(param.shape, "uint8" if quantized else "float32", home)
        if quantized:
            blocks = block_count(param.size, options.get("block_size", 256))
            state[f"{moment}_scales"] = zeros((blocks,), "float32", home)
    if options["method"] in TRUST_METHODS:
        state["trust"] = zeros((3,), "float32", param.device)
    if options.get("clip_percentile", 100) != 100:
        state["norm_history"] = zeros((NORM_HISTORY_LENGTH,), "float32", param.device)
    return state


def check_options(options: Mapping[str, Any], step_options: Mapping[str, Any]) -> None:
    """Raises what a step would raise about these hyperparameters, by stepping a dummy."""
    param = zeros((1,), "float32", "cpu")
    entry = {
        "options": dict(options),
        "param": [param],
        "grad": param.to(),
        **_fresh_state(param, options, quantized=True, offload=False),
    }
    _native.ops["optimizer_step"](context_for("cpu"), [entry], dict(step_options))


class Optimizer:
    """Updates arrays in place, all in one call, keeping 8-bit or 32-bit state.

    Args:
        params: writable float arrays on one device.
        method: the rule. "adam" is AdamW unless `decoupled_decay=False`.
        bits: 8 or 32, for parameters of at least `min_8bit_size` values; others get 32.
        offload: keep the moments of GPU parameters in pinned host memory.
        seed: of stochastic rounding.
        options: fields of the C API's qv_optimizer_options, such as lr, beta1 or weight_decay.
            They are kept in `self.options`, which may be changed between steps.
    """

    params: list[Tensor]
    state: list[dict[str, Tensor]]  # each parameter's, by the field names of qv_optimizer_entry
    options: dict[str, Any]
    seed: int

    def __init__(
        self,
        params: Iterable[Array],
        method: Method = "adam",
        *,
        bits: int = 8,
        min_8bit_size: int = 4096,
        offload: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        choice_index("bits", bits, (8, 32))
        self.params = [asarray(param) for param in params]
        if not self.params:
            raise ArgumentError("params is empty")
        self.seed = seed
        self.options = _native.with_defaults("qv_optimizer_options", {"method": method}) | options
        check_options({**self.options, "lr_tensor": None}, {})
        self.state = [
            _fresh_state(param, self.options, bits == 8 and param.size >= min_8bit_size, offload)
            for param in self.params
        ]

    def step(self, grads: Sequence[Array | None], **step_options: Any) -> None:
        """Steps each parameter whose gradient isn't None.

        `step_options` are fields of qv_step_options, such as max_grad_norm or loss_scale.
        """
        if len(grads) != len(self.params):
            raise ArgumentError(f"got {len(grads)} gradients for {len(self.params)} parameters")
        fields = {field for state in self.state for field in state}
        table = {
            "options": with_handles(self.options),
            "param": self.params,
            "grad": [with_handles(grad) for grad in grads],
            "seed": [entry_seed(self.seed, position) for position in range(len(grads))],
            **{field: [state.get(field) for state in self.state] for field in fields},
        }
        context = context_for(self.params[0].device)
        _native.ops["optimizer_step"](context, [table], with_handles(step_options))
        for tensor in (*self.params, *(each for state in self.state for each in state.values())):
            tensor._context = context

    def state_dict(self) -> dict[str, Tensor]:
        """Host copies of all state, named as "0.first", ready for `numpy.savez`."""
        context_for(self.params[0].device).synchronize()
        return {name: tensor.to("cpu") for name, tensor in self._named_state().items()}

    def load_state_dict(self, saved: Mapping[str, Array]) -> None:
        """Resumes from the `state_dict` of a like optimizer. A misfit changes nothing."""
        own = self._named_state()
        if own.keys() != set(saved):
            raise CheckpointError(f"missing or unexpected state: {sorted(own.keys() ^ set(saved))}")
        sources = {name: asarray(saved[name]) for name in own}
        for name, source in sources.items():
            if (source.shape, source.dtype) != (own[name].shape, own[name].dtype):
                raise CheckpointError(f"{name} is {source}; the optimizer has {own[name]}")
        context_for(self.params[0].device).synchronize()
        for name, source in sources.items():
            own[name].copy_from(source)

    def _named_state(self) -> dict[str, Tensor]:
        return {
            f"{position}.{field}": tensor
            for position, state in enumerate(self.state)
            for field, tensor in state.items()
        }
