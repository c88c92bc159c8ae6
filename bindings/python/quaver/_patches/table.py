"""Every change that Quaver makes to another library.

Rows name their functions as text, like entry points, so nothing here imports those libraries, or
`quaver.hf`. A name is "module:attribute", followed by any arguments that it must take.
"""

from typing import NamedTuple

TESTED_VERSIONS = {
    "accelerate": "1.16",
    "transformers": "5.17 and 5.27",
    "peft": "0.18 and 0.22",
    "diffusers": "0.43",
    "safetensors": "0.8",
    "sentence_transformers": "6.3",
    "torch": "2.8, 2.11 and 2.13",
}


class Wrap(NamedTuple):
    """Has a function or method call `by(original, ...)`."""

    target: str
    by: str
    needs: tuple[str, ...] = ()  # what else `by` relies on
    in_subclasses: bool = False  # wrap each override instead, also in classes defined later
    everywhere: bool = False  # also where other packages and scripts have imported it by name


class Register(NamedTuple):
    """Puts `by` into a registry, in place of the entries that are there."""

    target: str
    keys: tuple[str, ...] | str  # or the name of a list of them
    by: str
    needs: tuple[str, ...] = ()


Patch = Wrap | Register

_CONVERSIONS = (
    "transformers.conversion_mapping:get_model_conversion_mapping",
    "transformers.core_model_loading:dot_natural_key",
    "transformers.core_model_loading:rename_source_key meta_state_dict",
    "transformers.core_model_loading:revert_weight_conversion",
    "transformers.quantizers.base:HfQuantizer.get_modules_to_not_convert",
    "transformers.quantizers.base:MODULES_TO_PATCH_FOR_QUANTIZATION",
    "transformers.quantizers.quantizers_utils:should_convert_module",
)

# QuaverConfig needs these too, though it patches nothing.
QUANTIZER_NEEDS = (
    *_CONVERSIONS,
    "transformers.core_model_loading:ConversionOps.convert input_dict",
    "transformers.quantizers.auto:register_quantization_config",
    "transformers.quantizers.auto:register_quantizer",
    "transformers.quantizers.base:HfQuantizer._convert_model_for_quantization",
    "transformers.quantizers.base:HfQuantizer._dequantize dtype",
    "transformers.quantizers.base:HfQuantizer._process_model_after_weight_loading",
    "transformers.quantizers.base:HfQuantizer._process_model_before_weight_loading",
    "transformers.quantizers.base:HfQuantizer.get_quantize_ops",
    "transformers.quantizers.base:HfQuantizer.param_element_size param_name",
    "transformers.quantizers.base:HfQuantizer.param_needs_quantization param_name",
    "transformers.quantizers.base:HfQuantizer.validate_environment",
)

_MODELS_WITH_SIZES = (
    "transformers.modeling_utils:PreTrainedModel",
    "diffusers.models.modeling_utils:ModelMixin",
)

# Made as soon as a quantized layer exists. They leave models without one as they were, but for
# refusing to load codes into them.
FOR_LAYERS: tuple[Patch, ...] = (
    Wrap(
        "torch.nn.modules.module:Module._load_from_state_dict state_dict prefix",
        "quaver.torch._layers.checkpoint_guard:load_module",
    ),
    *(
        Wrap(target, f"quaver.torch._layers.torch_hooks:{hook}")
        for hook, target in {
            "load_state_dict": "torch.nn.modules.module:Module.load_state_dict strict",
            "list_for_export": "torch.export._trace:_get_original_state_dict",
            "fake_parameters": "torch._export.utils:_fakify_params_buffers fake_mode mod",
            "list_for_compile": "torch._dynamo.variables.builder:VariableBuilder.wrap_module",
            "shard_parameter": (
                "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.__init__ module_info"
            ),
            "synchronize_ranks": (
                "torch.distributed.utils:_sync_module_states module process_group "
                "broadcast_bucket_size src params_and_buffers_to_ignore"
            ),
            "broadcast": "torch.nn.parallel.comm:broadcast_coalesced tensors",
            "check_safetensors": "safetensors.torch:_find_shared_tensors",
        }.items()
    ),
    *(
        Wrap(f"{model}.{method}", f"quaver.hf._sizes:{method}")
        for model in _MODELS_WITH_SIZES
        for method in ("num_parameters", "get_memory_footprint")
    ),
    Wrap(
        "transformers.modeling_utils:PreTrainedModel._finalize_model_loading loading_info",
        "quaver.hf._loading:finish_loading",
    ),
    Wrap(
        "transformers.quantizers.auto:get_hf_quantizer config quantization_config",
        "quaver.hf._translation:choose_quantizer",
    ),
    Wrap(
        "transformers.core_model_loading:convert_and_load_state_dict_in_model "
        "state_dict load_config",
        "quaver.hf._translation:load_tensors",
    ),
    Wrap(
        "transformers.modeling_utils:PreTrainedModel.save_pretrained save_original_format",
        "quaver.hf._saving:save_pretrained",
        _CONVERSIONS,
    ),
    *(
        Wrap(
            f"transformers.modeling_utils:PreTrainedModel._get_resized_{layer}",
            "quaver.hf._float_layers:resize",
        )
        for layer in ("lm_head", "embeddings")
    ),
    Wrap(
        "accelerate.utils.modeling:set_module_tensor_to_device tensor_name value fp16_statistics",
        "quaver.hf._accelerate:set_tensor",
        everywhere=True,
    ),
    Wrap(
        "diffusers.models.modeling_utils:ModelMixin.save_pretrained",
        "quaver.hf._diffusers:save_pretrained",
    ),
    *(
        Wrap(
            f"{module}:split_torch_state_dict_into_shards",
            "quaver.hf._saved_layers:split_into_shards",
        )
        for module in ("transformers.modeling_utils", "diffusers.models.modeling_utils")
    ),
    Wrap(
        "sentence_transformers.base.modules.module:Module.save_torch_weights",
        "quaver.hf._saved_layers:refuse_int8_stage",
    ),
    Wrap(
        "peft.tuners.tuners_utils:BaseTuner.inject_adapter model",
        "quaver.hf._peft:inject_adapter",
        ("peft.tuners.tuners_utils:BaseTuner._create_and_replace target target_name parent",),
    ),
    Wrap(
        "peft.tuners.tuners_utils:BaseTunerLayer.merge",
        "quaver.hf._peft_merging:merge",
        in_subclasses=True,
    ),
    Wrap(
        "peft.tuners.tuners_utils:BaseTunerLayer.unmerge",
        "quaver.hf._peft_merging:unmerge",
        in_subclasses=True,
    ),
    Wrap("peft.utils.other:_set_trainable model module_names", "quaver.hf._peft:set_trainable"),
    Wrap(
        "peft.utils.other:prepare_model_for_kbit_training model",
        "quaver.hf._peft:prepare_for_training",
        everywhere=True,
    ),
    Wrap("peft.utils.integrations:dequantize_module_weight", "quaver.hf._peft:weight_of"),
)

# Made by install(): they take bitsandbytes' place.
FOR_INSTALL: tuple[Patch, ...] = (
    Register(
        "transformers.quantizers.auto:AUTO_QUANTIZER_MAPPING",
        ("bitsandbytes_8bit", "bitsandbytes_4bit"),
        "quaver.hf._quantizer:QuaverQuantizer",
        QUANTIZER_NEEDS,
    ),
    Wrap(
        "transformers.quantizers.auto:AutoHfQuantizer.merge_quantization_configs",
        "quaver.hf._quantizer:merge_configs",
    ),
    Register(
        "transformers.trainer_optimizer:_OPTIMIZER_HANDLERS",
        "transformers.trainer_optimizer:_BITSANDBYTES_OPTIMIZERS",
        "quaver.hf._trainer:choose_optimizer",
        (
            "transformers.trainer_optimizer:OptimizerContext "
            "args optimizer_kwargs adam_kwargs optim_args",
        ),
    ),
    Wrap("transformers.trainer:Trainer.create_optimizer", "quaver.hf._trainer:create_optimizer"),
    Register(
        "diffusers.quantizers.auto:AUTO_QUANTIZER_MAPPING",
        ("bitsandbytes_8bit", "bitsandbytes_4bit"),
        "quaver.hf._diffusers:QuaverDiffusersQuantizer",
        (
            "diffusers.quantizers.base:DiffusersQuantizer.check_if_quantized_param state_dict",
            "diffusers.quantizers.base:DiffusersQuantizer.create_quantized_param",
            "diffusers.quantizers.base:DiffusersQuantizer.maybe_update_loaded_keys loaded_keys",
        ),
    ),
)
