"""4-bit storage for any parameter of a module, which is decoded whenever it is read."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from quaver.compat.bitsandbytes._blockwise import QuantState
from quaver.compat.bitsandbytes._four_bit import (
    dequantize_4bit,
    in_storage,
    quantize_4bit,
    state_of,
    weight_of,
)
from quaver.errors import DTypeError
from quaver.torch._weights.formats import PACKED_KEYS, fitted
from quaver.torch._weights.packed_entries import read_entries
from quaver.torch._weights.storage import uncast

__all__ = [
    "Bnb4bitParametrization",
    "replace_parameter_4bit",
    "replace_parameter_4bit_prequantized",
]


class Bnb4bitParametrization(nn.Module):
    """Turns packed codes into the floats that they stand for."""

    def __init__(self, quant_state: QuantState) -> None:
        super().__init__()
        self.quant_state: Any = quant_state

    @torch.no_grad()
    def forward(self, quantized_param: Tensor) -> Tensor:
        """The decoded parameter."""
        return dequantize_4bit(quantized_param, self.quant_state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The state follows a move, and its dtype a cast."""
        state = self.quant_state
        like = fn(state.absmax.new_empty(0, dtype=state.dtype))
        form, _, *rest = weight_of(like, state)
        moved = fitted(form, form[1:3], like.dtype), like, *(uncast(fn, part) for part in rest)
        self.quant_state = state_of(moved, state.shape)
        return self


def replace_parameter_4bit(
    module: nn.Module,
    param_name: str,
    compress_statistics: bool = False,
    quant_type: str = "nf4",
    blocksize: int | None = None,
) -> None:
    """Quantizes a parameter of any rank, such as stacked experts'."""
    values = _parameter(module, param_name).data
    codes, state = quantize_4bit(values, None, None, blocksize, compress_statistics, quant_type)
    setattr(module, param_name, nn.Parameter(codes, requires_grad=False))
    _parametrize(module, param_name, state)


def replace_parameter_4bit_prequantized(
    module: nn.Module, param_name: str, qs_dict: dict[str, Any], device: torch.device | str
) -> None:
    """For a parameter that already holds packed codes, whose `QuantState.as_dict` is given."""
    _parameter(module, param_name)
    _parametrize(module, param_name, QuantState.from_dict(qs_dict, device))


def _parameter(module: nn.Module, name: str) -> nn.Parameter:
    if not hasattr(module, name):
        raise AttributeError(f"Module does not have parameter {name!r}")
    if not isinstance(param := getattr(module, name), nn.Parameter):
        raise DTypeError(f"Parameter {name!r} is not an instance of nn.Parameter")
    return param


def _parametrize(module: nn.Module, name: str, state: QuantState) -> None:
    parametrize.register_parametrization(module, name, Bnb4bitParametrization(state), unsafe=True)
    module.register_state_dict_post_hook(functools.partial(_save, name))
    module.register_load_state_dict_pre_hook(functools.partial(_load, name))
    if "_open_caches" not in vars(module):  # so that a forward pass decodes each parameter once
        vars(module)["_open_caches"] = []
        module.register_forward_pre_hook(_open_cache)
        module.register_forward_hook(_close_cache, always_call=True)


def _open_cache(module: Any, inputs: Any) -> None:
    if not torch.compiler.is_compiling():
        module._open_caches.append(cache := parametrize.cached())
        cache.__enter__()


def _close_cache(module: Any, inputs: Any, output: Any) -> None:
    if module._open_caches:
        module._open_caches.pop().__exit__(None, None, None)


def _save(name: str, module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Under the keys that a Linear4bit's weight has."""
    if (codes := state_dict.pop(f"{prefix}parametrizations.{name}.original", None)) is not None:
        entries = module.parametrizations[name][0].quant_state.as_dict(packed=True)
        state_dict[prefix + name] = codes
        state_dict.update((f"{prefix}{name}.{key}", each) for key, each in entries.items())


def _load(name: str, module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    key, stack = prefix + name, module.parametrizations[name]
    if key not in state_dict:
        return
    state = stack[0].quant_state
    form, codes, *rest = read_entries(state_dict, key, state.quant_type, state.shape)
    for suffix in "weight", *PACKED_KEYS:
        state_dict.pop(key + suffix.removeprefix("weight"), None)
    weight = fitted(form, form[1:3], state.dtype), codes, *map(torch.clone, rest)
    stack[0].quant_state = state_of(weight, state.shape)
    state_dict[f"{prefix}parametrizations.{name}.original"] = in_storage(
        codes, stack.original.dtype
    )
