"""The weight formats, as C describes them, and the options that their layers take.

A weight reaches an op as a tuple (form, codes, scales, ...). The form of a format with one code
for each value is its name. A *packed* format's codes don't show the matrix's shape, so its form is
a `WeightSpec` as a plain tuple. A float matrix that is quantized for each call is (form, it, None).
"""

import math
from collections.abc import Sequence
from typing import Any, Final

import torch

from quaver._formats import FORMATS, FormatInfo, WeightSpec
from quaver._int8_weight import check_layer_options
from quaver._names import Format, choice_index, dtype_name
from quaver.errors import ArgumentError, DeviceError

Form = Any
Weight = tuple[Any, ...]

BITSANDBYTES_FORMAT: Final = "int8"  # the only one with a `weight_format`, for tiled codes
OUTLIER_DEFAULTS = {"threshold": 6.0, "mode": "auto"}
KERNEL_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def format_info(format: str) -> FormatInfo:
    choice_index("format", format, tuple(FORMATS))
    return FORMATS[format]


def is_packed(format: str) -> bool:
    return format_info(format).block_size != 0


def is_bitsandbytes(format: str) -> bool:
    """Whether that library has the format too."""
    return format == BITSANDBYTES_FORMAT or is_packed(format)


def marking_key(format: str) -> str:
    """The key of a layer's entries that no other format has."""
    info = format_info(format)
    return str(info.state_key or info.parts[1].key)


def _keys_of(info: FormatInfo) -> list[str]:
    parts = (part.key for part in (*info.parts, *info.nested_parts))
    return [key for key in (*parts, info.table_key, info.nested_table_key, info.state_key) if key]


MARKING_KEYS = {marking_key(name): name for name in FORMATS}
SCALES_KEYS = {key: name for key, name in MARKING_KEYS.items() if not is_packed(name)}
WEIGHT_KEYS = (  # all that may follow a layer's name in any format, but for the bias
    *dict.fromkeys(key for info in FORMATS.values() for key in _keys_of(info)),
    "weight_format",
)
PACKED_KEYS = tuple(key for key in WEIGHT_KEYS if "." in key)


def split_key(key: str) -> tuple[str, str]:
    """A module's name and its tensor's. Those beside packed codes hold dots, as weight.absmax."""
    own = next((each for each in PACKED_KEYS if f".{key}".endswith(f".{each}")), None)
    own = own or key.rpartition(".")[2]
    return key.removesuffix(own).removesuffix("."), own


def format_of(form: Form) -> Format:
    format: Any = form if isinstance(form, str) else form[0]
    return format  # type: ignore[no-any-return]


def new_form(format: str, block_size: int = 0, nested: bool = False) -> Form:
    """Checked, for a matrix that is yet to come."""
    default = format_info(format).block_size
    if not default and (block_size or nested):
        raise ArgumentError(f"the format {format} has a scale a row, so no block_size or nested")
    spec = WeightSpec(format, 0, 0, block_size or default, bool(nested))
    spec.parts()
    return tuple(spec) if default else format


def fitted(form: Form, shape: Sequence[int], dtype: torch.dtype) -> Form:
    """The same form for a matrix of this shape and dtype."""
    if isinstance(form, str):
        return form
    name = dtype_name(dtype if dtype in KERNEL_FLOATS else torch.float32)
    return form[0], int(shape[0]), int(shape[1]), *form[3:5], name


def coding_options(form: Form) -> dict[str, Any]:
    """The arguments of `new_form`, by their names."""
    if isinstance(form, str):
        return {"format": form}
    spec = WeightSpec(*form)
    return {"format": spec.format, "block_size": spec.block_size, "nested": spec.nested}


def check_device(device: torch.device | str | int, what: str) -> None:
    place = f"cuda:{device}" if str(device).isdigit() else str(device)
    if place.partition(":")[0] not in ("cpu", "cuda", "meta"):
        raise DeviceError(f"{what} is on {place}; Quaver runs on the CPU and CUDA")


def layer_options(
    format: str, threshold: Any = None, mode: Any = None, backward: Any = "float"
) -> dict[str, Any]:
    """Checked, with the default in place of None. One that the format lacks stays None."""
    options = {"threshold": threshold, "mode": mode, "backward": backward}
    if format_info(format).has_outliers:
        options |= {key: each for key, each in OUTLIER_DEFAULTS.items() if options[key] is None}
        threshold = options["threshold"]
        if not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
            raise ArgumentError(f"threshold is {threshold!r}; it must be finite and at least 0")
        options["threshold"] = float(threshold)
    check_layer_options(format, options)
    return options
