"""What a model's structure says of its linear layers: which are heads, and which can be int8."""

import dis
import functools
import inspect
import warnings
from typing import Any

import torch
from torch import nn

from quaver.torch._fused import FusedDense
from quaver.torch._int8_linear import is_conv1d

_HEAD_NAMES = ("lm_head", "head", "classifier", "score", "embed_out", "qa_outputs")
_METADATA = ("dtype", "device", "shape", "size", "ndim", "is_cuda", "requires_grad")
_RESCALED_IN_PLACE = (("RwkvSelfAttention", "output"), ("RwkvFeedForward", "value"))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def exact_backward_ids(model: nn.Module) -> set[int]:
    """The layers that never get the int8 backward; by id, so that none is kept alive."""
    last = list(filter(is_linear, model.modules()))[-1:]
    return {id(each) for each in (*heads_of(model), *last) if each is not model}


def is_convertible(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    if weight is None or type(weight) is not nn.Parameter or not weight.is_floating_point():
        return False
    if is_conv1d(module):
        return True
    plain = type(module).forward in (nn.Linear.forward, FusedDense.forward)
    return isinstance(module, nn.Linear) and plain and weight.layout == torch.strided


def heads_of(model: nn.Module) -> set[nn.Module]:
    heads = {module for name, module in model.named_children() if name in _HEAD_NAMES}
    for module in model.modules():  # wrappers, such as PEFT's, put the real model further down
        if hasattr(type(module), "get_output_embeddings"):
            owner: Any = module
            heads.add(owner.get_output_embeddings())
            heads.update(child for name, child in module.named_children() if name in _HEAD_NAMES)
    return heads


def parent_reads_weight(model: nn.Module, name: str) -> bool:
    if not name:
        return False
    path, _, child = name.rpartition(".")
    parent: Any = model.get_submodule(path)
    if isinstance(parent, nn.TransformerEncoderLayer):
        return False  # only on the path that leave_fast_paths closes
    if getattr(parent, "slow_but_exact", None) is False:
        return False  # BLOOM, only with that debugging switch on
    kind: type = parent.__class__
    if (kind.__name__, child) in _RESCALED_IN_PLACE:
        return True
    return child in _children_read_directly(kind)


@functools.cache
def _children_read_directly(kind: type) -> frozenset[str]:
    """The names N for which a forward method uses the values of `.N.weight`.

    Such code would take int8 codes for weights, unless it mentions int8 and so knows better.
    """
    found = set()
    for name in dir(kind):
        method = inspect.getattr_static(kind, name, None) if "forward" in name else None
        code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
        if code is None or "int8" in code.co_names:
            continue
        attributes = [
            step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
            for step in dis.get_instructions(code)
            if step.opname != "EXTENDED_ARG"
        ]
        for child, tensor, use in zip(attributes, attributes[1:], attributes[2:], strict=False):
            if tensor == "weight" and use not in _METADATA:
                found.add(child)
    return frozenset(found)


def warn_of_direct_reads(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"{len(names)} layers, such as {names[0]}, stay float because their "
            "parents read their weights directly",
            stacklevel=4,
        )
