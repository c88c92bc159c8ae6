"""The parameter class of the 4-bit layers."""

import copy
import operator
from typing import Any, Self

import torch
from torch import Tensor, nn

from quaver.compat.bitsandbytes._blockwise import QuantState
from quaver.compat.bitsandbytes._four_bit import as_matrix, form_for, in_storage, state_of
from quaver.torch import QuantizedWeight
from quaver.torch._weights.storage import freeze

PUBLIC_MODULE = "quaver.compat.bitsandbytes.nn.modules"  # which pickles name


class Params4bit(nn.Parameter):
    """A weight that turns into packed 4-bit codes, with a `quant_state`, when sent to a device."""

    __module__ = PUBLIC_MODULE

    quant_state: Any
    blocksize: int
    compress_statistics: bool
    quant_type: Any
    quant_storage: torch.dtype
    module: Any
    bnb_quantized: bool

    def __new__(
        cls,
        data: Tensor | None = None,
        requires_grad: bool = False,
        quant_state: QuantState | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = True,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        module: nn.Module | None = None,
        bnb_quantized: bool = False,
        **ignored: Any,  # transformers and accelerate pass on whatever a weight's __dict__ holds
    ) -> Self:
        if isinstance(data, QuantizedWeight):
            stored = QuantizedWeight(data)._stored
            data = in_storage(stored.codes, quant_storage) if stored.is_packed else data.float()
            quant_state = state_of(stored.weight) if stored.is_packed else None
            bnb_quantized = stored.is_packed
        values = torch.empty(0) if data is None else data.detach()
        weight = Tensor._make_subclass(cls, values, requires_grad)
        weight.blocksize = 64 if blocksize is None else blocksize
        weight.compress_statistics, weight.quant_type = compress_statistics, quant_type
        weight.quant_storage, weight.module = quant_storage, module
        weight.quant_state, weight.bnb_quantized = quant_state, bnb_quantized
        # PEFT hands the old attributes over with new floats, and says so by `bnb_quantized`.
        if quant_state is not None and (bnb_quantized or not values.is_floating_point()):
            weight._take_state(quant_state)
        return weight

    @classmethod
    def from_prequantized(
        cls,
        data: Tensor,
        quantized_stats: dict[str, Any],
        requires_grad: bool = False,
        device: Any = None,
        module: nn.Module | None = None,
        **ignored: Any,
    ) -> Self:
        """Over packed codes and the entries of `QuantState.as_dict`; by default where they are."""
        device = data.device if device is None else device
        state = QuantState.from_dict(quantized_stats, device)
        options: Any = {"quant_storage": data.dtype, "module": module, "bnb_quantized": True}
        return cls(data.to(device), requires_grad, state, **options)

    def _take_state(self, state: Any) -> None:
        self.quant_state, self.bnb_quantized = state, True
        self.blocksize, self.quant_type = state.blocksize, state.quant_type
        self.compress_statistics = state.nested

    def _like(self, data: Tensor, **changes: Any) -> "Params4bit":
        return Params4bit(data, self.requires_grad, **(vars(self) | changes))

    def _quantize(self, device: Any) -> Self:
        """In place, so that a module gets the state."""
        form = form_for(self.quant_type, self.blocksize, self.compress_statistics)
        weight = freeze(form, as_matrix(self.data.to(device)))
        state = state_of(weight, self.shape)
        self.requires_grad_(False).data = in_storage(weight[1], self.quant_storage)
        self._take_state(state)
        return self

    def to(self, *arguments: Any, **keywords: Any) -> "Params4bit":
        """Tensor.to. Naming a device quantizes a float weight in place; codes are never cast."""
        parse: Any = torch._C._nn._parse_to
        device = parse(*arguments, **keywords)[0]
        if self.bnb_quantized:
            moved = self.data.to(device)
            if moved.device == self.device or self.quant_state is None:
                return self._like(moved)
            return self._like(moved, quant_state=copy.deepcopy(self.quant_state).to(moved.device))
        if device is None or device.type == "meta":
            return self._like(self.data.to(*arguments, **keywords))
        return self._quantize(device)

    def cuda(self, device: Any = None, *arguments: Any, **keywords: Any) -> "Params4bit":
        """`to` a GPU."""
        return self.to("cuda" if device is None else device)

    def cpu(self, *arguments: Any, **keywords: Any) -> "Params4bit":
        """`to` the CPU."""
        return self.to("cpu")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Params4bit, (self.data, self.requires_grad), {**vars(self), "module": None}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def __copy__(self) -> "Params4bit":
        return self._like(self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Params4bit":
        state, module = (
            copy.deepcopy(self.quant_state, memo),
            memo.get(id(self.module), self.module),
        )
        return self._like(self.data.clone(), quant_state=state, module=module)


# FSDP follows each key of a state dict as attributes.
for _name, _path in {
    **{name: name for name in ("absmax", "code", "offset", "state2")},
    **{f"nested_{name}": f"state2.{name}" for name in ("absmax", "blocksize", "dtype")},
    "quant_map": "code",
    "nested_quant_map": "state2.code",
    "nested_offset": "offset",
}.items():
    _getter = operator.attrgetter(f"quant_state.{_path}")
    setattr(Params4bit, _name, property(_getter, doc=f"`quant_state.{_path}`."))
