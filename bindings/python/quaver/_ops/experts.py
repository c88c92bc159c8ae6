"""A mixture of experts, whose matrices are stacked by rows into two weights.

`gate_up` is [E * 2I, H], with each expert's gate before its up, and `down` is [E * H, I].
"""

from typing import Any, Generic, NamedTuple, TypedDict, Unpack

from quaver._names import Backward, Mode
from quaver._ops.base import NEW, In, OpsBase, Out
from quaver._ops.int8_layers import Weight


class ExpertsOptions(TypedDict, total=False):
    threshold: float | None
    mode: Mode | None
    lora_scale: float
    gate_up_a: Any
    gate_up_b: Any
    down_a: Any
    down_b: Any


class ExpertsGradients(NamedTuple, Generic[Out]):
    """Those of an adapter that wasn't given are None."""

    grad_x: Out
    grad_weights: Out
    grad_gate_up_a: Out | None
    grad_gate_up_b: Out | None
    grad_down_a: Out | None
    grad_down_b: Out | None


class ExpertsOps(OpsBase[In, Out]):
    def choose_experts(
        self, logits: In, top_k: int = 2, *, normalize: bool = True
    ) -> tuple[Out, Out]:
        """Each row's likeliest experts (int32) and their probabilities (float32).

        With `normalize`, those add up to 1.
        """
        options = {"top_k": top_k, "normalize": normalize}
        indices, weights = self._call_without_gradient("choose_experts", logits, options, NEW, NEW)
        return indices, weights

    def experts(
        self,
        x: In,
        indices: In,
        weights: In,
        gate_up: Weight,
        down: Weight,
        *,
        save: bool = False,
        **options: Unpack[ExpertsOptions],
    ) -> tuple[Out, Out | None]:
        """The weighted sum of each token's experts and, if `save`, `experts_backward`'s `saved`.

        Args:
            indices, weights: [..., top_k]. An index of E is skipped, and any other outside the
                experts gives a row of NaN.
            threshold, mode: as for `int8_linear`.
            gate_up_a, gate_up_b, down_a, down_b: LoRA, stacked as the weights are: [E * R, K] and
                [E * N, R]. An expert's matrix acts as W + lora_scale * B @ A.
        """
        inputs = x, indices, weights, gate_up, down, options
        return self._two("experts", *inputs, NEW, NEW if save else None)

    def experts_backward(
        self,
        grad_y: In,
        x: In,
        indices: In,
        weights: In,
        gate_up: Weight,
        down: Weight,
        saved: In | None = None,
        *,
        backward: Backward = "float",
        **options: Unpack[ExpertsOptions],
    ) -> ExpertsGradients[Out]:
        """The gradients of `experts`. Without `saved`, it works that out again."""
        inputs = grad_y, x, indices, weights, gate_up, down, saved
        outputs = (NEW,) * len(ExpertsGradients._fields)
        chosen = {"backward": backward, **options}
        return ExpertsGradients(*self._call("experts_backward", *inputs, chosen, *outputs))
