"""Saved models are bitsandbytes checkpoints, however their layers came to be int8."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from quaver.errors import UnsupportedError
from quaver.hf._hooks import wrapped
from quaver.torch import Int8Linear
from quaver.torch._survey import is_linear


def peer_config(model: Any) -> BitsAndBytesConfig:
    """The config from which bitsandbytes rebuilds exactly this model's int8 layers."""
    modules = model.named_modules(remove_duplicate=False)
    linears = {name: module for name, module in modules if is_linear(module)}
    int8 = {name: layer for name, layer in linears.items() if isinstance(layer, Int8Linear)}
    first = next(iter(int8.values()), None)
    return BitsAndBytesConfig(
        load_in_8bit=True,
        llm_int8_threshold=6.0 if first is None else float(first.threshold),
        llm_int8_skip_modules=_skip_list(model, list(linears), set(int8)),
        llm_int8_has_fp16_weight=first is not None and first.trainable,
    )


def _skip_list(model: Any, linears: list[str], int8: set[str]) -> list[str] | None:
    default = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    if int8 == {name for name in linears if should_convert_module(name, default)}:
        return None

    def pattern(name: str) -> str:
        # A plain name also matches as a suffix: "classifier" would skip "pre_classifier".
        is_exact = all(should_convert_module(other, [name]) for other in int8)
        return name if is_exact else f"{re.escape(name)}$"

    return [pattern(name) for name in linears if name not in int8]


def _refuse_mixtures(model: Any) -> None:
    layers = [pair for pair in model.named_modules() if isinstance(pair[1], Int8Linear)]
    first_name, first = layers[0]
    for name, layer in layers:
        for option in "trainable", "threshold":
            if getattr(layer, option) != getattr(first, option):
                raise UnsupportedError(
                    f"{name} and {first_name} differ in {option}, and a bitsandbytes checkpoint "
                    "has one setting for all layers"
                )


def _reshapes_codes(model: Any) -> bool:
    """Whether going back to the original checkpoint's format would join or split int8 layers."""
    entries = {
        f"{name}.{key}": tensor.to("meta")
        for name, layer in model.named_modules()
        if isinstance(layer, Int8Linear)
        for key, tensor in layer.state_dict().items()
    }
    shapes = sorted(tensor.shape for tensor in entries.values())
    try:
        reverted = revert_weight_conversion(model, entries)
    except (RuntimeError, IndexError, ValueError):  # as for the scalar weight_format
        return True
    return sorted(tensor.shape for tensor in reverted.values()) != shapes


@contextlib.contextmanager
def _attributes(owner: object, values: dict[str, Any]) -> Iterator[None]:
    """Only for a while, since a float model may share this config object."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def _save(original: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
    only_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if only_adapters or not any(isinstance(each, Int8Linear) for each in model.modules()):
        return original(model, *arguments, **keywords)
    _refuse_mixtures(model)
    values: dict[str, Any] = {"quantization_config": peer_config(model)}
    if isinstance(head := model.get_output_embeddings(), Int8Linear) and not head.trainable:
        values["tie_word_embeddings"] = False  # it has codes of its own
    if _reshapes_codes(model):
        keywords["save_original_format"] = False
    with _attributes(model.config, values):
        return original(model, *arguments, **keywords)


def guard() -> None:
    owner: Any = PreTrainedModel
    owner.save_pretrained = wrapped(owner.save_pretrained, _save)
