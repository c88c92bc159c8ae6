"""Reading a block's modules as C's arguments, or finding why that would change the result.

Each call reads them afresh, so adapters, hooks and sharding may come and go. That is why this file
looks into the modules' dicts: nn.Module's attribute look-up would take longer than a small block.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from quaver.errors import ArgumentError
from quaver.torch._layers.int8_linear import Int8Linear
from quaver.torch._modes import is_recorded

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

JOINED_AT = "_joined_at"  # a block's attribute: where joining put the weights of q and of gate

_MAX_HEAD_SIZE = 256
_FLOATS = frozenset((torch.float32, torch.bfloat16, torch.float16))
_PLAIN_TENSORS = Tensor, nn.Parameter
_OTHER_ROLES = {
    ("accelerate.hooks", "AlignDevicesHook"): "Mover",
    ("peft.tuners.lora.layer", "Linear"): "LoRA",
    ("torch.nn.modules.activation", "SiLU"): "SiLU",
    ("transformers.activations", "SiLUActivation"): "SiLU",
}


class NotFusedError(Exception):
    """Sends a call down the ordinary path. Its message is the reason in the report."""


class Linear(NamedTuple):
    """By the fields of qv_block_layer. C must read `options` before a weight of any other layer."""

    options: dict[str, Any] | None
    weight: tuple[Any, ...] | None
    matrix: Tensor | None
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None

    def values(self) -> Any:
        """The codes, or the matrix."""
        return self.weight[1] if self.weight else self.matrix


class Block(NamedTuple):
    layers: list[Linear]
    norms: list[Tensor | None]  # of the attention, the MLP, q and k
    epsilon: float
    window: int
    key_heads: int
    head_size: int
    number: int
    joins: bool
    drops: bool  # whether an adapter has dropout
    is_unwatched: bool  # whether the block itself has no hooks that could change its call


def _find_role(kind: type) -> str | None:
    """What a class is known to compute, as "RMSNorm". A user's subclass is unknown."""
    forward = getattr(kind, "forward", None)
    if forward is nn.Linear.forward:
        return "Linear"
    if forward is Int8Linear.forward:
        return "QuantizedLinear"
    # FSDP gives a module a subclass of its own, which computes the same.
    own = next(each for each in kind.__mro__ if not each.__module__.startswith("torch.distributed"))
    for family, prefix in FAMILIES.items():
        if own.__module__ == f"transformers.models.{family}.modeling_{family}":
            return own.__name__.removeprefix(prefix)
    return _OTHER_ROLES.get((own.__module__, own.__name__))


role: Callable[[type], str | None] = functools.lru_cache(maxsize=256)(_find_role)


def check_modes() -> None:
    """What holds for every module of a pass."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    if any(getattr(torch_modules, f"_global_{kind}") for kind in kinds):
        raise NotFusedError("a global hook watches every module")
    try:
        is_traced = is_recorded()
    except ArgumentError:  # torch.func and torch.jit, which a float model's own code may serve
        is_traced = True
    if is_traced:
        raise NotFusedError("it is being traced or transformed")


def check_tensor(tensor: Any, name: str) -> None:
    if type(tensor) not in _PLAIN_TENSORS:
        raise NotFusedError(f"{name} is a {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise NotFusedError(f"{name} is {tensor.dtype}")


def _only_collects_outputs(hook: Any) -> bool:
    """transformers leaves these on a model for good, once any call has asked for hidden states."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def _has_hooks(state: dict[str, Any]) -> bool:
    after = state["_forward_hooks"]
    return bool(
        (after and not all(map(_only_collects_outputs, after.values())))
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    )


def _keeps_own_forward(module: Any) -> bool:
    """For a module with a `forward` in its dict. Given a device_map, accelerate wraps that of
    every module, mostly just to move the inputs to the module's device."""
    state = module.__dict__
    forward, hook = state["forward"], state.get("_hf_hook")
    if getattr(getattr(forward, "func", None), "__module__", "") == "accelerate.hooks":
        if role(type(hook)) != "Mover" or hook.offload or hook.no_grad or hook.io_same_device:
            return False
        forward = state["_old_forward"]
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def plain_state(module: Any, name: str, *roles: str) -> dict[str, Any]:
    """The dict of a module that has one of these roles, and can be bypassed unnoticed."""
    kind = type(module)
    if roles and role(kind) not in roles:
        raise NotFusedError(f"{name} is a {kind.__module__}.{kind.__name__}")
    state: dict[str, Any] = module.__dict__
    if _has_hooks(state):
        raise NotFusedError(f"{name} has a hook")
    if "forward" in state and not _keeps_own_forward(module):
        raise NotFusedError(f"the forward pass of {name} was replaced, as for offloading")
    return state


def _frozen(state: dict[str, Any], key: str, name: str, with_grad: bool) -> Tensor | None:
    try:
        tensor: Tensor | None = state["_parameters"][key]
    except KeyError:
        raise NotFusedError(f"the {key} of {name} is computed, as by a parametrization") from None
    if tensor is not None:
        if type(tensor) not in _PLAIN_TENSORS or tensor.dtype not in _FLOATS:
            check_tensor(tensor, f"the {key} of {name}")
        if with_grad and tensor.requires_grad:
            raise NotFusedError(f"the {key} of {name} is trained; only LoRA adapters may be")
    return tensor


def read_frozen_linear(layer: Any, name: str, with_grad: bool) -> Linear:
    state = plain_state(layer, name, "Linear", "QuantizedLinear")
    bias = _frozen(state, "bias", name, with_grad)
    if not isinstance(layer, Int8Linear):
        return Linear(None, None, _frozen(state, "weight", name, with_grad), bias)
    options, (weight, _) = state["_options"], layer._operands()
    if weight[2] is None:
        raise NotFusedError(f"{name} quantizes a float weight in each pass")
    if options["activation"] or state["return_residual"]:
        raise NotFusedError(f"{name} has an activation, or returns its input")
    if type(weight[1]) not in _PLAIN_TENSORS:
        raise NotFusedError(f"the weight of {name} is a {type(weight[1]).__name__}")
    return Linear({"layer": options}, weight, None, bias)


def _active_adapter(state: dict[str, Any], name: str) -> str | None:
    if state["merged_adapters"] and state["_disable_adapters"]:
        raise NotFusedError(f"{name} has to unmerge its adapter")
    if state["merged_adapters"] or state["_disable_adapters"]:
        return None
    chosen, present = state["_active_adapter"], state["_modules"]["lora_A"]._modules
    active = [each for each in ([chosen] if isinstance(chosen, str) else chosen) if each in present]
    if len(active) > 1:
        raise NotFusedError(f"{name} has several active adapters")
    return active[0] if active else None


def _adapter_matrix(layer: Any, name: str) -> Tensor | None:
    state = plain_state(layer, name, "Linear")
    if state["_parameters"].get("bias") is not None:
        raise NotFusedError(f"the adapter of {name} has a bias")
    return _frozen(state, "weight", name, False)


def _read_linear(layer: Any, name: str, with_grad: bool) -> Linear:
    if role(type(layer)) != "LoRA":
        return read_frozen_linear(layer, name, with_grad)
    state = plain_state(layer, name)
    parts = state["_modules"]
    base = read_frozen_linear(parts["base_layer"], name, with_grad)
    adapter = _active_adapter(state, name)
    if adapter is None:
        return base
    if variant := state["lora_variant"].get(adapter):
        kind = "DoRA" if state["use_dora"].get(adapter) else type(variant).__name__
        raise NotFusedError(f"the adapter of {name} is {kind}, and no plain LoRA")
    a: Any = _adapter_matrix(parts["lora_A"]._modules[adapter], name)
    b: Any = _adapter_matrix(parts["lora_B"]._modules[adapter], name)
    dropout, scale = parts["lora_dropout"]._modules[adapter], state["scaling"][adapter]
    drops = plain_state(dropout, name)["training"] and type(dropout) is not nn.Identity
    if type(dropout) not in (nn.Identity, nn.Dropout) or (drops and dropout.p == 1):
        raise NotFusedError(f"the adapter of {name} has the dropout {dropout}")
    if a.dtype != b.dtype or isinstance(scale, Tensor):
        raise NotFusedError(f"the adapter of {name} has two dtypes, or a tensor as its scale")
    options = {**(base.options or {}), "scale": scale, "dropout": dropout.p if drops else 0.0}
    return Linear(options, base.weight, base.matrix, base.bias, a, b)


def _window(attention: dict[str, Any]) -> int:
    """Only a hint at the shape of the mask, which decides what each token sees."""
    if "sliding_window" in attention:
        return attention["sliding_window"] or 0
    return vars(attention["config"]).get("sliding_window") or 0


def read_block(block: nn.Module, with_grad: bool) -> Block:
    """Hooks on the block itself, as FSDP's, are no obstacle: it is called as before."""
    parts = block._modules
    attention = plain_state(parts["self_attn"], "self_attn", "Attention")
    mlp = plain_state(parts["mlp"], "mlp", "MLP")["_modules"]
    heads, head_size = attention["_modules"], attention["head_dim"]
    plain_state(mlp.get("act_fn"), "act_fn", "SiLU")
    if attention["training"] and attention["attention_dropout"]:
        raise NotFusedError("its attention has dropout")
    if attention["scaling"] != head_size**-0.5 or not attention["is_causal"]:
        raise NotFusedError("its attention has a scale of its own, or isn't causal")
    if head_size > _MAX_HEAD_SIZE:
        raise NotFusedError(f"its heads have more than {_MAX_HEAD_SIZE} values")

    layers = [
        *(_read_linear(heads[n], n, with_grad) for n in ("q_proj", "k_proj", "v_proj", "o_proj")),
        *(_read_linear(mlp[n], n, with_grad) for n in ("gate_proj", "up_proj", "down_proj")),
    ]
    norms: list[Tensor | None] = []
    epsilons = set()
    for holder, name in (
        (parts, "input_layernorm"),
        (parts, "post_attention_layernorm"),
        (heads, "q_norm"),
        (heads, "k_norm"),
    ):
        if name in holder:
            state = plain_state(holder[name], name, "RMSNorm")
            epsilons.add(state["variance_epsilon"])
        norms.append(_frozen(state, "weight", name, with_grad) if name in holder else None)
    dtypes = {each.dtype for each in (*norms, *(each.bias for each in layers)) if each is not None}
    if len(dtypes) > 1 or len(epsilons) > 1:
        raise NotFusedError("its norms and biases differ in dtype or epsilon")
    key_heads = heads["k_proj"].out_features // head_size
    sizes = _window(attention), key_heads, head_size, attention["layer_idx"]
    own = block.__dict__
    joined_at = own.get(JOINED_AT)
    joins = bool(joined_at) and joined_at == tuple([layers[i].values().data_ptr() for i in (0, 4)])
    drops = any(each.options.get("dropout") for each in layers if each.options)
    is_wrapped = own.get("_compiled_call_impl") or (
        "forward" in own and not _keeps_own_forward(block)
    )
    return Block(
        layers, norms, epsilons.pop(), *sizes, joins, drops, not (is_wrapped or _has_hooks(own))
    )
