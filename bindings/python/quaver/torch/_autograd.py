"""The layers as differentiable functions. Each pass is made of calls into C."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from quaver._names import Activation
from quaver.torch import functional as ops
from quaver.torch._host import autocast, needs_grad, uncompiled

Options = dict[str, Any]
Gradients = tuple[Tensor | None, ...]


def _first_order(backward: Callable[[Any, Tensor], Gradients]) -> Callable[..., Gradients]:
    """once_differentiable, which has work to do only under create_graph."""
    guarded = once_differentiable(backward)

    def either(ctx: Any, grad_y: Tensor) -> Gradients:
        return guarded(ctx, grad_y) if torch.is_grad_enabled() else backward(ctx, grad_y)

    return either


def _dtype_if_trained(bias: Tensor | None) -> torch.dtype | None:
    return bias.dtype if bias is not None and bias.requires_grad else None


def _forward_options(options: Options) -> Options:
    without_backward = dict(options)
    del without_backward["backward"]
    return without_backward


def _through_activation(
    ctx: Any, grad_y: Tensor, saved: Tensor | None, sums_later: bool
) -> tuple[Tensor, Tensor | None]:
    """z's gradient, and the bias's unless the weight's gradient is to bring it along."""
    if saved is None and (sums_later or ctx.bias_dtype is None):
        return grad_y, None
    return ops.activate_backward(grad_y, saved, ctx.activation, bias_dtype=ctx.bias_dtype)


class Int8LinearFunction(Function):
    """`master` is the float weight behind the codes, or None if they are frozen."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        master: Tensor | None,
        bias: Tensor | None,
        weight: tuple[Tensor, Tensor],
        options: Options,
    ) -> Tensor:
        ctx.options, ctx.activation = options, options["activation"]
        ctx.bias_dtype = _dtype_if_trained(bias)
        settings = _forward_options(options)
        if ctx.activation:
            y, saved = ops.int8_linear_saving(x, weight, bias, **settings)
        else:
            y, saved = ops.int8_linear(x, weight, bias, **settings), None
        kept_weight = weight if ctx.needs_input_grad[0] else (None, None)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, saved, *kept_weight)
        return y

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, saved, codes, scales = ctx.saved_tensors
        grad_z, grad_bias = _through_activation(ctx, grad_y, saved, sums_later=x is not None)
        grad_x = grad_master = None
        if codes is not None:
            backward = ctx.options["backward"]
            grad_x = ops.int8_linear_backward_input(grad_z, (codes, scales), backward=backward)
        if x is not None:
            grad_master, sums = ops.int8_linear_backward_weight(
                grad_z,
                x,
                bias_dtype=ctx.bias_dtype if grad_bias is None else None,
                threshold=ctx.options["threshold"],
                backward=ctx.options["backward"],
            )
            grad_bias = sums if grad_bias is None else grad_bias
        return grad_x, grad_master, grad_bias, None, None


class _Int8Mlp(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias1: Tensor | None,
        bias2: Tensor | None,
        weight1: tuple[Tensor, Tensor],
        weight2: tuple[Tensor, Tensor],
        options: Options,
        recompute: bool,
    ) -> Tensor:
        settings = _forward_options(options)
        y, saved = ops.int8_mlp(x, weight1, bias1, weight2, bias2, save=not recompute, **settings)
        ctx.options, ctx.bias_dtypes = options, (_dtype_if_trained(bias1), _dtype_if_trained(bias2))
        ctx.save_for_backward(
            *((x, bias1) if recompute else (None, None)), saved, *weight1, *weight2
        )
        return y

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, bias1, saved, codes1, scales1, codes2, scales2 = ctx.saved_tensors
        inputs = x, (codes1, scales1), bias1, (codes2, scales2), saved
        grads = ops.int8_mlp_backward(grad_y, *inputs, bias_dtypes=ctx.bias_dtypes, **ctx.options)
        return *grads, None, None, None, None


class _Dense(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
        tuning: Options,
    ) -> Tensor:
        ctx.activation, ctx.tuning, ctx.bias_dtype = activation, tuning, _dtype_if_trained(bias)
        if activation:
            y, saved = ops.dense_saving(x, weight, bias, activation=activation, **tuning)
        else:
            y, saved = ops.dense(x, weight, bias, **tuning), None
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None, saved)
        return y

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, weight, saved = ctx.saved_tensors
        grad_z, grad_bias = _through_activation(ctx, grad_y, saved, sums_later=x is not None)
        grad_x = grad_weight = None
        if weight is not None:
            grad_x, _ = ops.dense_backward_input(grad_z, weight, **ctx.tuning)
        if x is not None:
            dtype = ctx.bias_dtype if grad_bias is None else None
            grad_weight, sums = ops.dense_backward_weight(grad_z, x, bias_dtype=dtype, **ctx.tuning)
            grad_bias = sums if grad_bias is None else grad_bias
        return grad_x, grad_weight, grad_bias, None, None


class _Mlp(Function):
    @staticmethod
    def forward(ctx: Any, options: Options, checkpoint_lvl: int, *inputs: Any) -> Tensor:
        y, saved, hidden = ops.mlp(*inputs, checkpoint_lvl=checkpoint_lvl, **options)
        ctx.options = options
        ctx.save_for_backward(*inputs, saved, hidden)
        return y

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        wanted = ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *ops.mlp_backward(grad_y, *ctx.saved_tensors, wanted=wanted, **ctx.options),
        )


class _Activate(Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(z)
        return ops.activate(z, activation)

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        return ops.activate_backward(grad_y, ctx.saved_tensors[0], ctx.activation)[0], None


def dense_tuning(x: Tensor, heuristic: int) -> Options:
    """The options that make a float product follow torch's own TF32 switch."""
    allow_tf32 = False
    if x.is_cuda and x.dtype == torch.float32:
        matmul = torch.backends.cuda.matmul
        precision = getattr(matmul, "fp32_precision", None)  # its older name raises if this is set
        allow_tf32 = precision == "tf32" if precision else matmul.allow_tf32
    return {"heuristic": heuristic, "allow_tf32": allow_tf32}


@uncompiled
def activate(z: Tensor, activation: Activation) -> Tensor:
    y: Tensor = _Activate.apply(z, activation)
    return y


@uncompiled
def dense(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None, heuristic: int
) -> Tensor:
    x, weight = autocast(x, weight)
    tuning = dense_tuning(x, heuristic)
    if not needs_grad(x, weight, bias):
        return ops.dense(x, weight, bias, activation=activation, **tuning)
    y: Tensor = _Dense.apply(x, weight, bias, activation, tuning)
    return y


@uncompiled
def mlp(
    x: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: Activation,
    checkpoint_lvl: int,
    heuristic: int,
) -> Tensor:
    x, weight1, weight2 = autocast(x, weight1, weight2)
    inputs = x, weight1, bias1, weight2, bias2
    options: Options = {"activation": activation, **dense_tuning(x, heuristic)}
    if not needs_grad(*inputs):
        return ops.mlp(*inputs, **options).y
    y: Tensor = _Mlp.apply(options, checkpoint_lvl, *inputs)
    return y


@uncompiled
def int8_mlp(
    x: Tensor,
    weight1: tuple[Tensor, Tensor],
    bias1: Tensor | None,
    weight2: tuple[Tensor, Tensor],
    bias2: Tensor | None,
    options: Options,
    checkpoint_lvl: int,
) -> Tensor:
    (x,) = autocast(x)
    if not needs_grad(x, bias1, bias2):
        return ops.int8_mlp(x, weight1, bias1, weight2, bias2, **_forward_options(options))[0]
    y: Tensor = _Int8Mlp.apply(x, bias1, bias2, weight1, weight2, options, checkpoint_lvl == 2)
    return y
