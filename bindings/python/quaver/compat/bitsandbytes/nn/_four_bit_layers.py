"""Linear4bit over `Int8Linear`, and Embedding4bit over `Int8Embedding`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from quaver.compat.bitsandbytes._four_bit import bytes_of, form_for, in_storage, state_of, weight_of
from quaver.compat.bitsandbytes.nn._params4bit import PUBLIC_MODULE, Params4bit
from quaver.torch import Int8Embedding, Int8Linear, QuantizedWeight
from quaver.torch._layers.weight_holder import WeightHolder
from quaver.torch._shards import is_distributed
from quaver.torch._weights.formats import Weight, marking_key
from quaver.torch._weights.state_dicts import take_weight


class _FourBitLayer(WeightHolder):
    """A layer whose `weight` is a `Params4bit`. It follows that, and has the state at hand for
    when FSDP puts plain codes in its place."""

    quant_storage: torch.dtype
    _shows_raw_codes = True

    def _hold(self, nested: bool, quant_type: str, quant_storage: torch.dtype) -> None:
        self.quant_storage = quant_storage
        options: Any = {"quant_type": quant_type, "quant_storage": quant_storage, "module": self}
        self.weight = Params4bit(self.weight.data, compress_statistics=nested, **options)

    @property
    def quant_state(self) -> Any:
        """The weight's, or None before it is quantized."""
        self._pair_scales()
        if hasattr(self.weight, "quant_state"):
            return self.weight.quant_state
        return None if self.trainable else state_of(self._operands()[0])

    @quant_state.setter
    def quant_state(self, state: Any) -> None:
        self.weight.quant_state = state

    @property
    def trainable(self) -> bool:
        """Whether the weight is still float."""
        self._pair_scales()
        return len(self._packed_rest) == 0

    def _pair_scales(self, replace: bool = False) -> None:
        weight: Any = self._parameters.get("weight")
        rest: list[Tensor] = []
        if torch.compiler.is_dynamo_compiling() or not hasattr(weight, "bnb_quantized"):
            return
        if not weight.bnb_quantized:
            form = form_for(weight.quant_type, weight.blocksize, weight.compress_statistics)
        elif weight.quant_state is not None:
            form, _, *rest = weight_of(weight, weight.quant_state)
        else:  # it was rebuilt without its state, which the layer has kept
            if self._packed_rest:
                weight._take_state(state_of((self._packed_form, weight, *self._packed_rest)))
            return
        vars(self).update(format=form[0], _packed_form=form, _packed_rest=tuple(rest))

    def _operands(self) -> tuple[Weight, Tensor | None]:
        is_float, weight, bias = self.trainable, self.weight, self._parameters.get("bias")
        if is_float or self._first_entries is not None:
            return super()._operands()
        codes = weight if is_distributed(weight) else bytes_of(weight)
        return (self._packed_form, codes, *self._packed_rest), bias

    def _quantize_if_float(self) -> None:
        weight = self._parameters.get("weight")
        if type(weight) is Params4bit and not weight.bnb_quantized and not weight.is_meta:
            with torch.inference_mode(False):
                weight._quantize(weight.device)

    def register_parameter(self, name: str, param: Any) -> None:
        """A `QuantizedWeight` becomes a `Params4bit`, as after merging an adapter."""
        if name == "weight" and isinstance(param, QuantizedWeight):
            self._check_format(param.format)
            param = Params4bit(param, quant_storage=self.quant_storage, module=self)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        weight = self.weight
        if not isinstance(weight, Params4bit):
            return super()._apply(fn, recurse)
        if not weight.bnb_quantized:
            fn(weight)  # quantizes if it is a move
        self._pair_scales()
        rest, self._parameters["weight"] = self._packed_rest, nn.Parameter(weight.data, False)
        try:
            return super()._apply(fn, recurse)
        finally:
            moved = self.weight.data
            weight = weight if moved.device == weight.device else weight._like(moved)
            weight.data, self._parameters["weight"] = moved, weight
            if rest and rest[0] is not self._packed_rest[0]:
                weight.quant_state = state_of((self._packed_form, moved, *self._packed_rest))

    def _take_weight(self, state_dict: dict[str, Any], prefix: str) -> Weight | None:
        """Codes load at any time. Floats stay float until the layer is quantized."""
        is_frozen = not self.trainable or prefix + marking_key(self.format) in state_dict
        dtype = self.weight.dtype if self.trainable else getattr(torch, self._packed_form[5])
        return take_weight(state_dict, prefix, self._packed_form, self._shape, dtype, is_frozen)

    def _entries_to_load(self, weight: Weight) -> dict[str, Tensor]:
        own = self.weight
        if not isinstance(own, Params4bit):
            return super()._entries_to_load(weight)
        if weight[2] is None:
            return {"weight": own._like(weight[1])}
        device = weight[1].device if own.is_meta else own.device
        codes, *rest = (part.detach().to(device, copy=True) for part in weight[1:])
        codes = in_storage(codes, own.quant_storage)
        own = self._parameters["weight"] = own._like(codes) if own.is_meta else own
        own.requires_grad_(False).data = codes
        own._take_state(state_of((weight[0], codes, *rest)))
        return {"weight": own}


class Linear4bit(_FourBitLayer, Int8Linear):
    """`Int8Linear` in a 4-bit format and `weight_only` mode, with bitsandbytes' life cycle: the
    first move to a device or forward pass quantizes the weight.

    Args:
        compute_dtype: the input is cast to it, and the result back. If None, the first input sets
            it, unless that is float16.
    """

    __module__ = PUBLIC_MODULE

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_type: Any = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        form_for(quant_type, None, False)
        options: Any = {"format": quant_type, "mode": "weight_only", "trainable": True}
        super().__init__(input_features, output_features, bias, device, **options)
        self._hold(compress_statistics, quant_type, quant_storage)
        self.compute_dtype, self.compute_type_is_set = compute_dtype, compute_dtype is not None

    def set_compute_type(self, x: Tensor) -> None:
        """Takes the input's dtype if that is float32 or bfloat16."""
        if x.dtype in (torch.float32, torch.bfloat16):
            self.compute_dtype = x.dtype

    def forward(self, input: Tensor) -> Any:
        """`Int8Linear.forward` in `compute_dtype`. The result has the input's dtype."""
        self._quantize_if_float()
        if not self.compute_type_is_set:
            self.set_compute_type(input)
            self.compute_type_is_set = True
        self._explain_bad_input(input)
        return super().forward(input.to(self.compute_dtype or input.dtype)).to(input.dtype)


class LinearFP4(Linear4bit):
    """`Linear4bit` in FP4."""

    __module__ = PUBLIC_MODULE

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        options = compute_dtype, compress_statistics, "fp4", quant_storage, device
        super().__init__(input_features, output_features, bias, *options)


class LinearNF4(Linear4bit):
    """`Linear4bit` in NF4."""

    __module__ = PUBLIC_MODULE

    def __init__(
        self,
        input_features: int,
        output_features: int,
        bias: bool = True,
        compute_dtype: torch.dtype | None = None,
        compress_statistics: bool = True,
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        options = compute_dtype, compress_statistics, "nf4", quant_storage, device
        super().__init__(input_features, output_features, bias, *options)


class Embedding4bit(_FourBitLayer, Int8Embedding):
    """A frozen embedding that the first move to a device or forward pass quantizes."""

    __module__ = PUBLIC_MODULE

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: Any = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        form_for(quant_type, None, False)
        nn.Embedding.__init__(self, num_embeddings, embedding_dim, device=device, dtype=dtype)
        self.dtype = self.weight.dtype
        self._start_holding(quant_type)
        self._hold(False, quant_type, quant_storage)

    def forward(self, input: Tensor) -> Tensor:
        """The vectors of these indices, in the module's dtype."""
        self._quantize_if_float()
        return super().forward(input)


class EmbeddingFP4(Embedding4bit):
    """`Embedding4bit` in FP4."""

    __module__ = PUBLIC_MODULE

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, "fp4", quant_storage, device)


class EmbeddingNF4(Embedding4bit):
    """`Embedding4bit` in NF4."""

    __module__ = PUBLIC_MODULE

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Any = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, "nf4", quant_storage, device)
