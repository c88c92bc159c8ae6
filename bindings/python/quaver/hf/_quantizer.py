"""The quantizer that transformers calls, for QuaverConfig and BitsAndBytesConfig alike."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from quaver._patches.changes import moved
from quaver.errors import ArgumentError, CheckpointError
from quaver.hf._config import QuaverConfig
from quaver.hf._float_layers import dequantize_, float_dtype
from quaver.hf._incoming import METHOD, IncomingLayers
from quaver.hf._loading import LoadingHooks
from quaver.hf._renaming import destinations
from quaver.hf._saved_layers import loads_with_bitsandbytes
from quaver.hf._saving import STOP_BITSANDBYTES, bitsandbytes_config, is_served, stacked_experts
from quaver.hf._stored import Stored
from quaver.hf._translation import Translation
from quaver.torch._conversion.choice import Reason
from quaver.torch._conversion.experts import opened_experts
from quaver.torch._conversion.survey import is_linear
from quaver.torch._weights.formats import BITSANDBYTES_FORMAT, is_packed


def _was_loaded(tensor: Tensor | None) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


class _Encode(ConversionOps):
    """Turns each float weight into codes as it is read."""

    def __init__(self, quantizer: "QuaverQuantizer") -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *arguments: Any, **context: Any) -> Any:
        return {
            key: self._quantizer.encode(key, value[0] if isinstance(value, list) else value)
            for key, value in input_dict.items()
        }


@register_quantizer(METHOD)
class QuaverQuantizer(LoadingHooks, HfQuantizer):
    """Has the weights of the chosen layers quantized as they are read, or takes stored codes."""

    __module__ = "quaver.hf"

    _scheme: Any = None  # of another quantizer's checkpoint

    def is_serializable(self, *arguments: Any, **keywords: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        return bool(self._options.trainable)

    def param_needs_quantization(self, model: Any, param_name: str, **keywords: Any) -> bool:
        """True of stored scales too, since transformers then leaves their shape for us to check."""
        name, _, part = param_name.rpartition(".")
        return name in (self._incoming or ()) and part in ("weight", self._incoming.scales_key)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        name, _, part = param_name.rpartition(".")
        is_codes = part == "weight" and name in (self._incoming or ())
        size = 0.5 if is_packed(self._options.format) else 1
        return size if is_codes and not self._options.trainable else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Encode(self)

    def encode(self, key: str, tensor: Tensor) -> Tensor:
        name, _, part = key.rpartition(".")
        if part != "weight" or name not in self._incoming:
            return tensor
        codes: Tensor = self._incoming.encode(name, tensor)
        return codes

    def _convert_model_for_quantization(self, model: Any) -> None:
        """Left until the checkpoint is known: its experts may be stacked, or each a layer."""

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        if "checkpoint_files" not in keywords:
            raise moved("checkpoint_files in preprocess_model", "transformers")

        def renaming(keys: Iterable[str]) -> dict[str, str]:
            return {key: place.name for key, place in destinations(model, keys).items()}

        options, files = self._options, keywords["checkpoint_files"] or ()
        self._translation = Translation(model, files, self._scheme, options.trainable)
        stored = Stored(files, options.format, renaming, self._translation.outlines)
        if self.pre_quantized and _unstack_experts(model, stored):
            stored = Stored(files, options.format, renaming, self._translation.outlines)
        self.modules_to_not_convert = options.skip

        experts = {name for names in opened_experts(model).values() for name in names}

        def is_skipped(name: str) -> bool:
            layer = name.removesuffix(".weight")
            names = {layer} | experts & {layer.rpartition(".")[0]}
            return not all(should_convert_module(each, options.skip) for each in names)

        self._incoming = IncomingLayers(model, options, stored, is_skipped, self.pre_quantized)
        self._incoming.check_places(keywords.get("device_map"))
        if self._incoming.takes_codes:
            self._incoming.make_room_for_scales()
            for name in filter(stored.holds_codes, self._incoming.layers()):
                model.all_tied_weights_keys.pop(f"{name}.weight", None)  # it has codes of its own
        vars(model)["initialize_weights"] = functools.partial(self._initialize_weights, model)

    def _initialize_weights(self, model: Any) -> None:
        """Hides the codes while the model computes its buffers, which Swin V2 casts to the dtype
        of a weight. Whatever it computed from their values would be NaN."""
        del model.initialize_weights
        layers = self._incoming.layers().items()
        hidden = {layer: layer.weight for name, layer in layers if self._has_codes(name, layer)}
        dtype = float_dtype(model)
        for layer, codes in hidden.items():
            nan = torch.full((), torch.nan, dtype=dtype, device=codes.device)
            layer.weight = nn.Parameter(nan.expand(codes.shape))
            layer.weight._is_hf_initialized = True
        model.initialize_weights()
        for layer, codes in hidden.items():
            layer.weight = codes

    def _has_codes(self, name: str, layer: Any) -> bool:
        """Packed ones may be stored as floats."""
        return not layer.weight.is_floating_point() or name in self._incoming.stored.beside

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> Any:
        vars(model).pop("initialize_weights", None)  # if transformers had no need to call it
        if self.pre_quantized or self._scheme:
            _refuse_fresh_body(model, self._incoming.stored)
        for name, layer in self._incoming.layers().items():
            self._collect(name, layer)
        self._incoming.finish()
        self._incoming = self._scheme = None
        if loads_with_bitsandbytes(self._options.format, self._options.trainable):
            model.config.quantization_config = bitsandbytes_config(model)
        return model

    def _collect(self, name: str, layer: Any) -> None:
        incoming, weight = self._incoming, layer.weight
        for part in incoming.scales_key, "weight_format":
            if _was_loaded(tensor := layer._buffers.pop(part, None)):
                incoming.take(name, part, tensor)
        if not _was_loaded(weight):
            return
        if incoming.takes_codes and not self._has_codes(name, layer):
            incoming.leave_float(name, Reason.STORED_FLOAT)
        elif self.pre_quantized or name in incoming.encoded:
            incoming.take(name, "weight", weight)
        else:  # split from one tensor together with a float layer's
            incoming.take(name, "weight", incoming.encode(name, weight.detach()))

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """To the dtype that the model has now, which preparing it for training changes."""
        untyped: Any = super()
        return untyped.dequantize(model, dtype or model.dtype)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # saving makes it a name
        dequantize_(model, dtype or model.dtype)
        return model


def _unstack_experts(model: Any, stored: Stored) -> bool:
    """As bitsandbytes' own checkpoints of Llama 4 need. Returns whether any were."""
    unstacked = {
        name: kind
        for name, kind in stacked_experts(model).items()
        if not any(key in stored for key, _ in model.get_submodule(name).named_parameters(name))
    }
    for name, kind in unstacked.items():
        model.set_submodule(name, kind(model.config.get_text_config()))
    return bool(unstacked)


def _refuse_fresh_body(model: Any, stored: Stored) -> None:
    """Only a head may be new: what lies outside the base model, or a whole pooler within it."""
    body = model.base_model
    optional = (
        *(model._keys_to_ignore_on_load_missing or ()),
        *(model._keys_to_ignore_on_save or ()),
    )
    prefix = "" if body is model else f"{model.base_model_prefix}."
    for part_name, part in body.named_children():
        params = dict(part.named_parameters(prefix + part_name))
        fresh = [
            name
            for name, param in params.items()
            if not (_was_loaded(param) or param.is_meta or name in stored)
            and not any(re.search(pattern, name) for pattern in optional)
        ]
        is_head = any(map(is_linear, part.modules())) and not any(
            isinstance(each, nn.ModuleList | nn.Embedding) for each in part.modules()
        )
        if fresh and not (is_head and len(fresh) == len(params)):
            raise CheckpointError(
                f"the quantized checkpoint lacks {fresh[0]}, which would be initialized afresh; "
                "only a new head may be. Load the float checkpoint, and quantize that"
            )


def merge_configs(original: Callable[..., Any], saved: Any, given: Any) -> Any:
    """Lets a QuaverConfig choose how a quantized checkpoint runs. That keeps its format."""
    if isinstance(saved, dict) and STOP_BITSANDBYTES.items() <= saved.items():
        saved = {key: value for key, value in saved.items() if key not in STOP_BITSANDBYTES}
    fields = saved if isinstance(saved, dict) else saved.to_dict()
    if not (is_served(fields) and isinstance(given, QuaverConfig)):
        return original(saved, given)
    format = fields.get("format", BITSANDBYTES_FORMAT)
    if fields.get("load_in_4bit"):
        format = fields.get("bnb_4bit_quant_type", "fp4")
    if given.format not in (format, BITSANDBYTES_FORMAT):
        raise ArgumentError(
            f"format is {given.format}, but the checkpoint's is {format}; quantize the float one"
        )
    defaults = vars(QuaverConfig())  # which the checkpoint's format may lack
    chosen = {name: value for name, value in vars(given).items() if value != defaults[name]}
    if fields.get("llm_int8_has_fp16_weight") or fields.get("trainable"):
        skip = fields.get("llm_int8_skip_modules") or fields.get("skip") or ()
        coding = {key: fields[key] for key in ("block_size", "nested") if key in fields}
        chosen |= {"trainable": True, "skip": skip, **coding}
    return QuaverConfig(**{**chosen, "format": format})
