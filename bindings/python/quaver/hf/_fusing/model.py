"""`fuse_` and its report.

A fused module keeps its children and tensors, and gets a subclass of its class, of the same name.
So whatever finds modules by name or type still does, and copies and replicas are fused too.
"""

import functools
import types
import warnings
from typing import Any, NamedTuple, TypeVar

from torch import nn

from quaver.errors import DTypeError
from quaver.hf._fusing import forwards
from quaver.hf._fusing.devices import check_device
from quaver.hf._fusing.forwards import KEEPS_LOSS, LAST_REASON
from quaver.hf._fusing.joining import join_
from quaver.hf._fusing.operands import FAMILIES, NotFusedError, read_block, role
from quaver.hf._fusing.shared import check_decoder
from quaver.torch._conversion.report import reason_lines

_Model = TypeVar("_Model", bound=nn.Module)

_FORWARDS: dict[str | None, forwards.Forward] = {
    "DecoderLayer": forwards.block_forward,
    "Model": forwards.decoder_forward,
    "ForCausalLM": forwards.language_model_forward,
}
_OTHER_FAMILY = f"it has no decoder of the families {', '.join(FAMILIES.values())}"


@functools.cache
def _fused_class(base: type[nn.Module]) -> type[nn.Module]:
    ordinary, fused = base.forward, _FORWARDS[role(base)]

    @functools.wraps(ordinary)  # Trainer and generate read the signature
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return fused(self, ordinary, *arguments, **keywords)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _unpickle, (base,), self.__getstate__()

    def apply(self: nn.Module, *arguments: Any, **keywords: Any) -> nn.Module:
        """Behind `to` and `cuda`."""
        base._apply(self, *arguments, **keywords)
        _join_if_on_gpu(self)
        return self

    def get_compiled_call(self: Any, compile_config: Any = None) -> Any:
        """On a GPU, `generate` compiles unasked for a static cache, which would unfuse it."""
        if compile_config is None and _would_all_fuse(self.model):
            return self.__call__
        return base.get_compiled_call(self, compile_config)  # type: ignore[attr-defined]

    members = {"forward": forward, "__reduce_ex__": reduce, "_is_fused": True}
    if role(base) == "DecoderLayer":
        members["_apply"] = apply
    elif role(base) == "ForCausalLM":
        members["get_compiled_call"] = get_compiled_call
    return type(base.__name__, (base,), {**members, "__module__": base.__module__})


def _unpickle(base: type[nn.Module]) -> nn.Module:
    return object.__new__(_fused_class(base))  # type: ignore[arg-type]


def _is_fused(module: nn.Module) -> bool:
    return hasattr(type(module), "_is_fused")


def _join_if_on_gpu(block: nn.Module) -> None:
    if all(each.is_cuda for each in block.parameters()):
        join_(block)


def _change_class(module: nn.Module) -> None:
    base, state = type(module), vars(module)
    module.__class__ = _fused_class(base)  # type: ignore[arg-type]
    for name in "forward", "_old_forward":  # where accelerate keeps the method that it wraps
        if getattr(state.get(name), "__func__", None) is base.forward:
            state[name] = types.MethodType(type(module).forward, module)


def fuse_(model: _Model, *, loss: bool = True) -> _Model:
    """Makes each decoder block of a transformers model one call into C, and its loss another.

    It works in place and returns the model, whose weights and state dict stay as they are. Weights
    may be float or quantized, and PEFT's LoRA may be added before or after. Whatever can't be fused
    takes the ordinary path, and `fusion_report` says why.

    On a GPU it also moves some weights next to each other, so call it after quantizing.

    Args:
        loss: also take the loss of a call with `labels` in chunks. Its `logits` are then only
            computed if they are used.
    """
    if not isinstance(model, nn.Module):
        raise DTypeError(f"expected a transformers or PEFT model, got {type(model).__name__}")
    for module in model.modules():
        if role(type(module)) in _FORWARDS and not _is_fused(module):
            _change_class(module)
        if role(type(module)) == "DecoderLayer":
            _join_if_on_gpu(module)
        if role(type(module)) == "ForCausalLM":
            vars(module)[KEEPS_LOSS] = not loss
    if not any(role(type(module)) == "Model" for module in model.modules()):
        warnings.warn(
            f"fuse_ leaves {type(model).__name__} as it is: {_OTHER_FAMILY}", stacklevel=2
        )
    return model


class FusionReport(NamedTuple):
    """Which blocks and losses were fused in their last call. A loss has the name of its head."""

    fused: list[str]
    ordinary: dict[str, str]  # by name, why each of the others took the ordinary path

    def __str__(self) -> str:
        count = f"{len(self.fused)} of {len(self.fused) + len(self.ordinary)} parts are fused"
        return "\n".join([count, *(f"  ordinary: {line}" for line in reason_lines(self.ordinary))])


def _reason(part: Any, decoder: Any) -> str:
    """Why a block, or a language model's loss, isn't fused; "" if it is."""
    if role(type(part)) not in _FORWARDS:
        return f"it is a {type(part).__module__}.{type(part).__name__}"
    if not _is_fused(part):
        return "fuse_ hasn't been called on it"
    if LAST_REASON in vars(part):
        return str(vars(part)[LAST_REASON])
    if "forward" in vars(part) and "_hf_hook" not in vars(part):
        return "its forward pass was replaced, and the fused one hasn't been called since"
    return _foreseen_reason(part, decoder)


def _would_all_fuse(decoder: Any) -> bool:
    return all(_is_fused(each) and not _foreseen_reason(each, decoder) for each in decoder.layers)


def _foreseen_reason(part: Any, decoder: Any) -> str:
    """The same for a call without gradients."""
    try:
        check_device(next(part.parameters()))
        if decoder is None:
            forwards.check_loss(part, with_grad=False)
        else:
            check_decoder(decoder, {})
            read_block(part, with_grad=False)
    except NotFusedError as error:
        return str(error)
    return ""


def fusion_report(model: nn.Module) -> FusionReport:
    """What `fuse_` fused in the last call. Before any, what one without gradients would find."""
    reasons = {}
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if role(type(module)) == "ForCausalLM":
            reasons[f"{prefix}lm_head"] = _reason(module, None)
        elif role(type(module)) == "Model":
            for index, layer in enumerate(module.get_submodule("layers").children()):
                blocks = (each for each in layer.modules() if role(type(each)) == "DecoderLayer")
                reasons[f"{prefix}layers.{index}"] = _reason(next(blocks, layer), module)
    reasons = reasons or {type(model).__name__: _OTHER_FAMILY}
    fused = [name for name, reason in reasons.items() if not reason]
    return FusionReport(fused, {name: reason for name, reason in reasons.items() if reason})


# A pickled model holds this function, and must name it by a public path.
FusionReport.__module__ = fuse_.__module__ = _unpickle.__module__ = "quaver.hf"
_unpickle.__qualname__ = "fuse_.unpickle"
vars(fuse_)["unpickle"] = _unpickle
