"""How a layer holds a `QuantizedWeight` through assignments, moves and copies."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor, nn

from quaver import _patches
from quaver._names import Format
from quaver.errors import ArgumentError
from quaver.torch._shards import is_distributed, raw_shard, whole
from quaver.torch._weights.formats import (
    BITSANDBYTES_FORMAT,
    SCALES_KEYS,
    Form,
    Weight,
    is_packed,
    marking_key,
    new_form,
)
from quaver.torch._weights.layer_names import name_of
from quaver.torch._weights.scales import Scales, plain_scales
from quaver.torch._weights.storage import Storage, dequantize, freeze, quantize, uncast
from quaver.torch._weights.tensor import QuantizedWeight, half_loaded, is_float
from quaver.torch._weights.traced import traced_weight

_is_compiling = torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling

# "export" or "compile", while that tracer walks a model for the tensors that its graph takes.
listing_tracer: ContextVar[str | None] = ContextVar("listing_tracer", default=None)


class PairedWeight(nn.Module):
    """A frozen layer's weight owns all its parts.

    FSDP2, functional_call and torch.export put plain codes in its place for a while. So the layer
    keeps the other parts at hand, pairs them up for each use, and keeps nothing of such codes. Row
    scales are a buffer, named by the format, which may be stood in for too. A packed format's parts
    are no buffers, so code that casts or averages all buffers never meets them.
    """

    format: Format = "int8"
    SCB: Tensor | None
    weight_format: Tensor | None
    _parameters: dict[str, Any]
    _scales_key = "SCB"  # empty in a packed format, which has these two instead:
    _packed_form: Form = None
    _packed_rest: tuple[Tensor, ...] = ()
    _shows_raw_codes = False  # as the bitsandbytes facade does
    _first_entries: dict[str, Any] | None = None  # of a weight whose others are in a later shard
    _lacks = ""  # names those

    def _start_holding(self, format: Format, block_size: int = 0, nested: bool = False) -> None:
        form, self.format = new_form(format, block_size, nested), format
        if is_packed(format):
            self._scales_key, self._packed_form = "", form
        else:
            self._scales_key = marking_key(format)
            self._buffers.update({self._scales_key: None, "weight_format": None})
        _patches.serve(self)

    def _freeze(self, matrix: Tensor) -> None:
        self.weight = QuantizedWeight(freeze(self._form, matrix))

    @property
    def _form(self) -> Form:
        return self._packed_form or self.format

    @property
    def _rest(self) -> tuple[Tensor, ...]:
        """The parts that go with plain codes."""
        scales = self._buffers.get(self._scales_key)
        return self._packed_rest if scales is None else (plain_scales(scales),)

    @property
    def trainable(self) -> bool:
        """Whether `weight` is a float master, and not frozen codes."""
        return self._buffers.get(self._scales_key) is None and len(self._packed_rest) == 0

    @property
    def weight(self) -> Any:
        """A `QuantizedWeight`, or a trainable layer's float master."""
        weight: Any = self._parameters.get("weight")
        if weight is None and (weight := self.__dict__.get("weight")) is None:
            raise AttributeError("weight")
        if self._shows_raw_codes or self.trainable:
            return weight
        self._pair_scales()
        if type(weight) is not QuantizedWeight:
            if is_distributed(weight) or weight.is_floating_point():
                return weight
        elif not _is_dynamo_compiling() and (
            self._packed_form or type(self._buffers[self._scales_key]) is Scales
        ):
            return weight
        if _is_dynamo_compiling():
            return traced_weight(self)
        return QuantizedWeight._parameter(Storage(*self._operands()[0]))

    @weight.setter
    def weight(self, value: Tensor) -> None:
        """Only what is no parameter comes here, as in a DataParallel replica or a pruned layer."""
        self.__dict__["weight"] = value

    @weight.deleter
    def weight(self) -> None:
        del self.__dict__["weight"]

    def quantized_weight(self) -> tuple[Any, ...]:
        """The weight as the ops take it, in plain tensors: (codes, scales) in the format "int8",
        (format, codes, scales) in "int8_rotated", and (spec, *parts) in a 4-bit one."""
        weight = self._operands()[0]
        weight = quantize(*weight[:2]) if weight[2] is None else weight
        return weight[1:] if self.format == BITSANDBYTES_FORMAT else weight

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The float weight that those stand for. If it is sharded, every rank has to ask."""
        form, values, *rest = self._operands()[0]
        values = whole(raw_shard(values).detach())
        if rest[0] is None:
            return dequantize(quantize(form, values), dtype)
        return dequantize((form, values, *(part.to(values.device) for part in rest)), dtype)

    def _name(self) -> str:
        return name_of(lambda module: module is self)

    def _check_format(self, format: str | None) -> None:
        if format not in (self.format, None):
            raise ArgumentError(
                f"{self._name()} has the format {self.format}, and its new weight {format}. "
                f'Assign QuantizedWeight(floats, format="{self.format}")'
            )

    def _operands(self) -> tuple[Weight, Tensor | None]:
        """The weight in plain tensors, and the bias."""
        parameters = self._parameters  # nn.Module's attribute look-up is slow
        scales: Any = self._buffers.get(self._scales_key)
        bias = parameters["bias"] if "bias" in parameters else getattr(self, "bias", None)
        weight = parameters.get("weight")
        if weight is None:  # as in a DataParallel replica, or under a parametrization
            weight = self.__dict__.get("weight")
            weight = self.weight if weight is None else weight
        if type(weight) is QuantizedWeight:
            stored = weight._stored
            is_paired = type(scales) is Scales or stored.is_packed
            if is_paired and not stored.lacks and stored.format == self.format:
                return stored.weight, bias
            self._check_format(stored.format)
            self._pair_scales()
            weight._check_complete()
            if scales is None or type(self._buffers[self._scales_key]) is Scales:
                return weight._stored.weight, bias
            return (stored.form, stored.codes, plain_scales(scales).float()), bias
        if self._first_entries is not None:
            raise half_loaded(f"the weight of {self._name()}", self._lacks)
        if scales is None and self._packed_rest and not weight.is_floating_point():
            return (self._packed_form, weight, *self._packed_rest), bias
        if scales is None or weight.is_floating_point():
            return (self._packed_form or self.format, weight, None), bias
        if self.format != BITSANDBYTES_FORMAT and weight.ndim == 3:  # a state dict's, as they are
            weight = weight.squeeze(-1)
        scales = scales if type(scales) is Tensor else plain_scales(scales)
        return (self.format, weight, scales), bias

    def _forget_parts(self) -> None:
        if self._packed_form:
            self._packed_rest = ()
        else:
            self._buffers.update({self._scales_key: None, "weight_format": None})

    def _pair_scales(self, replace: bool = False) -> None:
        """Has the layer follow its weight's other parts, since loaders replace either unannounced.
        Plain scales that stand in the buffer's place for a while stay there, unless `replace`."""
        key = self._scales_key
        if _is_compiling() or self._shows_raw_codes:
            return
        if not (self._packed_form or key in self._buffers):  # it is still being made
            return
        weight, scales = self._parameters.get("weight"), self._buffers.get(key)
        if weight is None and not self.__dict__.get("_is_replica"):
            self._forget_parts()  # it was parametrized
        if is_distributed(weight) and not self.trainable:
            from quaver.torch._weights import sharded  # DTensor is slow to import

            sharded.as_sharded_codes(weight, (self._form, self._rest, self._name))
        if type(weight) is not QuantizedWeight:
            return
        if weight._stored.is_packed:
            self._check_format(weight.format)
            vars(self).update(
                _packed_form=weight._stored.form, _packed_rest=weight._stored.parts[1:]
            )
            return
        if not (replace or scales is None or type(scales) is Scales):
            if weight._stored.lacks != "scales" or self._first_entries or scales.is_meta:
                return
            weight._set_scales(scales)
        own, layout = weight._stored.scales, self._buffers["weight_format"]
        if getattr(scales, "exact", None) is not own:
            self._buffers[key] = Scales.of(own)
        if self.format == BITSANDBYTES_FORMAT and (layout is None or layout.device != own.device):
            # 0 says that the codes aren't tiled. AveragedModel can't average an integer buffer.
            self._buffers["weight_format"] = own.new_zeros(())

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        """nn.Module's. Every walk over a model's parameters or buffers comes here first."""
        self._pair_scales()
        is_quantized = type(self._parameters.get("weight")) is QuantizedWeight
        tracer = is_quantized and not _is_dynamo_compiling() and listing_tracer.get()
        if not tracer:
            yield from super().named_modules(*arguments, **keywords)
            return
        # A graph takes the plain codes and scales. The compiler marks these very tensors as staying
        # in place; otherwise a CUDA graph would copy them for each call.
        _, codes, *rest = self._operands()[0]
        weight: Any = nn.Parameter(codes, False) if tracer == "export" else codes
        plain = nn.Module()
        plain._parameters, plain._modules = {**self._parameters, "weight": weight}, self._modules
        plain._buffers = dict(self._buffers)
        if self._scales_key:
            plain._buffers[self._scales_key] = rest[0]
        elif tracer == "compile":  # an exported program holds them as constants
            plain._buffers |= {f"part{index}": part for index, part in enumerate(rest)}
        yield from plain.named_modules(*arguments, **keywords)

    def register_parameter(self, name: str, param: Any) -> None:
        """Makes `a.weight = b.weight` tie: codes bring their scales, and floats need none."""
        is_made = self._packed_form or self._scales_key in self._buffers
        if name != "weight" or param is None or not is_made:
            return super().register_parameter(name, param)
        given = self.__dict__.pop("_given_scales", None)
        if not is_float(param):  # bitsandbytes' codes carry their SCB
            self._check_format(getattr(param, "format", "int8" if "SCB" in vars(param) else None))
        if isinstance(param, QuantizedWeight):
            param = param if param._is_whole() else QuantizedWeight(param)
        elif not (param.is_floating_point() or is_distributed(param) or self._shows_raw_codes):
            if self._packed_form:
                raise ArgumentError(
                    f"the new weight of {self._name()} is plain {param.dtype}. Assign a "
                    "QuantizedWeight, or load codes with their state through load_state_dict"
                )
            marks = vars(param)  # such as a loader's, that it needs no initializing
            scales = marks.get("SCB", given)
            if scales is None and not param.is_meta and not (param.data.abs() == 127).any():
                raise ArgumentError(
                    f"the new weight of {self._name()} looks like floats cast to {param.dtype}. "
                    "Assign QuantizedWeight(floats), or QuantizedWeight(codes, scales=scales)"
                )
            param = QuantizedWeight(param, scales=scales, format=self.format)
            vars(param).update(marks)
        self.__dict__.pop("_first_entries", None)
        super().register_parameter(name, param)
        if is_float(param) and not param.is_meta:  # loaders put placeholders on meta
            self._forget_parts()
        self._pair_scales(replace=True)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Hands new scales to the weight, or to the plain codes that are assigned next."""
        if name != self._scales_key or tensor is None or self._shows_raw_codes:
            return super().register_buffer(name, tensor, persistent)
        scales = plain_scales(tensor)
        stored = getattr(self._parameters.get("weight"), "_stored", None)
        if not (stored and stored.lacks == "scales"):
            self.__dict__["_given_scales"] = scales
        if stored and scales is not stored.scales and not stored.codes.is_meta:
            # A new weight: another layer may share the old one.
            self._parameters["weight"] = QuantizedWeight(stored.codes, False, scales, self.format)
        super().register_buffer(name, Scales.of(scales.float()), persistent)
        self._pair_scales()

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        _patches.serve(self)
        codes, scales = self._parameters.get("weight"), self._buffers.get("SCB")
        if type(codes) is nn.Parameter and scales is not None and not self._shows_raw_codes:
            weight = QuantizedWeight(codes, scales=scales)  # 0.1.0 stored them apart
            self._parameters["weight"] = vars(codes).setdefault("for_tied_layers", weight)
        self._pair_scales(replace=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._pair_scales()
        weight, scales = self._parameters.get("weight"), self._buffers.get(self._scales_key)
        exact = () if self.trainable else (weight, scales, self._buffers.get("weight_format"))
        if self._packed_form and weight is not None and type(weight) is not QuantizedWeight:
            self._packed_rest = tuple(uncast(fn, part) for part in self._packed_rest)

        def move_without_casting(tensor: Tensor) -> Tensor:
            if isinstance(tensor, QuantizedWeight):
                return tensor._moved(fn)
            if tensor is scales and type(weight) is QuantizedWeight:
                return tensor
            if isinstance(tensor, Scales):
                return Scales.of(uncast(fn, plain_scales(tensor)))
            if any(tensor is each for each in exact):
                return uncast(fn, raw_shard(tensor))
            return fn(tensor)

        nn.Module._apply(self, move_without_casting, recurse)
        self._pair_scales(replace=True)
        return self


def _scales_property(key: str) -> property:
    """The buffer as an attribute, which is paired first, and is plain in a compiled graph."""

    def get(layer: PairedWeight) -> Tensor | None:
        """The float32 absmax of each row of a frozen weight, in the format that has this key."""
        if key not in layer._buffers:
            raise AttributeError(key)
        if _is_dynamo_compiling() and not layer.trainable:
            scales: Tensor = layer._operands()[0][2]
            return scales
        layer._pair_scales()
        return layer._buffers[key]

    def put(layer: PairedWeight, scales: Tensor | None) -> None:
        layer.register_buffer(key, scales)

    return property(get, put)


for _key in SCALES_KEYS:
    setattr(PairedWeight, _key, _scales_property(_key))
