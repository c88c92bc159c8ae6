"""The standard input of a linear layer, and the layers that compete on it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import quaver.torch as qt
from bench import hardware
from bench.case import Settings
from bench.peers import Layer
from quaver import Backward, Mode

BACKWARDS: tuple[Backward, ...] = ("float", "int8")
# Int8 rounding costs about 0.01 on the standard input; twice that is a wrong output.
ERROR_LIMIT = 0.025


def standard_input(rows: int, like: torch.Tensor, outliers: int = 8) -> torch.Tensor:
    """Activations for the weight `like`: N(0, 1) clipped to ±5, some columns then times 20."""
    columns = like.shape[1]
    x = torch.randn(rows, columns, device=like.device).clamp_(-5, 5)
    x[:, torch.randperm(columns, device=like.device)[:outliers]] *= 20
    return x.to(like.dtype)


def sharing_weights(model: Any) -> Any:
    """A copy to quantize, which only reads the float weights."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _as_module(weight: torch.Tensor) -> torch.nn.Linear:
    module = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return module


class Weights:
    """One N(0, 0.02²) weight, copied often enough that no copy is still cached when next used."""

    def __init__(self, settings: Settings, shape: tuple[int, int], dtype: torch.dtype) -> None:
        inputs, outputs = map(settings.size, shape)
        self.weight = torch.empty(outputs, inputs, dtype=dtype, device=settings.device)
        self.weight.normal_(std=0.02)
        to_fill = 3 * hardware.last_level_cache(settings.device)
        needed = 2 if settings.smoke else math.ceil(to_fill / self.weight.numel())
        self._copies = min(max(needed, 2), 64)
        self._layers: dict[object, list[Layer]] = {}

    def layers(self, make: Callable[[torch.Tensor], Layer], value_bytes: float = 1) -> list[Layer]:
        """A peer's layers, made once. `value_bytes` is what they keep of each weight."""
        if make not in self._layers:
            copies = math.ceil(self._copies / value_bytes)
            self._layers[make] = [make(self.weight) for _ in range(copies)]
        return self._layers[make]

    def floats(self) -> list[Layer]:
        """PyTorch's layers."""
        return self.layers(_float_linear, self.weight.element_size())

    def int8(self, mode: Mode = "auto", backward: Backward = "float") -> list[Layer]:
        """Quaver's layers, with threshold 6."""
        if (mode, backward) not in self._layers:
            first = self.int8_layer(mode, backward)
            rest = (copy.deepcopy(first) for _ in range(self._copies - 1))
            self._layers[mode, backward] = [first, *rest]
        return self._layers[mode, backward]

    def int8_layer(self, mode: Mode = "auto", backward: Backward = "float") -> torch.nn.Module:
        """A new one of Quaver's layers."""
        module = _as_module(self.weight)
        return qt.Int8Linear.from_float(module, threshold=6.0, mode=mode, backward=backward)

    def rotated(self) -> list[Layer]:
        """Quaver's layers in the rotated format."""
        return self.layers(_rotated_linear)

    def nf4(self) -> list[Layer]:
        """Quaver's layers in NF4, with blocks of 64 and nested scales."""
        return self.layers(_nf4_linear, 0.5)

    def output(self, x: torch.Tensor) -> torch.Tensor:
        """The float64 product with the unquantized weight."""
        return x.double() @ self.weight.double().t()

    def input_gradient(self, grad_y: torch.Tensor) -> torch.Tensor:
        """The float64 gradient through the unquantized weight."""
        return grad_y.double() @ self.weight.double()


def _float_linear(weight: torch.Tensor) -> Layer:
    return partial(torch.nn.functional.linear, weight=weight.clone())


def _rotated_linear(weight: torch.Tensor) -> Layer:
    return qt.Int8Linear.from_float(_as_module(weight), format="int8_rotated")


def _nf4_linear(weight: torch.Tensor) -> Layer:
    return qt.Int8Linear.from_float(_as_module(weight), format="nf4", nested=True)


def both_passes(layer: Layer, x: torch.Tensor, grad_y: torch.Tensor) -> torch.Tensor:
    """The layer's forward pass, and then the gradient of `x`."""
    x = x.detach().requires_grad_()
    return torch.autograd.grad(layer(x), x, grad_y)[0]


def forward_calls(layers: Sequence[Layer], x: torch.Tensor) -> list[Callable[[], torch.Tensor]]:
    """A call of each layer on `x`."""
    return [partial(layer, x) for layer in layers]
