"""A mixture of experts over two quantized layers, which hold all experts' matrices."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from quaver import _native
from quaver._ops.base import NEW
from quaver.errors import ShapeError, UnsupportedError
from quaver.torch import functional as ops
from quaver.torch._calls.library import op_when_compiling
from quaver.torch._calls.tensor_ops import call_op
from quaver.torch._layers.autograd_functions import Gradients, Options, _first_order, _kept
from quaver.torch._layers.int8_linear import Int8Linear
from quaver.torch._modes import autocast, is_recorded, narrowed, needs_grad
from quaver.torch._weights.formats import Weight
from quaver.torch._weights.schemas import LAST_SCHEMA, last_arguments, rejoined

STACKS = ("gate_up_proj", "down_proj")  # transformers' names
_OPTIONS = ("threshold", "mode", "backward")
_FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
_run_experts = _native.ops["experts"]
_is_compiling = torch.compiler.is_dynamo_compiling  # is_recorded tells of the other tracers

Factors = tuple[Tensor, Tensor]


class QuantizedExperts(nn.Module):
    """SwiGLU experts, which `quantize_` puts in the place of transformers' stacked ones.

    Args:
        gate_up_proj: a frozen `Int8Linear` from H inputs to E * 2I outputs: for each expert, its
            gate's and then its up's.
        down_proj: one of the same format from I inputs to E * H outputs. Its options serve both.
    """

    __module__ = "quaver.torch"

    def __init__(self, gate_up_proj: nn.Linear, down_proj: nn.Linear) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj
        self.num_experts, rest = divmod(down_proj.out_features, max(gate_up_proj.in_features, 1))
        if rest or gate_up_proj.out_features != self.num_experts * 2 * down_proj.in_features:
            raise ShapeError(
                f"the weights have shapes {tuple(gate_up_proj.weight.shape)} and "
                f"{tuple(down_proj.weight.shape)}; they must be (E * 2I, H) and (E * H, I)"
            )

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Mapping[str, Factors] | None = None,
    ) -> Tensor:
        """The sum of each token's experts [..., top_k] by their weights. An index of E is skipped.

        `adapters` has LoRA's A [E * R, K] and B [E * N, R], times its scale, by the layer's name.
        """
        first, second = self._frozen_weight("gate_up_proj"), self._frozen_weight("down_proj")
        down: Any = self._modules["down_proj"]
        options = down._options
        x, indices = narrowed(autocast(hidden_states)[0], down._narrow_dtype), top_k_index.int()
        y: Tensor
        if (
            adapters
            or _is_compiling()
            or is_recorded()
            or x.is_meta
            or needs_grad(x, top_k_weights)
        ):
            factors = (each for name in STACKS for each in (adapters or {}).get(name, (None, None)))
            arguments = *first[1:3], *second[1:3], *factors, *(options[name] for name in _OPTIONS)
            y = _experts(x, indices, top_k_weights, *arguments, *last_arguments(first, second))
        else:  # for a few tokens on a GPU, the way above would take longer than the kernels
            own = {name: options[name] for name in _OPTIONS}
            y = _run_experts(None, x, indices, top_k_weights, first, second, own, NEW, None)[0]
        return y if x is hidden_states else y.to(hidden_states.dtype)

    def stacked_shape(self, name: str) -> tuple[int, int, int]:
        """That of transformers' parameter, for "gate_up_proj" or "down_proj"."""
        layer: Any = self._modules[name]
        return self.num_experts, layer.out_features // self.num_experts, layer.in_features

    def extra_repr(self) -> str:
        """The number of experts, for repr()."""
        return f"num_experts={self.num_experts}"

    def _frozen_weight(self, name: str) -> Weight:
        layer = self._modules[name]
        if not isinstance(layer, Int8Linear) or layer.trainable or layer.bias is not None:
            raise UnsupportedError(
                f"the experts' {name} is a {type(layer).__name__} that is float, trainable or has "
                "a bias; it must be a frozen Int8Linear without one"
            )
        return layer._operands()[0]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """The float stacks of transformers' module load too, and are quantized."""
        for name in STACKS:
            if getattr(state_dict.get(prefix + name), "shape", None) == self.stacked_shape(name):
                state_dict[f"{prefix}{name}.weight"] = state_dict.pop(prefix + name).flatten(0, 1)
        super()._load_from_state_dict(state_dict, prefix, *rest)


@op_when_compiling(
    "experts(Tensor x, Tensor indices, Tensor weights, Tensor codes1, Tensor scales1,"
    " Tensor codes2, Tensor scales2, Tensor? a1, Tensor? b1, Tensor? a2, Tensor? b2,"
    f" float? threshold, str? mode, str backward, {LAST_SCHEMA}) -> Tensor"
)
def _experts(x: Tensor, indices: Tensor, weights: Tensor, *arguments: Any) -> Tensor:
    codes1, scales1, codes2, scales2, a1, b1, a2, b2, *others = arguments
    stacks = rejoined([(codes1, scales1), (codes2, scales2)], *others[len(_OPTIONS) :])
    options, factors = dict(zip(_OPTIONS, others, strict=False)), (a1, b1, a2, b2)
    y: Tensor
    if needs_grad(x, weights, *factors):
        y = _Experts.apply(x, weights, *factors, indices, *stacks, options)
    else:
        y, _ = call_op("experts", x, indices, weights, *stacks, _with(options, factors), NEW, None)
    return y


def _with(options: Options, factors: Any) -> Options:
    return options | dict(zip(_FACTORS, factors, strict=True))


class _Experts(Function):
    """Its first inputs are those with gradients, in the order of the backward op's outputs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *arguments: Any) -> Any:
        *factors, indices, first, second, ctx.options = arguments
        inputs = x, indices, weights, first, second
        y, saved = ops.experts(*inputs, save=True, **_with(ctx.options, factors))
        ctx.forms, ctx.part_count = (first[0], second[0]), len(first) - 1
        ctx.save_for_backward(x, indices, weights, saved, *factors, *_kept(first), *_kept(second))
        return y

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, indices, weights, saved, *others = ctx.saved_tensors
        factors, parts = others[: len(_FACTORS)], others[len(_FACTORS) :]
        first = ctx.forms[0], *parts[: ctx.part_count]
        second = ctx.forms[1], *parts[ctx.part_count :]
        inputs = grad_y, x, indices, weights, first, second, saved, _with(ctx.options, factors)
        wanted = (NEW if each else None for each in ctx.needs_input_grad[: 2 + len(_FACTORS)])
        return *call_op("experts_backward", *inputs, *wanted), None, None, None, None
