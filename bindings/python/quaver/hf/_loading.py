"""Hooks into the loaders of transformers and diffusers."""

from collections.abc import Callable
from typing import Any

import torch

from quaver.errors import CheckpointError
from quaver.hf._incoming import Options
from quaver.hf._stored import is_beside_packed_codes
from quaver.torch._weights.formats import BITSANDBYTES_FORMAT, SCALES_KEYS


def finish_loading(
    original: Callable[..., Any], model: Any, load_config: Any, loading_info: Any
) -> Any:
    """Without a quantization_config, transformers casts codes to floats and drops their scales."""
    for name in sorted(loading_info.unexpected_keys) if load_config.hf_quantizer is None else ():
        layer, _, key = name.rpartition(".")
        if SCALES_KEYS.get(key) == BITSANDBYTES_FORMAT:  # other formats fail on their shape
            raise CheckpointError(
                f"{layer}.weight holds int8 codes, but no quantizer took them. Load the "
                "checkpoint with the config that was saved with it, after quaver.hf.install(); "
                "one that quaver.Model saved is for quaver.Model.load"
            )
    if isinstance(load_config.hf_quantizer, LoadingHooks):  # it has read these itself
        loading_info.unexpected_keys -= set(
            filter(is_beside_packed_codes, loading_info.unexpected_keys)
        )
    return original(model, load_config, loading_info)


class LoadingHooks:
    """The hooks that both libraries call alike. It comes before their quantizer class."""

    quantization_config: Any
    _incoming: Any = None  # the IncomingLayers, while a model loads

    @property
    def _options(self) -> Options:
        return Options.of(self.quantization_config)

    def update_device_map(self, device_map: Any) -> Any:
        if device_map is None and torch.cuda.is_available():
            return {"": torch.cuda.current_device()}
        return device_map

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        """Leaves room for the float weight that is being quantized."""
        return {device: int(0.9 * size) for device, size in max_memory.items()}

    def validate_environment(self, *arguments: Any, **keywords: Any) -> None:
        """Called again with the real device map once "auto" has been worked out."""
        if self._incoming:
            self._incoming.check_places(keywords.get("device_map"))
