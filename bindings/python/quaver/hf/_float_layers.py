"""From int8 layers back to float ones."""

import importlib
from typing import Any

import torch
from torch import nn

from quaver.errors import UnsupportedError
from quaver.torch import Int8Linear
from quaver.torch._convert import succeed


def float_twin(layer: Int8Linear, dtype: torch.dtype = torch.float32) -> nn.Linear:
    """An nn.Linear with the weight that the layer stands for, and the layer's own bias."""
    twin = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    weight = layer.weight.detach().to(dtype) if layer.trainable else layer.dequantize(dtype)
    # Not by assignment, which PEFT's low_cpu_mem_usage would send to the meta device.
    twin._parameters["weight"] = nn.Parameter(weight, layer.weight.requires_grad)
    twin._parameters["bias"] = layer.bias
    return twin.train(layer.training)


def _float_layer(layer: Any, dtype: torch.dtype) -> nn.Module:
    """A Conv1D is one again, so that it saves as one."""
    twin: Any = float_twin(layer, dtype)
    if conv1d := getattr(layer, "source_cls", None):
        weight = nn.Parameter(twin.weight.detach().T.contiguous())
        with torch.device("meta"):
            twin = conv1d(layer.out_features, layer.in_features).train(layer.training)
        twin.weight, twin.bias = weight, layer.bias
    succeed(twin, layer)
    if hook := getattr(layer, "_hf_hook", None):  # it sends inputs to the layer's device
        importlib.import_module("accelerate.hooks").add_hook_to_module(twin, hook)
    result: nn.Module = twin
    return result


def dequantize_(model: nn.Module, dtype: torch.dtype) -> None:
    """Puts back each `Int8Linear`'s float layer, also beneath PEFT's adapters."""
    places = [
        (parent, name, id(child))
        for parent in model.modules()
        for name, child in parent._modules.items()
        if isinstance(child, Int8Linear)
    ]
    over_conv1d = [
        parent
        for parent, name, _ in places
        if name == "base_layer" and hasattr(parent.base_layer, "source_cls")
    ]
    for adapter in over_conv1d:
        if not hasattr(adapter, "fan_in_fan_out"):
            raise UnsupportedError(
                f"{type(adapter).__module__} has no form for Conv1D: merge before dequantizing"
            )
    made: dict[int, nn.Module] = {}  # a shared layer stays shared
    for parent, name, key in places:
        if key not in made:
            made[key] = _float_layer(parent.get_submodule(name), dtype)
        made[key].get_parameter("weight").requires_grad_(name != "base_layer")
        setattr(parent, name, made[key])
    for part in (part for adapter in over_conv1d for part in adapter.modules()):
        if hasattr(part, "fan_in_fan_out"):
            vars(part)["fan_in_fan_out"] = True
