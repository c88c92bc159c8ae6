"""The layers that are to be quantized, while transformers or diffusers reads a model's weights.

They stay the model's own float layers, which those loaders know how to fill. An `Int8Linear` takes
each one's place afterwards, according to what has arrived in it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quaver._names import Backward, Format, Mode, choice_index
from quaver.errors import CheckpointError, UnsupportedError
from quaver.hf._float_layers import pass_on_placement
from quaver.hf._stored import Stored
from quaver.torch import Int8Linear, QuantizedWeight
from quaver.torch._conversion import report, survey
from quaver.torch._conversion.choice import (
    Choice,
    Reason,
    choose_layers,
    is_plain_table,
    obstacle_in,
    places_of,
    record_reason,
)
from quaver.torch._conversion.quantize import prepare_model, put_in_place, table_over
from quaver.torch._layers.int8_linear import is_conv1d
from quaver.torch._weights.formats import (
    check_device,
    coding_options,
    is_packed,
    marking_key,
    new_form,
)
from quaver.torch._weights.state_dicts import check_entries, saved_entries, take_weight
from quaver.torch._weights.storage import freeze

METHOD = "quaver"
_CODES = (torch.int8, torch.uint8)


class Options(NamedTuple):
    """A QuaverConfig's, by its names, and last a 16-bit bnb_4bit_compute_dtype."""

    threshold: float | None
    trainable: bool
    float_offload: bool
    skip: list[str]
    format: Format = "int8"
    mode: Mode | None = None  # None: as the checkpoint says, or else the default
    backward: Backward | None = None
    block_size: int = 0
    nested: bool = False
    narrow_dtype: torch.dtype | None = None

    @classmethod
    def of(cls, config: Any) -> "Options":
        """From a QuaverConfig, or either library's BitsAndBytesConfig."""
        if config.quant_method == METHOD:
            return cls(*(getattr(config, name) for name in cls._fields[:-1]))
        shared = config.llm_int8_enable_fp32_cpu_offload, list(config.llm_int8_skip_modules or ())
        if config.load_in_8bit:
            return cls(config.llm_int8_threshold, config.llm_int8_has_fp16_weight, *shared)
        choice_index("bnb_4bit_quant_type", config.bnb_4bit_quant_type, ("fp4", "nf4"))
        options = cls(None, False, *shared, config.bnb_4bit_quant_type)
        dtype = config.bnb_4bit_compute_dtype
        narrow = dtype if dtype in (torch.float16, torch.bfloat16) else None
        return options._replace(nested=config.bnb_4bit_use_double_quant, narrow_dtype=narrow)


class IncomingLayers:
    """`is_saved_int8` says whether the checkpoint's config is a quantized one."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        stored: Stored,
        is_skipped: Callable[[str], bool],
        is_saved_int8: bool,
    ) -> None:
        self._model, self._options, self.stored = model, options, stored
        self._is_skipped, self._is_saved_int8 = is_skipped, is_saved_int8
        self.takes_codes = is_saved_int8 and not options.trainable
        self._form = new_form(options.format, options.block_size, options.nested)
        self.scales_key = marking_key(options.format)
        self._choices: dict[str, Choice] = {}
        self._skeletons: dict[str, Any] = {}  # each layer's float weight, on the meta device
        self._arrived: dict[str, dict[str, Tensor]] = {}
        self.encoded: set[str] = set()
        # A trainable head is stored in float, so only its saved options show that it was int8.
        named = model.named_modules() if is_saved_int8 and options.trainable else ()
        heads = survey.heads_of(model)
        include_head = any(layer in heads and name in stored.options for name, layer in named)
        tables = places_of(model, is_plain_table).items()
        choices = [
            *choose_layers(model, is_skipped, include_head, options.format),
            *(Choice(*each, Reason.PLAIN) for each in tables if self._holds_codes(each[1][0])),
        ]
        for choice in map(self._as_stored, choices):
            record_reason(choice.layer, choice.reason)
            if choice.is_int8:
                name = choice.names[0]
                self._choices[name], self._arrived[name] = choice, stored.beside.get(name, {})
                self._skeletons[name] = choice.layer.weight

    def _holds_codes(self, name: str) -> bool | None:
        """As `Stored.holds_codes`, but also where the layer is tied to stored codes."""
        source = vars(self._model).get("all_tied_weights_keys", {}).get(f"{name}.weight", "")
        own = self.stored.holds_codes(name)
        return (
            own if own is not None else self.stored.holds_codes(source.rpartition(".")[0]) or None
        )

    def _as_stored(self, choice: Choice) -> Choice:
        """What a quantized checkpoint holds decides."""
        name = choice.names[0]
        holds_codes = self._holds_codes(name)
        kind = self._options.format if is_packed(self._options.format) else "int8"
        if holds_codes and not self._is_saved_int8:
            raise CheckpointError(
                f"{name}.weight is {kind}, but config.json has no quantization_config"
            )
        if holds_codes and not self.takes_codes:
            raise CheckpointError(f"{name}.weight is {kind}, so the layer can't be trainable")
        is_linear = survey.is_linear(choice.layer)
        if holds_codes and is_linear and (obstacle := obstacle_in(choice.layer)):
            raise CheckpointError(f"{name}.weight is {kind}, but the layer can't be: {obstacle}")
        if holds_codes:
            return choice._replace(reason=Reason.STORED_INT8)
        if choice.is_int8 and self.takes_codes and holds_codes is not None:
            return choice._replace(reason=Reason.STORED_FLOAT)
        return choice

    def __contains__(self, name: str) -> bool:
        return name in self._choices

    def layers(self) -> dict[str, Any]:
        return {name: choice.layer for name, choice in self._choices.items()}

    def leave_float(self, name: str, reason: Reason) -> None:
        record_reason(self._choices.pop(name).layer, reason)

    def make_room_for_scales(self) -> None:
        """Both libraries load only what the model has a place for."""
        for name, layer in self.layers().items():
            if is_packed(self._options.format):
                self._expect_packed_codes(name, layer)
                continue
            rows = self._shape(name)[0]
            parts = (self.scales_key, (rows,), torch.float32), ("weight_format", (), torch.uint8)
            for key, shape, dtype in parts:
                # Of a state dict that is handed to from_pretrained, nothing is known.
                if f"{name}.{key}" in self.stored or self._holds_codes(name) is None:
                    layer.register_buffer(key, torch.empty(shape, dtype=dtype, device="meta"))

    def _expect_packed_codes(self, name: str, layer: Any) -> None:
        """Checks the layer's tensors before any is loaded."""
        codes = self.stored.outlines.get(f"{name}.weight")
        if codes is None:
            return
        entries = {f"{name}.{key}": each for key, each in self._arrived[name].items()}
        entries[f"{name}.weight"] = codes
        check_entries(entries, f"{name}.", self._options.format, self._shape(name))
        if codes.is_floating_point():  # bytes in a `quant_storage`, which a cast would destroy
            layer.weight = nn.Parameter(torch.empty_like(layer.weight, dtype=codes.dtype))

    def _shape(self, name: str) -> tuple[int, int]:
        rows, columns = self._skeletons[name].shape
        return (columns, rows) if is_conv1d(self._choices[name].layer) else (rows, columns)

    def check_places(self, device_map: object) -> None:
        if not isinstance(device_map, dict):
            return
        places = {str(place) for place in device_map.values()}
        for place in places - {"disk"}:
            check_device(place, "the model")
        offloads = {"disk", "cpu"} if places - {"cpu", "disk"} else {"disk"}
        for name in list(self._choices):
            if (place := str(_place_of(name, device_map))) not in offloads:
                continue
            if self._is_saved_int8 or not self._options.float_offload:
                raise UnsupportedError(
                    f"{place} offload of quantized layers, such as {name}, isn't supported. From "
                    "a float checkpoint, llm_int8_enable_fp32_cpu_offload=True (float_offload=True "
                    "in QuaverConfig) leaves the offloaded ones float"
                )
            self.leave_float(name, Reason.OFFLOADED)

    def encode(self, name: str, weight: Tensor) -> Tensor:
        """What a float checkpoint's weight is to be kept as, so that only one is ever in memory."""
        if weight.shape != self._skeletons[name].shape:
            raise CheckpointError(
                f"{name}.weight has shape {tuple(weight.shape)}, which the model's hasn't"
            )
        self.encoded.add(name)
        matrix = weight.T if is_conv1d(self._choices[name].layer) else weight
        if self._options.trainable:
            return matrix.contiguous()
        self._arrived[name] = saved_entries(freeze(self._form, matrix))
        return self._arrived[name].pop("weight")

    def take(self, name: str, part: str, tensor: Tensor) -> None:
        """Keeps a layer's weight (codes or master), scales or `weight_format` until the end."""
        if self._is_saved_int8 and tensor.is_cpu:  # the loaders hand over the file's mapped memory
            tensor.data = tensor.data.clone()
        self._arrived[name][part] = tensor

    def finish(self) -> None:
        exact_backward = survey.exact_backward_ids(self._model)
        weights: dict[int, Any] = {}  # by what arrived: tied layers get the same, without scales
        for name in sorted(self._choices, key=lambda name: -len(self._arrived[name])):
            choice, parts = self._choices[name], self._arrived[name]
            if "weight" not in parts:
                if parts:
                    raise CheckpointError(f"{name} has scales, but {name}.weight is missing")
                self.leave_float(name, Reason.NOT_STORED)  # such as a new head's, to be trained
                continue
            choice.layer._parameters["weight"] = self._skeletons[name]
            if id(parts["weight"]) not in weights:
                weights[id(parts["weight"])] = self._weight(name)
            layer = self._layer(name, weights[id(parts["weight"])], exact_backward)
            put_in_place(self._model, choice, layer)
            pass_on_placement(choice.layer, layer)
        for name, module in self._model.named_modules():
            weight = module._parameters.get("weight")
            is_layer = survey.is_float_linear(module) or isinstance(module, nn.Embedding)
            if is_layer and type(weight) is nn.Parameter and weight.dtype in _CODES:
                raise CheckpointError(
                    f"{name}.weight is {weight.dtype}, but that layer stays float"
                )
        prepare_model(self._model)
        # Under bitsandbytes' name, model.to() would demand that library.
        flag = "is_loaded_in_4bit" if is_packed(self._options.format) else "is_loaded_in_8bit"
        vars(self._model).update({flag: True, "quantization_method": METHOD})
        report.announce(self._model, self._is_skipped)

    def _weight(self, name: str) -> Tensor:
        entries = {f"{name}.{part}": tensor for part, tensor in self._arrived[name].items()}
        wanted = self._shape(name), self._skeletons[name].dtype, not self._options.trainable
        weight: Any = take_weight(entries, f"{name}.", self._form, *wanted)
        if weight[2] is not None:
            return QuantizedWeight(weight)
        return weight[1] if isinstance(weight[1], nn.Parameter) else nn.Parameter(weight[1])

    def _layer(self, name: str, weight: Any, exact_backward: set[int]) -> Any:
        source: Any = self._choices[name].layer
        if isinstance(source, nn.Embedding):
            return table_over(source, weight)
        options, saved = self._options, self.stored.options.get(name, {})
        backward = options.backward or saved.get("backward", "float")
        layer = Int8Linear.from_float(
            source,
            options.threshold,
            options.mode or saved.get("mode"),
            "float" if id(source) in exact_backward else backward,
            **coding_options(self._form),
            trainable=True,
        )
        if source.bias is not None:
            source.bias.data = layer.bias.data  # a copy, so that no part of the layer maps a file
        layer.weight, layer._narrow_dtype = weight, options.narrow_dtype
        return layer


def _place_of(name: str, device_map: dict[str, Any]) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name)
