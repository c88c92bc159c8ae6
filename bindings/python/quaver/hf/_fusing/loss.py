"""A language model's head and loss in chunks. The logits are only computed if they are used."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from transformers.loss.loss_utils import ForCausalLMLoss

from quaver import _native
from quaver._ops.base import NEW
from quaver.errors import UnsupportedError
from quaver.hf._fusing.devices import start_download, upload
from quaver.hf._fusing.lazy_tensor import LazyTensor
from quaver.hf._fusing.operands import Linear, NotFusedError, read_frozen_linear
from quaver.torch._layers.autograd_functions import Gradients, _first_order
from quaver.torch._modes import autocast

_IGNORED = -100


def read_head(model: Any, with_grad: bool) -> Linear:
    if model.loss_function is not ForCausalLMLoss:
        raise NotFusedError("the model has a loss function of its own")
    head = read_frozen_linear(model.lm_head, "lm_head", with_grad)
    if head.bias is not None:
        raise NotFusedError("lm_head has a bias")
    return head


def start_reading_targets(labels: Tensor, keywords: dict[str, Any]) -> Callable[[], Tensor]:
    """The result gives each position's next token on the host, or `ignore_index`. Called once the
    blocks are queued, it keeps no GPU waiting."""
    if (shifted := keywords.get("shift_labels")) is not None:
        return start_download(shifted)
    fetch, ignored = start_download(labels), keywords.get("ignore_index", _IGNORED)
    return lambda: nn.functional.pad(fetch(), (0, 1), value=ignored)[..., 1:]


def counted_targets(model: Any, targets: Tensor, keywords: dict[str, Any]) -> Tensor:
    """[2, count]: the rows that count, and their ids. The ordinary path has the errors."""
    targets = targets.flatten()
    (rows,) = (targets != keywords.get("ignore_index", _IGNORED)).nonzero(as_tuple=True)
    ids = targets[rows]
    if ids.dtype != torch.int64 or ((ids < 0) | (ids >= model.lm_head.out_features)).any():
        raise NotFusedError("the labels aren't ids of the vocabulary")
    return torch.stack([rows, ids]).int()


def _losses(x: Tensor, head: Linear, targets: Tensor, with_grad: bool) -> tuple[Any, ...]:
    operands = head.weight, head.matrix, targets, head.options
    return _native.ops["head_loss"](None, x, *operands, NEW, NEW if with_grad else None)


class _Losses(Function):
    """The forward pass takes the gradient too, while it has a chunk's logits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Linear, targets: Tensor) -> Any:
        losses, grad_x = _losses(x, head, targets, True)
        ctx.save_for_backward(grad_x)
        return losses

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad_losses: Tensor) -> Gradients:
        (grad_x,) = ctx.saved_tensors
        return torch.mul(grad_x, grad_losses[:, None], out=torch.empty_like(grad_x)), None, None


def chunked_loss(hidden: Tensor, head: Linear, counted: Tensor, divisor: Any) -> Tensor:
    """The mean, or the sum over `divisor`, which is Trainer's num_items_in_batch."""
    rows, targets = upload(counted, hidden.device)
    x = autocast(hidden)[0].flatten(0, -2).index_select(0, rows)
    if head.matrix is not None and x.is_cuda:  # or C would cast it for each chunk
        head = head._replace(matrix=head.matrix.to(x.dtype))
    if isinstance(divisor, Tensor):
        divisor = divisor.to(x.device)
    if x.requires_grad:
        losses = _Losses.apply(x, head, targets)
    else:
        losses, _ = _losses(x, head, targets, False)
    loss: Tensor = losses.sum() / (len(rows) if divisor is None else divisor)
    return loss


def _revision(head: Linear) -> list[object]:
    """Changes when the head's weight is written or cast."""
    tensors = (each for each in (head.matrix, *(head.weight or ())) if isinstance(each, Tensor))
    return [(each.dtype, 0 if each.is_inference() else each._version) for each in tensors]


def _head_now(layer: nn.Module, revision: list[object]) -> Linear:
    """Read again, since FSDP frees the weight that the forward pass had."""
    try:
        head = read_frozen_linear(layer, "lm_head", False)
        if _revision(head) != revision:
            raise NotFusedError("the weight of lm_head has changed")
    except NotFusedError as error:
        raise UnsupportedError(
            f"a fused loss computes its logits when they are first used, but by now {error}. Use "
            "them before the head is sharded or changed, or call fuse_ with loss=False"
        ) from None
    return head


def _logits(hidden: Tensor, head_now: Callable[[], Linear], dtype: torch.dtype) -> Tensor:
    head, x = head_now(), hidden.to(dtype)
    if head.matrix is not None:
        with torch.autocast(x.device.type, enabled=False):
            return nn.functional.linear(x, head.matrix.to(dtype))
    options = head.options and head.options["layer"]
    logits: Tensor = _native.ops["int8_linear"](None, x, head.weight, None, options, NEW, None)[0]
    return logits


class LazyLogits(Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layer: Any, head: Linear) -> Tensor:
        device = hidden.device
        casts = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if casts else hidden.dtype
        ctx.head_now = functools.partial(_head_now, layer, _revision(head))
        ctx.set_materialize_grads(False)  # DDP passes None for an output that isn't used
        compute = functools.partial(_logits, hidden.detach(), ctx.head_now, dtype)
        shape = *hidden.shape[:-1], layer.out_features
        return LazyTensor(compute, shape, dtype=dtype, device=device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        return (None, None, None) if grad is None else _hidden_gradient(ctx, grad)


@_first_order
def _hidden_gradient(ctx: Any, grad: Tensor) -> Gradients:
    head = ctx.head_now()
    if head.matrix is not None:
        return grad @ head.matrix.to(grad.dtype), None, None
    options = head.options and head.options["layer"]
    grad_x = _native.ops["int8_linear_backward_input"](None, grad, head.weight, options, NEW)[0]
    return grad_x, None, None
