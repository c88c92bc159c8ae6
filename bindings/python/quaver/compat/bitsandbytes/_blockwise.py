"""Block-wise quantization and its state."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quaver import _formats
from quaver.compat.bitsandbytes.utils import pack_dict_to_tensor, unpack_tensor_to_dict
from quaver.errors import ArgumentError, CheckpointError, ShapeError
from quaver.torch import functional as ops
from quaver.torch._weights.packed_entries import check_table_of

_PACKED = "quant_state.bitsandbytes__"  # starts the key of a 4-bit state's JSON


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """The result, in `out` if there is one. That may be flat, or have another float type."""
    if out is None:
        return result
    if out.numel() != result.numel():
        raise ShapeError(f"out has shape {tuple(out.shape)}; the result's is {tuple(result.shape)}")
    if out.dtype != result.dtype and not (out.is_floating_point() and result.is_floating_point()):
        raise ArgumentError(f"out is {out.dtype}; the result is {result.dtype}")
    return out.copy_(result.reshape(out.shape))


@dataclass(eq=False)
class QuantState:
    """What `dequantize_blockwise` or `dequantize_4bit` needs beside the codes.

    Block-wise state unpacks to (absmax, code), and 4-bit state to bitsandbytes' older list.
    """

    absmax: Tensor
    shape: torch.Size | None = None
    code: Tensor | None = None
    blocksize: int | None = None
    quant_type: str | None = None
    dtype: torch.dtype | None = None
    offset: Tensor | None = None
    state2: "QuantState | None" = None

    @property
    def nested(self) -> bool:
        """Whether the scales are themselves quantized."""
        return self.state2 is not None

    def __iter__(self) -> Iterator[Any]:
        """The pair has no room for a second level, so nested scales come out decoded."""
        if self.quant_type:
            inner = [self.offset, self.state2] if self.nested else None
            return iter(
                (self.absmax, self.shape, self.dtype, self.blocksize, inner, self.quant_type)
            )
        if self.state2 is None or self.offset is None:
            return iter((self.absmax, self.code))
        return iter((dequantize_blockwise(self.absmax, self.state2) + self.offset, self.code))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        def same(a: Any, b: Any) -> bool:
            if isinstance(a, Tensor) and isinstance(b, Tensor):
                return torch.equal(a, b.to(a.device))
            return type(a) is type(b) and a == b

        if not isinstance(other, QuantState):
            return False
        return all(same(value, getattr(other, name)) for name, value in vars(self).items())

    def to(self, device: torch.device | str | int) -> "QuantState":
        """Moves the state in place."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor | QuantState):
                setattr(self, name, value.to(device))
        return self

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """The state under bitsandbytes' keys. As there, only 4-bit state is ever `packed`."""
        entries: dict[str, Any] = {
            "quant_type": self.quant_type,
            "absmax": self.absmax,
            "blocksize": self.blocksize,
            "quant_map": self.code,
            "dtype": str(self.dtype or torch.float32).removeprefix("torch."),
            "shape": None if self.shape is None else tuple(self.shape),
        }
        if self.state2 is not None and self.offset is not None:
            inner = self.state2.as_dict()
            for key in "absmax", "blocksize", "quant_map", "dtype":
                entries[f"nested_{key}"] = inner[key]
            entries["nested_offset"] = self.offset.item()
        if not (packed and self.quant_type):
            return entries
        tensors = {key: each for key, each in entries.items() if isinstance(each, Tensor)}
        others = {key: each for key, each in entries.items() if key not in tensors}
        return {**tensors, _PACKED + self.quant_type: pack_dict_to_tensor(others)}

    def __getattr__(self, name: str) -> Tensor:
        """The end of the packed key, as FSDP asks for it."""
        if not name.startswith("bitsandbytes__") or name != f"bitsandbytes__{self.quant_type}":
            raise AttributeError(f"'QuantState' object has no attribute {name!r}")
        packed: Tensor = self.as_dict(packed=True)[f"quant_state.{name}"]
        return packed

    @classmethod
    def from_dict(cls, qs_dict: dict[str, Any], device: torch.device | str) -> "QuantState":
        """The state that `as_dict` described, packed or not. Keys may have a layer's prefix."""
        fields = {key.rpartition(".")[2]: value for key, value in qs_dict.items()}
        for key in (key for key in qs_dict if _PACKED in key):
            _formats.QuantState.from_json(bytes(qs_dict[key].tolist()), key)  # which checks it
            fields |= unpack_tensor_to_dict(qs_dict[key])

        def field(name: str) -> Any:
            if name not in fields:
                raise CheckpointError(f"the quant state lacks {name}")
            return fields[name]

        def level(prefix: str) -> "QuantState":
            return cls(
                field(f"{prefix}absmax"),
                code=field(f"{prefix}quant_map"),
                blocksize=field(f"{prefix}blocksize"),
                dtype=getattr(torch, field(f"{prefix}dtype")),
            )

        state = level("")
        state.quant_type = fields.get("quant_type")
        state.shape = None if fields.get("shape") is None else torch.Size(fields["shape"])
        if "nested_absmax" in fields or "nested_offset" in fields:
            state.state2 = level("nested_")
            state.offset = torch.tensor(float(field("nested_offset")), dtype=torch.float32)
        if state.quant_type:
            check_table_of("quant_map", state.quant_type, state.code)
        if state.quant_type and state.state2 is not None:
            check_table_of("nested_quant_map", None, state.state2.code)
        return state.to(device)


def _book(code: Tensor | None, like: Tensor) -> Tensor | None:
    return None if code is None else code.to(like.device)


def _quantize(values: Tensor, book: Tensor | None, blocksize: int, nested: bool) -> Sequence[Any]:
    """A second moment's qmap falls from 0 to -1, so positive values need negative scales with it.

    bitsandbytes takes only rising books, so no other is mistaken for it.
    """
    quantize = functools.partial(ops.blockwise_quantize, block_size=blocksize, nested=nested)
    if book is None or book.shape != (256,) or book.dtype != torch.float32:
        return quantize(values, custom_book=book)
    sign = torch.ones_like(book[0]).masked_fill_((book[0] == 0) & (book[-1] == -1), -1)
    parts = quantize(values, custom_book=book * sign)
    return [part if part is None or part.dtype == torch.uint8 else part * sign for part in parts]


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """uint8 codes of the book `code`, and their state. `out` and `absmax` receive them if given."""
    codes, scales, inner_scales, offset = _quantize(A.detach(), _book(code, A), blocksize, nested)
    book = ops.code_book("signed", A.device) if code is None else code.to(A.device, copy=True)
    state = QuantState(deliver(scales, absmax), None, book, blocksize, None, A.dtype, offset)
    if inner_scales is not None:
        inner_book = ops.code_book("signed", A.device)
        state.state2 = QuantState(inner_scales, None, inner_book, blocksize, None, torch.float32)
    return deliver(codes, out), state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | tuple[Tensor, Tensor] | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> Tensor:
    """Decodes by a QuantState, by an (absmax, code) pair, or by `absmax` and `code`.

    The last two need `blocksize`, and give float32. The state says whether it is nested.
    Stacked codes, such as AdEMAMix's `state1`, take a row of `absmax` each.
    """
    if getattr(quant_state, "quant_type", None):
        raise ArgumentError("quant_state is 4-bit; call dequantize_4bit")
    if hasattr(quant_state, "state2") and not isinstance(quant_state, QuantState):
        theirs: Any = quant_state
        quant_state = QuantState.from_dict(theirs.as_dict(), A.device)
    if quant_state is not None:
        absmax, code = quant_state
    if absmax is None:
        raise ArgumentError("dequantize_blockwise needs quant_state or absmax")
    decode = functools.partial(
        ops.blockwise_dequantize,
        block_size=getattr(quant_state, "blocksize", None) or blocksize,
        custom_book=_book(code, A),
        dtype=getattr(out, "dtype", None) or getattr(quant_state, "dtype", None) or torch.float32,
    )
    if absmax.ndim == 2 and A.ndim > 1 and len(A) == len(absmax) > 0:
        return deliver(torch.stack(list(map(decode, A, absmax))), out)
    return deliver(decode(A, absmax.flatten()), out)
