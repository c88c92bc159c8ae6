"""PEFT over `Int8Linear`.

PEFT's layers read and write their base layer's weight when they are made, merged and unmerged. For
that time the base layer is a float twin, and what they wrote into it is quantized afterwards.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import integrations
from torch import nn

from quaver.errors import UnsupportedError
from quaver.hf._float_layers import float_twin
from quaver.hf._hooks import wrapped
from quaver.torch import Int8Linear
from quaver.torch import functional as ops

# The forward pass of these calls the base layer, or asks dequantize_module_weight for its weight.
METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "RANDLORA", "ROAD", "VERA")
_REFUSED_OPTIONS = ("velora_config", "kasa_config")

_guarded: set[tuple[type, str]] = set()


def _innermost(parent: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The place of the layer beneath all adapters."""
    while isinstance(child := parent._modules.get(name), BaseTunerLayer):
        parent, name = child, "base_layer"
    return parent, name


@contextlib.contextmanager
def _as_float(parent: nn.Module, name: str) -> Iterator[None]:
    holder, key = _innermost(parent, name)
    layer = holder._modules.get(key)
    if not isinstance(layer, Int8Linear):
        yield
        return
    dtype = layer.weight.dtype if layer.trainable else torch.float32
    holder._modules[key] = twin = float_twin(layer, dtype)
    try:
        yield
    finally:
        holder, key = _innermost(parent, name)
        holder._modules[key] = layer
        _write_back(layer, twin.weight.detach())


@torch.no_grad()
def _write_back(layer: Int8Linear, weight: torch.Tensor) -> None:
    if weight.is_meta:
        return
    if layer.SCB is None:
        layer.weight.copy_(weight)
    elif not torch.equal(weight, layer.dequantize()):
        codes, scales, _ = ops.int8_quantize_rows(weight)
        layer.SCB = scales  # new tensors, since replicated layers share the old ones
        layer.weight = nn.Parameter(codes, requires_grad=False)


def _merge(original: Callable[..., Any], adapter: Any, *arguments: Any, **keywords: Any) -> Any:
    with _as_float(adapter, "base_layer"):
        return original(adapter, *arguments, **keywords)


def _guard_merging(kind: Any) -> None:
    for name in "merge", "unmerge":
        if name in vars(kind) and (kind, name) not in _guarded:
            _guarded.add((kind, name))
            setattr(kind, name, wrapped(vars(kind)[name], _merge))


def _refuse_unsupported(config: Any, name: str, parameter_name: str | None) -> None:
    method = getattr(config.peft_type, "value", config.peft_type)
    options = [option for option in _REFUSED_OPTIONS if getattr(config, option, None)]
    if parameter_name == "weight":
        options.append("target_parameters")
    if method not in METHODS or options:
        raise UnsupportedError(
            f"PEFT's {' with '.join([method, *options])} isn't supported on int8 layers such as "
            f"{name}; call model.dequantize() first, or use one of {', '.join(METHODS)}"
        )


def _create_and_replace(
    original: Callable[..., Any],
    config: Any,
    adapter_name: str,
    target: nn.Module,
    target_name: str,
    parent: nn.Module,
    *arguments: Any,
    **keywords: Any,
) -> None:
    holder, key = _innermost(parent, target_name)
    if not isinstance(holder._modules.get(key), Int8Linear):
        original(config, adapter_name, target, target_name, parent, *arguments, **keywords)
        return
    name = keywords.get("current_key", target_name)
    _refuse_unsupported(config, name, keywords.get("parameter_name"))
    with _as_float(parent, target_name):
        target = parent.get_submodule(target_name)
        original(config, adapter_name, target, target_name, parent, *arguments, **keywords)
    for kind in type(parent.get_submodule(target_name)).__mro__:  # it may be the user's own
        _guard_merging(kind)


def _inject(
    original: Callable[..., Any], tuner: Any, model: nn.Module, *arguments: Any, **keywords: Any
) -> Any:
    if not any(isinstance(module, Int8Linear) for module in model.modules()):
        return original(tuner, model, *arguments, **keywords)
    vars(tuner)["_create_and_replace"] = wrapped(tuner._create_and_replace, _create_and_replace)
    was_flagged = vars(model).pop("is_loaded_in_8bit", None)  # it sends PEFT to bitsandbytes
    try:
        return original(tuner, model, *arguments, **keywords)
    finally:
        del vars(tuner)["_create_and_replace"]
        if was_flagged is not None:
            vars(model)["is_loaded_in_8bit"] = was_flagged


def _weight_of(original: Callable[..., Any], module: nn.Module) -> Any:
    if not isinstance(module, Int8Linear):
        return original(module)
    return module.weight if module.trainable else module.dequantize()


def guard() -> None:
    tuner: Any = BaseTuner
    tuner.inject_adapter = wrapped(tuner.inject_adapter, _inject)
    kinds = BaseTunerLayer.__subclasses__()
    for kind in kinds:  # adapters may exist already, or come out of a pickle
        kinds += kind.__subclasses__()
        _guard_merging(kind)
    original = integrations.dequantize_module_weight
    replacement = wrapped(original, _weight_of)
    for name, module in list(sys.modules.items()):
        if name.startswith("peft.") and vars(module).get("dequantize_module_weight") is original:
            vars(module)["dequantize_module_weight"] = replacement
