"""Loading and saving diffusers' models in 8 or 4 bits, as bitsandbytes checkpoints."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import BitsAndBytesConfig
from torch import Tensor, nn

from quaver.errors import CheckpointError, UnsupportedError
from quaver.hf import _saved_layers
from quaver.hf._float_layers import dequantize_
from quaver.hf._incoming import IncomingLayers
from quaver.hf._loading import LoadingHooks
from quaver.hf._stored import Stored, is_beside_packed_codes


class QuaverDiffusersQuantizer(LoadingHooks, DiffusersQuantizer):
    """Has the weights of the chosen layers quantized as they are read, or takes stored codes."""

    __module__ = "quaver.hf"

    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: Any, **keywords: Any) -> None:
        super().__init__(quantization_config, **keywords)
        self.modules_to_not_convert = self._options.skip
        self.metadata: dict[str, str] = {}  # of the files that are being saved
        self._files: Any = ()  # that are being loaded

    def adjust_target_dtype(self, torch_dtype: Any) -> Any:
        return torch_dtype if self._options.trainable else torch.int8

    def maybe_update_loaded_keys(self, loaded_keys: Any, checkpoint_files: Any) -> Any:
        self._files = checkpoint_files
        return [key for key in loaded_keys if not is_beside_packed_codes(key)]

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        def is_skipped(name: str) -> bool:
            return any(f".{part}." in f".{name}." for part in self.modules_to_not_convert)

        def is_listed(name: str) -> bool:
            """A saved list has whole names, of which "proj_out" isn't "blocks.0.proj_out"."""
            return name in self.modules_to_not_convert

        # from_single_file has read the file already.
        files = [keywords["state_dict"]] if "state_dict" in keywords else self._files
        stored = Stored(files, self._options.format)
        skips = is_listed if self.pre_quantized else is_skipped
        self._incoming = IncomingLayers(model, self._options, stored, skips, self.pre_quantized)
        if self._incoming.takes_codes:
            self._incoming.make_room_for_scales()
        for name in model.state_dict() if self.pre_quantized else ():
            if name not in stored:
                raise CheckpointError(f"the quantized checkpoint lacks {name}")
        model.register_to_config(quantization_config=self.quantization_config)

    def check_if_quantized_param(
        self, model: Any, param_value: Any, param_name: str, *arguments: Any, **keywords: Any
    ) -> bool:
        name, _, part = param_name.rpartition(".")
        return name in self._incoming and part != "bias"

    def create_quantized_param(
        self,
        model: Any,
        param_value: Tensor,
        param_name: str,
        target_device: Any,
        state_dict: dict[str, Tensor],
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        name, _, part = param_name.rpartition(".")
        # diffusers has cast `param_value` to the model's dtype, which scales and codes don't have.
        tensor = state_dict[param_name] if self._incoming.takes_codes else param_value
        tensor = tensor.to(target_device)
        if not self.pre_quantized:
            tensor = self._incoming.encode(name, tensor)
        self._incoming.take(name, part, tensor)
        layer = model.get_submodule(name)
        if part == "weight":  # accelerate is about to move the model, so nothing may be on meta
            layer._parameters[part] = nn.Parameter(tensor, requires_grad=False)
        else:
            layer._buffers[part] = tensor

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> Any:
        self._incoming.finish()
        self._incoming = None
        return model

    def get_state_dict_and_metadata(self, state_dict: Any, *arguments: Any, **keywords: Any) -> Any:
        return state_dict, self.metadata

    def _dequantize(self, model: Any) -> Any:
        dequantize_(model, model.dtype)
        kept = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = FrozenDict(kept)
        return model


def save_pretrained(
    original: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any
) -> Any:
    layers = _saved_layers.int8_layers(model)
    if not layers:
        return original(model, *arguments, **keywords)
    _saved_layers.refuse_unsavable(layers)
    first = next(iter(layers.values()))
    if not _saved_layers.loads_with_bitsandbytes(first.format, first.trainable):
        kind = "trainable layers in " * first.trainable + f"the format {first.format}"
        raise UnsupportedError(f"diffusers can't load {kind}: use quaver.torch.save")
    settings = BitsAndBytesConfig(
        **_saved_layers.bitsandbytes_arguments(layers),
        llm_int8_skip_modules=_saved_layers.float_names(model),
    )
    saver = QuaverDiffusersQuantizer(settings)
    saver.metadata = _saved_layers.option_notes(layers)
    config = FrozenDict({**model.config, "quantization_config": settings.to_dict()})
    with _saved_layers.attributes_set(model, hf_quantizer=saver, _internal_dict=config):
        return original(model, *arguments, **keywords)
