"""A 4-bit model's size, as transformers and diffusers report it."""

from collections.abc import Callable
from typing import Any

from torch import nn

from quaver.hf._float_layers import without_flags
from quaver.torch import QuantizedWeight


def packed_weights(model: nn.Module) -> list[QuantizedWeight]:
    weights = (each for each in model.parameters() if isinstance(each, QuantizedWeight))
    return [weight for weight in weights if weight._stored.is_packed]


def num_parameters(
    original: Callable[..., Any], model: nn.Module, *arguments: Any, **keywords: Any
) -> Any:
    """For a 4-bit model they would import bitsandbytes, whose weights hide their true shape."""
    if not packed_weights(model):
        return original(model, *arguments, **keywords)
    with without_flags(model):
        return original(model, *arguments, **keywords)


def get_memory_footprint(
    original: Callable[..., Any], model: nn.Module, *arguments: Any, **keywords: Any
) -> Any:
    """They would count a packed weight as the floats that it stands for."""
    return original(model, *arguments, **keywords) + sum(
        sum(part.nbytes for part in weight._stored.parts) - weight.numel() * weight.element_size()
        for weight in packed_weights(model)
    )
