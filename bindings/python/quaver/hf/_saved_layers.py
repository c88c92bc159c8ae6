"""What transformers' and diffusers' quantized checkpoints have in common, as they are saved."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from quaver._notes import INT8_NOTE, note_text
from quaver.errors import UnsupportedError
from quaver.torch import Int8Linear
from quaver.torch._conversion.survey import is_float_linear
from quaver.torch._layers.weight_holder import WeightHolder
from quaver.torch._weights.formats import (
    MARKING_KEYS,
    coding_options,
    is_bitsandbytes,
    is_packed,
    split_key,
)


def int8_layers(model: nn.Module) -> dict[str, Any]:
    """The `Int8Linear` and `Int8Embedding` layers, under all of their names."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, WeightHolder)}


def float_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, each in modules if is_float_linear(each)]


def loads_with_bitsandbytes(format: str, trainable: bool) -> bool:
    return is_bitsandbytes(format) and not (is_packed(format) and trainable)


def bitsandbytes_arguments(layers: Mapping[str, Any], earlier: Any = None) -> dict[str, Any]:
    """For either library's BitsAndBytesConfig, all but the skip list.

    The 4-bit compute dtype of the `earlier` config stays.
    """
    first = next(iter(layers.values()), None)
    if first is not None and is_packed(first.format):
        is_kept = getattr(earlier, "load_in_4bit", False)
        return {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": first.format,
            "bnb_4bit_use_double_quant": coding_options(first._form)["nested"],
            "bnb_4bit_compute_dtype": earlier.bnb_4bit_compute_dtype if is_kept else first._form[5],
        }
    return {
        "load_in_8bit": True,
        "llm_int8_threshold": 6.0 if first is None else float(first.threshold),
        "llm_int8_has_fp16_weight": first is not None and first.trainable,
    }


def refuse_unsavable(layers: Mapping[str, Any]) -> None:
    first_name, first = next(iter(layers.items()))
    for name, layer in layers.items():
        if name.endswith((".base_layer", ".original_module")):
            raise UnsupportedError(
                f"{name} lies under a PEFT adapter, where from_pretrained wouldn't find it: save "
                "the adapter alone, or call merge_and_unload() first"
            )
        if not isinstance(layer, Int8Linear) and is_bitsandbytes(layer.format):
            raise UnsupportedError(
                f"a bitsandbytes checkpoint can't hold the {layer.format} embedding {name}: use "
                "the format int8_rotated, or quaver.torch.save"
            )
        for option, value in _shared_options(layer).items():
            if value != _shared_options(first)[option]:
                raise UnsupportedError(
                    f"{name} and {first_name} differ in {option}, and a checkpoint's config has "
                    "one setting for all layers. Give them the same, or use quaver.torch.save. (An "
                    "int8 head becomes trainable if tie_weights() ties it to a float embedding)"
                )


def _shared_options(layer: Any) -> dict[str, Any]:
    options = {name: getattr(layer, name, None) for name in ("format", "trainable", "threshold")}
    return options | (coding_options(layer._form) if layer.trainable else {})


def option_notes(layers: Mapping[str, Any]) -> dict[str, str]:
    """The files' metadata, as Quaver's own files have it. The config has no place for a mode."""
    return {
        INT8_NOTE + name: note_text(
            {key: value for key, value in layer._options.items() if value is not None}
        )
        for name, layer in layers.items()
        if isinstance(layer, Int8Linear)
    }


def split_into_shards(
    original: Callable[..., Any], state_dict: Mapping[str, Any], *arguments: Any, **keywords: Any
) -> Any:
    """Keeps each quantized layer in one shard, or a reader of one file would miss its bias."""
    units: dict[str, list[str]] = {}  # the keys that stay together, by their weight's key
    for key in state_dict:
        layer = split_key(key)[0]
        is_quantized = any(f"{layer}.{mark}" in state_dict for mark in MARKING_KEYS)
        units.setdefault(f"{layer}.weight" if is_quantized else key, []).append(key)

    def stand_in(keys: list[str]) -> Any:
        if len(keys) == 1:
            return state_dict[keys[0]]
        size = sum(getattr(state_dict[key], "nbytes", 0) for key in keys)
        return torch.empty(size, dtype=torch.uint8, device="meta")

    split = original({name: stand_in(keys) for name, keys in units.items()}, *arguments, **keywords)
    for file, names in split.filename_to_tensors.items():
        names[:] = [key for name in names for key in units[name]]
        split.tensor_to_filename.update(dict.fromkeys(names, file))
    return split


@contextlib.contextmanager
def attributes_set(owner: object, **values: Any) -> Iterator[None]:
    """Sets attributes for the length of a save: a float model may share the config, and
    layers may change afterwards."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def refuse_int8_stage(
    original: Callable[..., Any], stage: nn.Module, *arguments: Any, **keywords: Any
) -> Any:
    """sentence-transformers rebuilds its own stages, such as Dense, with float layers only."""
    if name := next(iter(int8_layers(stage)), None):
        raise UnsupportedError(
            f"sentence-transformers can't load the int8 layer {type(stage).__name__}.{name} again: "
            "quantize without include_head, or skip that layer"
        )
    return original(stage, *arguments, **keywords)
