"""Laying the weights of q, k and v side by side in memory, and those of gate and up.

C then takes each group as one product, which matters on a GPU. Every tensor still gets a storage of
its own, so that no code that saves a model takes the neighbours for tied weights.
"""

from typing import Any

import torch
from torch import Tensor, nn

from quaver.hf._fusing.operands import JOINED_AT, role
from quaver.torch._weights.storage import Storage
from quaver.torch._weights.tensor import QuantizedWeight

_GROUPS = {"self_attn": ("q_proj", "k_proj", "v_proj"), "mlp": ("gate_proj", "up_proj")}
_ALIGNMENT = 16  # bytes, which the fast kernels need of a layer that is used alone


def _layers(block: nn.Module, holder: str) -> list[Any]:
    parts = getattr(block._modules.get(holder), "_modules", {})
    return [getattr(parts.get(name), "base_layer", parts.get(name)) for name in _GROUPS[holder]]


def _parts(layer: Any) -> tuple[object, list[Tensor]] | None:
    """The layer's format and tensors, with the bias last. None if C couldn't join it."""
    kind = layer is not None and role(type(layer))
    if kind not in ("Linear", "QuantizedLinear") or vars(layer).get("_is_fsdp_managed_module"):
        return None
    weight, bias = (layer._parameters.get(name) for name in ("weight", "bias"))
    biases = [] if bias is None else [bias]
    if kind == "Linear":
        return (None, [weight, *biases]) if type(weight) is nn.Parameter else None
    if type(weight) is not QuantizedWeight or weight._stored.lacks or weight._stored.spec.nested:
        return None
    spec = weight._stored.spec
    return spec._replace(out_features=0), [*weight._stored.parts, *biases]


def _can_move(tensor: Tensor, like: Tensor) -> bool:
    """A part of a larger buffer has to stay there."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.device) == (like.dtype, like.device)
        and tensor.is_contiguous()
        and tensor.nbytes == tensor.untyped_storage().nbytes()
        and tensor.nbytes % _ALIGNMENT == 0
    )


def _columns(layers: list[Any]) -> list[tuple[Tensor, ...]]:
    """Each part of all the layers. Empty if they can't be joined."""
    found = [each for each in map(_parts, layers) if each]
    if len(found) < len(layers) or len({(form, len(parts)) for form, parts in found}) > 1:
        return []
    columns = list(zip(*(parts for _, parts in found), strict=True))
    is_movable = all(_can_move(each, column[0]) for column in columns for each in column)
    return columns if is_movable else []


def _side_by_side(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    ends = [each.data_ptr() + each.nbytes for each in tensors]
    if ends[:-1] == [each.data_ptr() for each in tensors[1:]]:
        return list(tensors)
    whole = torch.cat([each.detach().flatten() for each in tensors]).untyped_storage()
    moved, start = [], 0
    for each in tensors:
        own: Any = whole[start : start + each.nbytes]
        moved.append(each.new_empty(0).set_(own, 0, each.shape, each.stride()))
        start += each.nbytes
    return moved


def _move_in(layer: Any, parts: list[Tensor]) -> None:
    weight, bias = layer._parameters["weight"], layer._parameters.get("bias")
    if bias is not None:
        bias.data = parts.pop()
    if type(weight) is not QuantizedWeight:
        (weight.data,) = parts
    elif any(new is not old for new, old in zip(parts, weight._stored.parts, strict=True)):
        stored = Storage(weight._stored.form, *parts, draws=weight._stored.draws)
        weight.data = QuantizedWeight._parameter(stored)
        layer._pair_scales(replace=True)


def join_(block: nn.Module) -> None:
    """Both groups or neither: if C also joined what lies together by chance, the rounding would
    differ from run to run."""
    groups = [_layers(block, holder) for holder in _GROUPS]
    if not all(map(_columns, groups)):
        return
    addresses = []
    for layers in groups:
        columns = _columns(layers)
        with torch.inference_mode(columns[0][0].is_inference()), torch.no_grad():
            moved = [_side_by_side(column) for column in columns]
            for layer, *parts in zip(layers, *moved, strict=True):
                _move_in(layer, parts)
        addresses.append(moved[0][0].data_ptr())
    vars(block)[JOINED_AT] = tuple(addresses)
