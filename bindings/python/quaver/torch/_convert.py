"""Turning a model's linear layers into int8 ones."""

import dis
import functools
import importlib
import inspect
import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from quaver._names import Backward, Mode
from quaver.errors import ArgumentError, DeviceError, DTypeError, UnsupportedError
from quaver.torch._fused import FusedDense
from quaver.torch._guard import guard_checkpoints
from quaver.torch._int8_linear import Int8Linear, check_int8_options, is_conv1d

_Model = TypeVar("_Model", bound=nn.Module)

_HEAD_NAMES = ("lm_head", "head", "classifier", "score", "embed_out", "qa_outputs")
_METADATA = ("dtype", "device", "shape", "size", "ndim", "is_cuda", "requires_grad")
_RESCALED_IN_PLACE = (("RwkvSelfAttention", "output"), ("RwkvFeedForward", "value"))
_LOW_SHARE = 0.5


def quantize_(
    model: _Model,
    threshold: float = 6.0,
    mode: Mode = "auto",
    backward: Backward = "float",
    skip: str | Iterable[str] = (),
    *,
    include_head: bool = False,
    trainable: bool = False,
) -> _Model:
    """Replaces the model's nn.Linear, FusedDense and GPT-2 Conv1D layers by `Int8Linear`, in place.

    Left float are: the output head, layers whose weight another module shares, subclasses with a
    forward of their own, and layers whose weight their parent reads instead of calling them.
    The head and the model's last linear layer never get the int8 backward.

    Args:
        skip: modules to leave alone, with all inside them. Each is a full name, its last parts
            ("down_proj", "mlp.down_proj") or a glob ("layers.0.*"), and must match something.
        include_head: quantize the head too. One that is tied to the embedding gets its own codes.
        trainable: keep the float weights as trainable masters.
    """
    check_int8_options(threshold, mode, backward)
    if not isinstance(model, nn.Module):
        raise DTypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    places = _choose_layers(model, patterns, include_head)
    exact_backward = exact_backward_ids(model)
    for names in places:
        source: Any = model.get_submodule(names[0])
        layer_backward = "float" if id(source) in exact_backward else backward
        layer = Int8Linear.from_float(source, threshold, mode, layer_backward, trainable=trainable)
        layer.bias = source.bias  # optimizers and ties go on holding the same parameters
        if trainable and not is_conv1d(source):
            layer.weight = source.weight
        succeed(layer, source)
        for name in names:
            _replace(model, name, layer)
    leave_fast_paths(model)
    guard_checkpoints(model)
    guard_hugging_face()
    announce_share(model, lambda name: any(_matches(name, pattern) for pattern in patterns))
    return model


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def exact_backward_ids(model: nn.Module) -> set[int]:
    """The layers that never get the int8 backward; by id, so that none is kept alive."""
    last = list(filter(is_linear, model.modules()))[-1:]
    return {id(each) for each in (*heads_of(model), *last) if each is not model}


def succeed(layer: nn.Module, source: nn.Module) -> None:
    """Hands a layer the hooks of the one it replaces, and notes a Conv1D for the way back."""
    vars(layer).update((name, value) for name, value in vars(source).items() if _is_hooks(name))
    if is_conv1d(source):
        vars(layer)["source_cls"] = type(source)


class QuantizationReport(NamedTuple):
    """Counts of a model's parameter values; tied ones count once."""

    int8: int  # in `Int8Linear` weights
    total: int
    float_matrices: dict[str, int]  # by name, largest first; embeddings and the head aren't listed

    @property
    def share(self) -> float:
        return self.int8 / max(self.total, 1)

    def __str__(self) -> str:
        return f"{self.share:.1%} of the parameters are int8 ({self.int8:,} of {self.total:,})"


def quantization_report(model: nn.Module) -> QuantizationReport:
    """How much of a model is int8, and which large parameters aren't."""
    heads, modules = heads_of(model), list(model.modules())
    int8 = {id(each.weight) for each in modules if isinstance(each, Int8Linear)}
    tables = [each for each in modules if isinstance(each, nn.Embedding) or each in heads]
    unlisted = int8 | {id(param) for each in tables for param in each.parameters()}
    params = sorted(model.named_parameters(), key=lambda pair: -pair[1].numel())
    return QuantizationReport(
        sum(param.numel() for _, param in params if id(param) in int8),
        sum(param.numel() for _, param in params),
        {name: p.numel() for name, p in params if p.ndim > 1 and id(p) not in unlisted},
    )


def announce_share(model: nn.Module, is_skipped: Callable[[str], bool]) -> None:
    """Logs the share, and warns if most of what the user would expect to be int8 isn't."""
    report = quantization_report(model)
    logging.getLogger("quaver").info("%s: %s", type(model).__name__, report)
    missed = {name: size for name, size in report.float_matrices.items() if not is_skipped(name)}
    if report.int8 < _LOW_SHARE * (report.int8 + sum(missed.values())):
        warnings.warn(
            f"only {report}. Tensors such as {next(iter(missed))} stay float: Quaver quantizes "
            "plain linear layers, and not stacked experts or convolutions",
            stacklevel=3,
        )


def guard_hugging_face() -> None:
    """If transformers is in use, keeps its saving and PEFT from taking int8 codes for weights."""
    if "transformers.modeling_utils" not in sys.modules:
        return
    try:
        importlib.import_module("quaver.hf").guard()
    except UnsupportedError as error:
        warnings.warn(f"don't save or merge into this model: {error}", stacklevel=3)


def _is_hooks(attribute: str) -> bool:
    return attribute.startswith(("_forward_", "_backward_", "_is_full_backward_hook"))


def _replace(model: nn.Module, name: str, layer: Int8Linear) -> None:
    if name:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, layer)
    else:
        model.__class__, model.__dict__ = Int8Linear, vars(layer)


def _choose_layers(model: nn.Module, skip: tuple[str, ...], include_head: bool) -> list[list[str]]:
    """All the names of each layer to convert. Whatever can be refused is refused here."""
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    for module, names in names_of.items():
        if hasattr(type(module), "adapter_layer_names"):
            raise ArgumentError(f"{names[0]} holds a PEFT adapter: quantize first, or merge it")
    for pattern in skip:
        if not any(_matches(name, pattern) for names in names_of.values() for name in names):
            raise ArgumentError(f"skip holds {pattern!r}, which matches no module of the model")
    owners: dict[int, int] = defaultdict(int)
    for module in names_of:
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)] += 1

    heads = heads_of(model)
    chosen, read_directly = [], []
    for module, names in names_of.items():
        if not is_convertible(module) or any(_matches(n, p) for n in names for p in skip):
            continue
        weight = module.get_parameter("weight")
        if not (include_head if module in heads else owners[id(weight)] == 1):
            continue
        if any(parent_reads_weight(model, name) for name in names):
            read_directly.append(names[0])
        elif weight.device.type not in ("cpu", "cuda", "meta"):
            raise DeviceError(f"{names[0]} is on {weight.device}; Quaver runs on the CPU and CUDA")
        elif "forward" in vars(module):
            raise ArgumentError(
                f"{names[0]} has a patched forward, as for offloading: skip it, or quantize first"
            )
        else:
            chosen.append(names)
    warn_of_direct_reads(read_directly)
    return chosen


def warn_of_direct_reads(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"{len(names)} layers, such as {names[0]}, stay float because their "
            "parents read their weights directly",
            stacklevel=4,
        )


def _matches(name: str, pattern: str) -> bool:
    if not isinstance(pattern, str):
        raise DTypeError(f"skip holds a {type(pattern).__name__}; it must hold names")
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def is_convertible(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    if weight is None or type(weight) is not nn.Parameter or not weight.is_floating_point():
        return False
    if is_conv1d(module):
        return True
    plain = type(module).forward in (nn.Linear.forward, FusedDense.forward)
    return isinstance(module, nn.Linear) and plain and weight.layout == torch.strided


def heads_of(model: nn.Module) -> set[nn.Module]:
    heads = {module for name, module in model.named_children() if name in _HEAD_NAMES}
    for module in model.modules():  # wrappers, such as PEFT's, put the real model further down
        if hasattr(type(module), "get_output_embeddings"):
            owner: Any = module
            heads.add(owner.get_output_embeddings())
            heads.update(child for name, child in module.named_children() if name in _HEAD_NAMES)
    return heads


def parent_reads_weight(model: nn.Module, name: str) -> bool:
    if not name:
        return False
    path, _, child = name.rpartition(".")
    parent: Any = model.get_submodule(path)
    if isinstance(parent, nn.TransformerEncoderLayer):
        return False  # only on the path that leave_fast_paths closes
    if getattr(parent, "slow_but_exact", None) is False:
        return False  # BLOOM, only with that debugging switch on
    kind: type = parent.__class__
    if (kind.__name__, child) in _RESCALED_IN_PLACE:
        return True
    return child in _children_read_directly(kind)


@functools.cache
def _children_read_directly(kind: type) -> frozenset[str]:
    """The names N for which a forward method uses the values of `.N.weight`.

    Such code would take int8 codes for weights, unless it mentions int8 and so knows better.
    """
    found = set()
    for name in dir(kind):
        method = inspect.getattr_static(kind, name, None) if "forward" in name else None
        code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
        if code is None or "int8" in code.co_names:
            continue
        attributes = [
            step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
            for step in dis.get_instructions(code)
            if step.opname != "EXTENDED_ARG"
        ]
        for child, tensor, use in zip(attributes, attributes[1:], attributes[2:], strict=False):
            if tensor == "weight" and use not in _METADATA:
                found.add(child)
    return frozenset(found)


def leave_fast_paths(model: nn.Module) -> None:
    """In inference torch's encoder hands its layers' weights to one float kernel; stop that."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            continue
        if any(isinstance(each, Int8Linear) for each in module.modules()):
            encoder = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if encoder else "activation_relu_or_gelu", False)
