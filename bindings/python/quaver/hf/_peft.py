"""Giving PEFT's adapters quantized base layers, and float ones where it trains their weights."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from quaver.errors import UnsupportedError
from quaver.hf._float_layers import float_dtype, float_layer, without_flags
from quaver.hf._peft_experts import experts_as_parameters
from quaver.hf._peft_merging import as_float, innermost, int8_base
from quaver.hf._saved_layers import int8_layers
from quaver.hf._sizes import packed_weights
from quaver.torch._conversion.choice import Reason, record_reason
from quaver.torch._layers.weight_holder import WeightHolder

# The forward pass of these calls the base layer, or asks dequantize_module_weight for its weight.
METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "RANDLORA", "ROAD", "VERA")
_METHODS_ON_FLOAT = ("TRAINABLE_TOKENS", "LN_TUNING")  # these train the layer's own weight
_REFUSED_OPTIONS = ("velora_config", "kasa_config")


def prepare_for_training(
    original: Callable[..., Any], model: nn.Module, *arguments: Any, **keywords: Any
) -> Any:
    """PEFT casts each 16-bit parameter to float32. A 4-bit weight needs only to report that dtype:
    decoding a stack of experts for it would take many gigabytes."""

    def widened(part: Tensor) -> Tensor:
        return part.float() if part.is_floating_point() else part

    for weight in packed_weights(model):
        weight.data = weight._moved(widened)
    return original(model, *arguments, **keywords)


def inject_adapter(
    original: Callable[..., Any], tuner: Any, model: nn.Module, *arguments: Any, **keywords: Any
) -> Any:
    if not int8_layers(model):
        return original(tuner, model, *arguments, **keywords)
    create = functools.partial(_create_and_replace, tuner._create_and_replace, model)
    vars(tuner)["_create_and_replace"] = create
    try:
        with without_flags(model), experts_as_parameters(model):
            return original(tuner, model, *arguments, **keywords)
    finally:
        del vars(tuner)["_create_and_replace"]


def _create_and_replace(
    original: Callable[..., Any],
    model: nn.Module,
    config: Any,
    adapter_name: str,
    target: nn.Module,
    target_name: str,
    parent: nn.Module,
    *arguments: Any,
    **keywords: Any,
) -> None:
    def create(target: nn.Module) -> None:
        original(config, adapter_name, target, target_name, parent, *arguments, **keywords)

    layer = int8_base(parent, target_name)
    method = getattr(config.peft_type, "value", config.peft_type)
    if layer is None:
        create(target)
    elif method in _METHODS_ON_FLOAT:
        setattr(*innermost(parent, target_name), _layer_to_train(layer, model))
        create(parent.get_submodule(target_name))
    else:
        name = keywords.get("current_key", target_name)
        _refuse_unsupported(method, config, name, keywords.get("parameter_name"))
        with as_float(parent, target_name, layer):
            create(parent.get_submodule(target_name))


def _refuse_unsupported(method: str, config: Any, name: str, parameter_name: str | None) -> None:
    options = [option for option in _REFUSED_OPTIONS if getattr(config, option, None)]
    if parameter_name == "weight":
        options.append("target_parameters")
    if method not in METHODS or options:
        raise UnsupportedError(
            f"PEFT's {' with '.join([method, *options])} isn't supported on quantized layers such "
            f"as {name}; call model.dequantize() first, or use one of {', '.join(METHODS)}"
        )


def _layer_to_train(layer: WeightHolder, model: nn.Module) -> nn.Module:
    twin: nn.Module = float_layer(layer, float_dtype(model))
    record_reason(twin, Reason.TRAINED)
    return twin


def set_trainable(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """For modules_to_save and trainable_token_indices, whose targets PEFT sees as float layers.

    The int8 layers return afterwards, so only PEFT's trained copies, and the layers whose rows it
    trains, stay float.
    """
    given = inspect.signature(original).bind(*arguments, **keywords).arguments
    model, ends = given["model"], tuple(f"{name}." for name in given["module_names"] or ())
    twins = {
        layer: _layer_to_train(layer, model)
        for name, layer in int8_layers(model).items()
        if any(end in f"{name}." for end in ends)
    }
    _exchange(model, twins)
    try:
        return original(*arguments, **keywords)
    finally:
        _exchange(model, {twin: layer for layer, twin in twins.items()})


def _exchange(model: nn.Module, replacements: dict[Any, Any]) -> None:
    for parent in list(model.modules()) if replacements else ():
        if not hasattr(type(parent), "get_merged_weights"):  # trainable tokens' adapter
            children = parent._modules
            children.update({key: replacements.get(each, each) for key, each in children.items()})


def weight_of(original: Callable[..., Any], module: nn.Module) -> Any:
    if not isinstance(module, WeightHolder):
        return original(module)
    return module.weight if module.trainable else module.dequantize()
