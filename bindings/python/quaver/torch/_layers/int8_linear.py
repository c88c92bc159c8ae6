"""The quantized linear layer, in any format."""

from typing import Any, Generic, Self, TypeVar, get_args

import torch
from torch import Tensor, nn

from quaver import _native
from quaver._names import Activation, Backward, Format, Mode, choice_index
from quaver._ops.base import NEW
from quaver.errors import ArgumentError, DTypeError, QuaverError, ShapeError
from quaver.torch._layers import traceable
from quaver.torch._layers.autograd_functions import linear
from quaver.torch._layers.weight_holder import WeightHolder
from quaver.torch._modes import autocast, is_recorded, narrowed, needs_grad
from quaver.torch._shards import is_distributed
from quaver.torch._weights.formats import coding_options, format_info, layer_options
from quaver.torch._weights.tensor import QuantizedWeight

_Value = TypeVar("_Value")

# Looked up once: at one row a forward pass costs little more than its Python.
_int8_linear = _native.ops["int8_linear"]
_is_compiling = torch.compiler.is_dynamo_compiling  # is_recorded tells of the other tracers
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled


def checked_activation(activation: Activation | None, width: int) -> Activation | None:
    """The activation of a layer with `width` outputs, with None for "none"."""
    choice_index("activation", activation, (None, *get_args(Activation)))
    if activation == "swiglu" and width % 2:
        raise ShapeError(f"out_features is {width}; swiglu needs an even number")
    return None if activation == "none" else activation


def is_conv1d(module: object) -> bool:
    """Whether this is GPT-2's linear layer, whose weight is transposed."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


class _Option(Generic[_Value]):
    """An attribute that lives in the dict which the forward pass hands to C."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: "Int8Linear", owner: type) -> _Value:
        value: _Value = self if layer is None else layer._options[self._name]
        return value

    def __set__(self, layer: "Int8Linear", value: _Value) -> None:
        if not format_info(layer.format).has_outliers and self._name in ("threshold", "mode"):
            layer_options(layer.format, **{self._name: value})  # which refuses what it lacks
        layer._options = {**layer._options, self._name: value}


class Int8Linear(WeightHolder, nn.Linear):
    """activation(x @ W.T + bias) with W in int8 or in 4 bits.

    Frozen, its `weight` is a `QuantizedWeight`. An int8 one's float32 row scales are also the
    buffer `SCB` or `rotated_scales`. It keeps neither x nor a float weight for the backward pass.
    Casting it leaves the codes and scales.

    Args:
        format: "int8" is LLM.int8(). "int8_rotated" turns W and x by an orthogonal matrix first,
            which is closer to float and needs no threshold or mode. "nf4" and "fp4" are
            bitsandbytes' 4-bit formats, whose only mode is "weight_only".
        block_size: how many 4-bit values share a scale; 64 by default.
        nested: hold the scales of a 4-bit format in 8 bits (double quantization).
        threshold: an entry of x with abs >= this stays float; 6 by default, and 0 for none.
        mode: "weight_only" never quantizes x. "llm_int8" quantizes it by row, and keeps the whole
            column of such an entry float. "auto", the default, takes the faster, and keeps only
            the entry.
        backward: "int8" quantizes the gradient too: faster, 1% off at best and far more at worst.
        activation: fused into the layer. With "swiglu" the output has out_features / 2 columns.
        trainable: keep `weight` float, and quantize it afresh in each forward pass.
        return_residual: return (y, x).
    """

    __module__ = "quaver.torch"

    return_residual: bool
    threshold = _Option[float | None]()
    mode = _Option[Mode | None]()
    backward = _Option[Backward]()
    activation = _Option[Activation | None]()
    _fuses_activation = True
    _narrow_dtype: torch.dtype | None = None  # a config's 16-bit bnb_4bit_compute_dtype

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: Format = "int8",
        block_size: int = 0,
        nested: bool = False,
        threshold: float | None = None,
        mode: Mode | None = None,
        backward: Backward = "float",
        activation: Activation | None = None,
        trainable: bool = False,
        return_residual: bool = False,
    ) -> None:
        options = layer_options(format, threshold, mode, backward)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._options = {**options, "activation": checked_activation(activation, out_features)}
        self.return_residual = return_residual
        self._start_holding(format, block_size, nested)
        if not trainable:
            self._freeze(self.weight)

    @classmethod
    def from_float(
        cls,
        linear: nn.Module,
        threshold: float | None = None,
        mode: Mode | None = None,
        backward: Backward = "float",
        *,
        format: Format = "int8",
        block_size: int = 0,
        nested: bool = False,
        activation: Activation | None = None,
        trainable: bool = False,
    ) -> Self:
        """The quantized form of an nn.Linear, FusedDense or GPT-2 Conv1D, in memory of its own."""
        source: Any = linear
        if not (isinstance(linear, nn.Linear) or is_conv1d(linear)):
            raise DTypeError(f"expected an nn.Linear or a Conv1D, got {type(linear).__name__}")
        matrix = source.weight.detach()
        matrix = matrix.float() if isinstance(matrix, QuantizedWeight) else matrix
        if not matrix.is_floating_point():
            raise DTypeError(f"the layer's weight is {matrix.dtype}; it must be float")
        matrix = matrix.T if is_conv1d(linear) else matrix
        # Any other layer's `activation` is only an attribute, which its forward pass may ignore.
        fused = linear if getattr(linear, "_fuses_activation", False) else None
        layer = cls(
            matrix.shape[1],
            matrix.shape[0],
            bias=False,
            device="meta",
            format=format,
            block_size=block_size,
            nested=nested,
            **layer_options(format, threshold, mode, backward),
            activation=activation or getattr(fused, "activation", None),
            trainable=True,
            return_residual=getattr(fused, "return_residual", False),
        )
        if trainable:
            layer.weight = nn.Parameter(matrix.clone(memory_format=torch.contiguous_format))
        else:
            layer._freeze(matrix)
        if source.bias is not None:
            layer.bias = nn.Parameter(source.bias.detach().clone(), source.bias.requires_grad)
        return layer.train(linear.training)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def forward(self, input: Tensor) -> Any:
        """[..., in_features] to [..., out_features], in the input's dtype or autocast's."""
        if self._narrow_dtype is not None:
            x = narrowed(input, self._narrow_dtype)
            if x.dtype != input.dtype:
                y = Int8Linear.forward(self, x)
                return (y[0].float(), input) if self.return_residual else y.float()
        weight, bias = self._operands()
        options = self._options
        if _is_compiling() or is_recorded():
            self._explain_bad_input(input)
            y = traceable.quantized_linear(autocast(input)[0], weight, bias, *options.values())
            return (y, input) if self.return_residual else y
        x = autocast(input)[0] if _is_any_autocast_enabled() else input
        try:
            if weight[2] is None or x.is_meta or (_is_grad_enabled() and needs_grad(x, bias)):
                y = linear(x, weight, bias, options)
            else:
                y = _int8_linear(None, x, weight, bias, options, NEW, None)[0]
        except QuaverError:  # checking first would slow every call
            self._explain_bad_input(x)
            raise
        return (y, input) if self.return_residual else y

    def _explain_bad_input(self, x: Tensor) -> None:
        if x.is_nested:
            raise ArgumentError(
                "x is nested; if an nn.TransformerEncoder made it so, call quantize_ on the whole "
                "encoder"
            ) from None
        if x.dtype == torch.int8:
            raise DTypeError(
                f"the input of {self._name()} is int8, as after x.to(layer.weight.dtype). Leave x "
                "float, or skip the layer when quantizing"
            ) from None

    def reset_parameters(self) -> None:
        """Draws new values as nn.Linear does. A frozen layer quantizes them."""
        if self.trainable:
            super().reset_parameters()
            return
        if is_distributed(self.weight):
            raise ArgumentError("sharded codes can't be reset: load them from a checkpoint")
        fresh = nn.Linear(self.in_features, self.out_features, device=self.weight.device)
        self._load_from_state_dict({"weight": fresh.weight.detach()}, "", {}, False, [], [], [])
        if self.bias is not None:
            self.bias.detach().copy_(fresh.bias.detach())

    def extra_repr(self) -> str:
        """The sizes and options, for repr()."""
        options = {**coding_options(self._form), **self._options, "trainable": self.trainable}
        listed = (f"{name}={value!r}" for name, value in options.items() if value is not None)
        return ", ".join([super().extra_repr(), *listed])
