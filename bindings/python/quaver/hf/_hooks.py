"""The parts of transformers and PEFT that Quaver relies on, and the means to replace some."""

import functools
import importlib.metadata
import inspect
import pkgutil
from collections.abc import Callable, MutableMapping
from typing import Any

from quaver.errors import UnsupportedError

_TESTED_VERSIONS = {"transformers": ("5.17", "5.27"), "peft": ("0.18", "0.22")}

# "module:attribute", then any arguments that it must take.
LOADING = (
    "transformers.core_model_loading:ConversionOps.convert input_dict",
    "transformers.core_model_loading:revert_weight_conversion",
    "transformers.modeling_utils:PreTrainedModel.save_pretrained save_original_format",
    "transformers.modeling_utils:load_state_dict map_location",
    "transformers.quantizers.auto:AUTO_QUANTIZER_MAPPING",
    "transformers.quantizers.auto:AutoHfQuantizer.merge_quantization_configs",
    "transformers.quantizers.auto:register_quantization_config",
    "transformers.quantizers.auto:register_quantizer",
    "transformers.quantizers.base:HfQuantizer._dequantize dtype",
    "transformers.quantizers.base:HfQuantizer._process_model_after_weight_loading",
    "transformers.quantizers.base:HfQuantizer._process_model_before_weight_loading",
    "transformers.quantizers.base:HfQuantizer.get_modules_to_not_convert",
    "transformers.quantizers.base:HfQuantizer.get_quantize_ops",
    "transformers.quantizers.base:HfQuantizer.param_element_size param_name",
    "transformers.quantizers.base:HfQuantizer.param_needs_quantization param_name",
    "transformers.quantizers.base:HfQuantizer.validate_environment",
    "transformers.quantizers.quantizers_utils:should_convert_module",
)
TRAINER = (
    "transformers.trainer:Trainer.create_optimizer",
    "transformers.trainer_optimizer:_BITSANDBYTES_OPTIMIZERS",
    "transformers.trainer_optimizer:_OPTIMIZER_HANDLERS",
    "transformers.trainer_optimizer:OptimizerContext args optimizer_kwargs adam_kwargs optim_args",
)
PEFT = (
    "peft.tuners.tuners_utils:BaseTuner.inject_adapter model adapter_name",
    "peft.tuners.tuners_utils:BaseTuner._create_and_replace target target_name parent",
    "peft.tuners.tuners_utils:BaseTunerLayer.merge",
    "peft.tuners.tuners_utils:BaseTunerLayer.unmerge",
    "peft.tuners.lora.dora:dequantize_module_weight module",
    "peft.utils.integrations:dequantize_module_weight module",
)


def moved(what: str, package: str) -> UnsupportedError:
    try:
        found = f"{package} {importlib.metadata.version(package)} is installed"
    except importlib.metadata.PackageNotFoundError:
        found = f"{package} isn't installed"
    tested = " and ".join(_TESTED_VERSIONS[package])
    return UnsupportedError(
        f"Quaver needs {what}, and can't find it: {found}; {tested} were tested"
    )


def check(hooks: tuple[str, ...]) -> None:
    for hook in hooks:
        name, *arguments = hook.split()
        package = name.partition(".")[0]
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise moved(name, package) from error
        for argument in arguments:
            if argument not in inspect.signature(found).parameters:
                raise moved(f"the argument {argument!r} of {name}", package)


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A function or method that calls wrapper(original, ...)."""

    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return call


class Replacements(list[Callable[[], None]]):
    """Changes to other packages, each as the call that takes it back."""

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        self.append(functools.partial(mapping.__setitem__, key, mapping[key]))
        mapping[key] = value

    def set_attribute(self, owner: type, name: str, value: Any) -> None:
        self.append(functools.partial(setattr, owner, name, inspect.getattr_static(owner, name)))
        setattr(owner, name, value)

    def undo(self) -> None:
        while self:
            self.pop()()
