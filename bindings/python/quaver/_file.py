"""Reading safetensors files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quaver import _native
from quaver._context import context_for
from quaver._int8_weight import Int8Weight
from quaver._names import DTYPES
from quaver._optimizer import Optimizer, entry_seed
from quaver._tensor import Array, Tensor, asarray
from quaver.errors import CheckpointError, DTypeError, FormatError

Path = str | os.PathLike[str]

# NumPy's and torch's name for each of safetensors' element types that they have.
STORED_DTYPES = {
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BOOL": "bool", "C64": "complex64", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_OPTIMIZER_NOTE = "quaver.optimizer."


class StoredTensor(NamedTuple):
    """What a file's header says of a tensor."""

    dtype: str  # as "float32", or safetensors' name where NumPy and torch have none
    shape: tuple[int, ...]
    nbytes: int


class Int8Layer(NamedTuple):
    """The arguments of `int8_linear` after x: `int8_linear(x, weight, bias, **options)`."""

    weight: Int8Weight
    bias: Array | None = None
    options: Mapping[str, Any] = {}


class OptimizerState(NamedTuple):
    """One parameter's, by the field names of qv_optimizer_entry and qv_optimizer_options."""

    tensors: dict[str, Tensor]
    options: dict[str, Any]
    seed: int


class File:
    """A safetensors file, mapped from a path or borrowed from bytes. Opening reads only its header.

    Attributes:
        tensors: the dtype, shape and size of each tensor, by name.
        metadata: the file's strings.
    """

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]

    def __init__(self, source: Path | bytes | bytearray | memoryview) -> None:
        if isinstance(source, str | os.PathLike):
            self._capsule = _native.file_open(os.fsencode(source))
        else:
            self._capsule = _native.file_borrow(source)
        listed, self.metadata = _native.file_list(self._capsule)
        self.tensors = {
            name: StoredTensor(STORED_DTYPES.get(dtype, dtype), shape, nbytes)
            for name, (dtype, shape, nbytes) in listed.items()
        }

    def view(self, name: str) -> Tensor:
        """A read-only tensor over the file's memory, which stays valid after `close`."""
        return Tensor._adopt(_native.file_view(self._capsule, name, False))

    def view_bytes(self, name: str) -> Tensor:
        """The same as flat uint8, for any element type."""
        return Tensor._adopt(_native.file_view(self._capsule, name, True))

    def numpy(self, name: str) -> NDArray[Any]:
        """The same as an array, also for types that Quaver doesn't compute with, such as int64."""
        raw = self.view_bytes(name)
        dtype, shape, _ = self.tensors[name]
        if dtype in DTYPES:
            return self.view(name).numpy()
        if dtype not in np.sctypeDict:
            raise DTypeError(f"{name} is {dtype}, which NumPy lacks; use view_bytes")
        return raw.numpy().view(dtype).reshape(shape)

    def load(self, name: str, device: str = "cpu") -> Tensor:
        """A writable copy."""
        return self.view(name).to(device)

    def load_int8_layer(self, name: str, device: str = "cpu") -> Int8Layer:
        """The layer under `name`.weight and `name`.SCB. On the CPU its codes stay in the file."""
        context = context_for(device)
        weight, bias, options = _native.file_int8_layer(context, self._capsule, name)
        del options["backward"]  # no argument of the forward pass
        bias = Tensor._adopt(bias, context) if bias else None
        return Int8Layer(Int8Weight._adopt(weight), bias, options)

    def load_optimizer_state(
        self, name: str, param: Array, offload: bool = False
    ) -> OptimizerState:
        """Checked copies of the state of the parameter `name`, on the device of `param`."""
        tensor = asarray(param)
        context = context_for(tensor.device)
        handles, options, seed = _native.file_optimizer_state(
            context, self._capsule, name, tensor, offload
        )
        tensors = {field: Tensor._adopt(handle, context) for field, handle in handles.items()}
        return OptimizerState(tensors, options, seed)

    def load_optimizer(self, params: Mapping[str, Array], offload: bool = False) -> Optimizer:
        """An optimizer that goes on where the saved one stopped, over these named parameters."""
        states = {name: self.load_optimizer_state(name, params[name], offload) for name in params}
        options, seed = shared_options(states, range(len(states)))
        # Its own fresh state is replaced at once, so make that small.
        optimizer = Optimizer(params.values(), min_8bit_size=0, seed=seed, **options)
        optimizer.state = [state.tensors for state in states.values()]
        return optimizer

    @property
    def optimized(self) -> list[str]:
        """The names of the parameters that have optimizer state."""
        notes = filter(lambda key: key.startswith(_OPTIMIZER_NOTE), self.metadata)
        return [key.removeprefix(_OPTIMIZER_NOTE) for key in notes]

    def load_step_options(self) -> dict[str, Any]:
        """The saved keyword arguments of `Optimizer.step`, such as max_grad_norm."""
        return _native.file_step_options(self._capsule)

    def close(self) -> None:
        """Ends reading. Views, and layers over the file's memory, stay valid."""
        self._capsule = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)


def shared_options(
    states: Mapping[str, OptimizerState], positions: Sequence[int]
) -> tuple[dict[str, Any], int]:
    """The options and seed of one group that gives each of these parameters what was saved."""
    if not states:
        raise FormatError("there is no optimizer state to load")
    first_name, first = next(iter(states.items()))
    seed = first.seed >> 32
    for position, (name, state) in zip(positions, states.items(), strict=True):
        for field, value in state.options.items():
            if value != first.options[field]:
                raise CheckpointError(
                    f"{name} was saved with {field}={value} and {first_name} with "
                    f"{first.options[field]}, but here they share their options"
                )
        if state.options["stochastic_rounding"] and state.seed != entry_seed(seed, position):
            raise CheckpointError(
                f"the seed of {name}, {state.seed}, isn't that of parameter number {position}: "
                "give the parameters in the order that they had"
            )
    return dict(first.options), seed
