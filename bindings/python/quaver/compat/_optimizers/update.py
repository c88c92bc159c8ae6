"""One parameter's step, on state that the caller holds."""

from typing import Any

import torch
from torch import Tensor

from quaver.compat._optimizers import engine as engines
from quaver.compat._optimizers.manager import Config
from quaver.torch import functional as ops
from quaver.torch.optim._checkpoint import infer_block_size
from quaver.torch.optim._state import slots_of


def update(name: str, config: Config, param: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
    """Takes the step after the `state["step"]` taken, and counts it.

    The state may have any block size and code books: those that aren't the method's own are
    decoded for the step.
    """
    leaf = param.detach()
    leaf.grad = grad.to(leaf.dtype)
    block_size = infer_block_size([param], [state], config.get("block_size", 256))
    group = engines.engine_group(name, {**config, "block_size": block_size}, [leaf])
    engine, taken = engines.new_engine(name), int(state["step"])
    slots = slots_of(engine._options(group))
    working = {**state, "step": torch.tensor(taken, dtype=torch.int32, device=param.device)}
    books = {slot: state[slot.book_key] for slot in slots if slot.scales in state}
    if all(torch.equal(book.cpu(), ops.code_book(slot.book)) for slot, book in books.items()):
        books = {}

    def moments(slot: Any, holder: dict[str, Any]) -> Any:
        parts = holder[slot.values], state[slot.scales]
        return zip(*parts, strict=True) if slot.stack else [parts]

    for slot, book in books.items():
        decoded = [
            ops.blockwise_dequantize(*pair, block_size=block_size, custom_book=book)
            for pair in moments(slot, state)
        ]
        working[slot.values] = torch.stack(decoded) if slot.stack else decoded[0]
        del working[slot.scales]

    engine.param_groups, engine.state[leaf] = [group], working
    limits = [(leaf, config)] if engines.limits_afterwards(name, config) else []
    engines.step_with_limits(engine, limits)

    for slot, book in books.items():
        for (codes, scales), (values, _) in zip(
            moments(slot, state), moments(slot, working), strict=True
        ):
            encoded = ops.blockwise_quantize(values, block_size=block_size, custom_book=book)
            codes.copy_(encoded.codes)
            scales.copy_(encoded.scales)
            if slot.book == "unsigned":  # a positive second moment never takes the code for 0
                codes[(values > 0) & (book[codes.long()] <= 0)] = int((book <= 0).sum())
    state.update({**engine.state[leaf], **state, "step": taken + 1})  # with any state it added


def _update_from_arguments(name: str, arguments: dict[str, Any]) -> None:
    betas = arguments["beta1"], arguments["beta2"], arguments["beta3"]
    if name in ("momentum", "lars", "rmsprop"):  # the peer's kernels read only the first
        betas = betas[0], 0.0, 0.0
    config = {**arguments, "betas": betas if name == "ademamix" else betas[:2]}
    keys = "state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2"
    state = {key: arguments[key] for key in keys if arguments.get(key) is not None}
    grad, scale = arguments["g"], arguments["gnorm_scale"]
    state["step"] = arguments["step"] - 1
    update(name, config, arguments["p"], grad if scale == 1 else grad * scale, state)


def optimizer_update_32bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    beta1: float,
    eps: float,
    step: int,
    lr: float,
    state2: Tensor | None = None,
    beta2: float = 0.0,
    beta3: float = 0.0,
    alpha: float = 0.0,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    unorm_vec: Tensor | None = None,
    max_unorm: float = 0.0,
    skip_zeros: bool = False,
) -> None:
    """Step number `step`, from 1, on p and float32 state. `unorm_vec` is scratch."""
    _update_from_arguments(optimizer_name, locals())


def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float = 0.0,
    gnorm_scale: float = 1.0,
    skip_zeros: bool = False,
) -> None:
    """Step number `step`, from 1, on p and 8-bit state."""
    _update_from_arguments(optimizer_name, locals())
