"""The metadata that tells other languages a saved layer's options and activation."""

import json
from collections.abc import Mapping

from torch import nn

from quaver.errors import CheckpointError, FormatError
from quaver.torch._fused import FusedDense, FusedMLP
from quaver.torch._int8_linear import Int8Linear

INT8_NOTE = "quaver.int8."
_DENSE_NOTE = "quaver.dense."


def key_of(module: str, part: str) -> str:
    return f"{module}.{part}" if module else part


def notes_of(model: nn.Module) -> dict[str, str]:
    notes = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Int8Linear) and not layer.trainable:
            options = {**layer._options, "activation": layer.activation or "none"}
            notes[INT8_NOTE + name] = json.dumps(options)
        elif isinstance(layer, Int8Linear | FusedDense) and layer.activation:
            notes[_DENSE_NOTE + name] = json.dumps({"activation": layer.activation})
    return notes


def check_activations(metadata: Mapping[str, str], model: nn.Module) -> None:
    """An activation is part of the architecture, so a file's has to be the model's."""
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, FusedMLP):  # JavaScript keeps an MLP's activation in its first layer
            _check(metadata, key_of(name, "fc1"), layer.activation, "none")
        elif isinstance(layer, Int8Linear | FusedDense) and not _starts_an_mlp(model, name):
            _check(metadata, name, layer.activation or "none")


def _starts_an_mlp(model: nn.Module, name: str) -> bool:
    parent, _, child = name.rpartition(".")
    return child == "fc1" and isinstance(model.get_submodule(parent), FusedMLP)


def _check(metadata: Mapping[str, str], layer: str, *accepted: str) -> None:
    for key in filter(metadata.__contains__, (INT8_NOTE + layer, _DENSE_NOTE + layer)):
        try:
            saved = json.loads(metadata[key]).get("activation", accepted[0])
        except (ValueError, AttributeError) as error:
            raise FormatError(f'metadata "{key}" is no JSON object') from error
        if saved not in accepted:
            weight = key_of(layer, "weight")
            raise CheckpointError(f"{weight} was saved with activation {saved}, not {accepted[0]}")
