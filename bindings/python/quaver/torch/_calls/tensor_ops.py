"""Calling an op on torch tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from quaver import _native
from quaver._names import DTYPES
from quaver.errors import DeviceError, DTypeError, UnsupportedError
from quaver.torch._calls import host  # noqa: F401  (importing it attaches torch to the extension)
from quaver.torch._calls.library import record_launch
from quaver.torch._calls.shapes import describe_outputs
from quaver.torch._modes import is_recorded, needs_grad, uncompiled


def _first_tensor(arguments: tuple[Any, ...]) -> Tensor:
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            return leaf
    raise DTypeError(f"expected a torch.Tensor, got {type(arguments[0]).__name__}")


def _new_outputs(op: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    like = _codes_of(_first_tensor(arguments))
    return tuple(
        output and like.new_empty(output[1], dtype=getattr(torch, DTYPES[output[0]]))
        for output in describe_outputs(op, arguments)
    )


def _call(op: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    if is_recorded():
        outputs = _new_outputs(op, arguments)
        given = zip(arguments[-len(outputs) :], outputs, strict=True)
        written = tuple(own if isinstance(own, Tensor) else made for own, made in given)
        record_launch(op, arguments[: -len(outputs)], written)
        return outputs
    try:
        return _native.ops[op](None, *arguments)
    except DeviceError:  # asking first would slow every call
        if not _first_tensor(arguments).is_meta:
            raise
    return _new_outputs(op, arguments)


def _codes_of(argument: Any) -> Any:
    return argument._codes() if hasattr(argument, "_stored") else argument


@uncompiled
def call_op(op: str, *arguments: Any) -> tuple[Any, ...]:
    """Runs an op of C's table and gives its new outputs.

    A layer's QuantizedWeight is codes where the op takes codes, and floats elsewhere.
    """
    try:
        return _call(op, arguments)
    except DTypeError:
        if not any(hasattr(each, "_stored") for each in tree_leaves(arguments)):
            raise
    try:
        return _call(op, tree_map(_codes_of, arguments))
    except DTypeError:
        first = _first_tensor(arguments)
        dtype = first.dtype if first.is_floating_point() else torch.float32
        return _call(op, tree_map(lambda x: x.to(dtype) if hasattr(x, "_stored") else x, arguments))


@uncompiled
def call_without_gradient(op: str, *arguments: Any) -> tuple[Any, ...]:
    """For an op that sits between layers, where silently cutting autograd's graph is a mistake."""
    if needs_grad(*(each for each in arguments if isinstance(each, Tensor))):
        raise UnsupportedError(
            f"{op} has no gradient in autograd, but an input needs one; use torch.no_grad()"
        )
    outputs = call_op(op, *arguments)
    for written in arguments[-len(outputs) :]:
        if isinstance(written, Tensor) and not written.is_inference():
            torch.autograd.graph.increment_version(written)
    return outputs
