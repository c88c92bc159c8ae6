"""The ops over anything that speaks DLPack."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from quaver import _native
from quaver._context import context_for
from quaver._names import Book, choice_index
from quaver._ops import Ops
from quaver._tensor import Array, Tensor, asarray, with_handles, zeros


class ArrayOps(Ops[Array, Tensor]):
    def _new(self, like: Array, shape: Sequence[int], dtype: object = None) -> Tensor:
        tensor = asarray(like)
        device = "cpu" if tensor.device == "pinned" else tensor.device
        return zeros(shape, dtype or tensor.dtype, device)

    def _run(self, op: str, *arguments: Any) -> None:
        handles = with_handles(arguments)
        _native.ops[op](context_for(asarray(handles[0]).device), *handles)


def code_book(book: Book = "signed") -> NDArray[np.float32]:
    """The 256 ascending values of a dynamic code book."""
    choice_index("book", book, get_args(Book))
    return np.frombuffer(_native.code_book(book == "signed"), np.float32)
