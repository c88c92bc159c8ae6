"""Turning a model's linear layers into quantized ones."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from quaver import _patches
from quaver._names import Backward, Format, Mode
from quaver.errors import ArgumentError, DTypeError
from quaver.torch._conversion.choice import (
    Choice,
    choose_layers,
    pass_on_hooks,
    record_reason,
    tied_tables,
)
from quaver.torch._conversion.experts import experts_as_layers, kept_together
from quaver.torch._conversion.report import announce
from quaver.torch._conversion.survey import exact_backward_ids
from quaver.torch._layers.checkpoint_guard import guard_checkpoints
from quaver.torch._layers.int8_embedding import Int8Embedding
from quaver.torch._layers.int8_linear import Int8Linear, is_conv1d
from quaver.torch._layers.weight_holder import WeightHolder
from quaver.torch._weights.formats import (
    check_device,
    coding_options,
    is_bitsandbytes,
    layer_options,
    new_form,
)

_Model = TypeVar("_Model", bound=nn.Module)


def quantize_(
    model: _Model,
    threshold: float | None = None,
    mode: Mode | None = None,
    backward: Backward = "float",
    skip: str | Iterable[str] = (),
    *,
    format: Format = "int8",
    block_size: int = 0,
    nested: bool = False,
    include_head: bool = False,
    trainable: bool = False,
) -> _Model:
    """Replaces the model's nn.Linear, FusedDense and GPT-2 Conv1D layers by `Int8Linear`, in place.

    transformers' stacked experts become `QuantizedExperts`.
    Some stay float, such as the output head and tied layers: `quantization_report` says why.
    The head and the model's last linear layer never get the int8 backward.

    Args:
        format, block_size, nested, threshold, mode, backward: as for `Int8Linear`.
        skip: modules to leave alone, with all inside them. Each is a full name, its last parts
            ("down_proj", "mlp.down_proj") or a glob ("layers.0.*"), and must match something.
        include_head: quantize the head too. If it is tied to the embedding, it gets codes of its
            own, but in the format "int8_rotated" an `Int8Embedding` shares them.
        trainable: keep the float weights as trainable masters.
    """
    layer_options(format, threshold, mode, backward)
    coding = coding_options(new_form(format, block_size, nested))
    if not isinstance(model, nn.Module):
        raise DTypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)

    def is_skipped(name: str) -> bool:
        return any(_matches(name, pattern) for pattern in patterns)

    with experts_as_layers(model, trainable):
        _check_model(model, patterns)
        choices = kept_together(model, choose_layers(model, is_skipped, include_head, format))
        for choice in choices:
            _check_layer(choice, format)
        exact_backward = exact_backward_ids(model)
        shares_codes = include_head and not trainable and not is_bitsandbytes(format)
        tables = tied_tables(model, choices, is_skipped) if shares_codes else {}
        while choices:  # each float weight is freed before the next is quantized
            choice = choices.pop()
            source: Any = choice.layer
            if not choice.is_int8:
                record_reason(source, choice.reason)
                continue
            options = threshold, mode, "float" if id(source) in exact_backward else backward
            layer = Int8Linear.from_float(source, *options, **coding, trainable=trainable)
            if trainable and not is_conv1d(source):
                layer.weight = source.weight
            put_in_place(model, choice, layer)
            for table in tables.pop(source, ()):
                put_in_place(model, table, table_over(table.layer, layer.weight))
    prepare_model(model)
    announce(model, is_skipped)
    return model


def table_over(source: Any, weight: Any) -> Int8Embedding:
    """An embedding like the float `source`, over this `QuantizedWeight`."""
    (rows, width), dtype = weight.shape, source.weight.dtype
    table = Int8Embedding(rows, width, source.padding_idx, "meta", dtype, format=weight.format)
    table.weight = weight
    return table.train(source.training)


def put_in_place(model: nn.Module, choice: Choice, layer: WeightHolder) -> None:
    """Has an int8 layer succeed the chosen float one, under each of its names."""
    source: Any = choice.layer
    if isinstance(layer, Int8Linear):
        layer._parameters["bias"] = source.bias  # optimizers and ties go on holding the same one
    pass_on_hooks(source, layer)
    record_reason(layer, choice.reason)
    if is_conv1d(source):  # so that dequantizing gives a Conv1D again
        vars(layer)["source_cls"] = type(source)
    for name in choice.names:
        if name:
            model.set_submodule(name, layer)
        else:
            model.__class__, model.__dict__ = Int8Linear, vars(layer)
            _patches.serve(model)


def prepare_model(model: nn.Module) -> None:
    """What a model needs once its layers are int8."""
    _leave_fast_paths(model)
    guard_checkpoints(model)


def _check_model(model: nn.Module, skip: tuple[str, ...]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if hasattr(type(module), "adapter_layer_names"):
            raise ArgumentError(f"{name} holds a PEFT adapter: quantize first, or merge it")
    for pattern in skip:
        if not any(_matches(name, pattern) for name in modules):
            raise ArgumentError(f"skip holds {pattern!r}, which matches no module of the model")


def _check_layer(choice: Choice, format: Format) -> None:
    if not choice.is_int8:
        return
    name = choice.names[0]
    check_device(choice.layer.get_parameter("weight").device, name)
    if "forward" in vars(choice.layer):
        raise ArgumentError(
            f"{name} has a patched forward, as for offloading: skip it, or quantize first"
        )


def _matches(name: str, pattern: str) -> bool:
    if not isinstance(pattern, str):
        raise DTypeError(f"skip holds a {type(pattern).__name__}; it must hold names")
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _leave_fast_paths(model: nn.Module) -> None:
    """In inference torch's encoder hands its layers' weights to one float kernel; stop that."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            continue
        if any(isinstance(each, Int8Linear) for each in module.modules()):
            encoder = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if encoder else "activation_relu_or_gelu", False)
