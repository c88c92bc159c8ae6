"""What the wrappers need of a tensor library, and the shape rules that they share.

A wrapper never checks its inputs: given bad ones it makes outputs of some shape, and C refuses.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

from quaver._names import Activation
from quaver.errors import DTypeError


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


In = TypeVar("In", bound=Shaped)
Out = TypeVar("Out")


def shape_of(tensor: object) -> tuple[int, ...]:
    """The shape of a tensor, an Int8Weight or a pair (codes, scales)."""
    shape = getattr(tensor[0] if isinstance(tensor, tuple) else tensor, "shape", None)
    if shape is None:
        raise DTypeError(f"expected a tensor, got {type(tensor).__name__}")
    return tuple(shape)


def rows_of(matrix: object) -> int:
    return (*shape_of(matrix), 0)[0]


def columns_of(tensor: object) -> int:
    return (0, *shape_of(tensor))[-1]


def width_after(activation: Activation | None, width: int) -> int:
    return width // 2 if activation == "swiglu" else width


def width_before(activation: Activation | None, width: int) -> int:
    return width * 2 if activation == "swiglu" else width


class OpsBase(ABC, Generic[In, Out]):
    @abstractmethod
    def _new(self, like: In, shape: Sequence[int], dtype: object = None) -> Out:
        """An output on the device of `like`, and of its dtype unless one is given."""

    @abstractmethod
    def _run(self, op: str, *arguments: Any) -> None:
        """Calls an op of the table on the device of its first argument."""

    def _new_rows(self, like: In, width: int, dtype: object = None) -> Out:
        return self._new(like, (*shape_of(like)[:-1], width), dtype)

    def _new_saved(self, like: In, width: int, activation: Activation | None, mask: bool) -> Out:
        if mask and activation == "relu":
            return self._new_rows(like, (width + 7) // 8, "uint8")
        return self._new_rows(like, width)

    def _new_like(self, like: In | None, wanted: bool = True) -> Out | None:
        return self._new(like, shape_of(like)) if wanted and like is not None else None

    def _new_bias_grad(self, like: In, width: int, dtype: object) -> Out | None:
        return None if dtype is None else self._new(like, (width,), dtype)
