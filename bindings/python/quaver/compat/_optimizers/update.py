"""One parameter's step, on state that the caller holds."""

import threading
from typing import Any

import torch
from torch import Tensor

from quaver.compat._optimizers import engine as engines
from quaver.compat._optimizers.manager import Config
from quaver.torch import functional as ops
from quaver.torch.optim._checkpoint import infer_block_size
from quaver.torch.optim._codes import decode_by, steps_read
from quaver.torch.optim._state import Slot, State, slots_of, step_book
from quaver.torch.optim._step import Stepper

_per_thread = threading.local()


def update(
    stepper: Stepper,
    name: str,
    config: Config,
    param: Tensor,
    grad: Tensor,
    state: State,
    position: int = 0,
    keeps_books: bool = False,
) -> None:
    """Takes the step after the `state["step"]` taken, and counts it.

    The state may have any block size and code books: those that aren't the method's own are
    decoded for the step. Unless it `keeps_books`, the unsigned book gives way to the wide one.
    """
    leaf = param.detach()
    leaf.grad = grad.to(leaf.dtype)
    block_size = infer_block_size([param], [state], config.get("block_size", 256))
    run = engines.run_from(name, {**config, "block_size": block_size}, [leaf])
    taken = int(state["step"])
    working = {**state, "step": torch.tensor(taken, dtype=torch.int32, device=param.device)}
    slots = slots_of(state, run.options)
    books = {slot: state[slot.book_key] for slot in slots if slot.scales in state}
    if all(steps_read(book, slot.book) for slot, book in books.items()):
        for slot, book in books.items():
            if slot.book == "unsigned" and book[-1] > 0:
                run.group["unsigned_second"] = keeps_books
                working[slot.book_key] = book if keeps_books else step_book(slot.book, book.device)
        books = {}

    for slot, book in books.items():
        values = decode_by(book, state[slot.values], working.pop(slot.scales), block_size)
        working[slot.values] = values.clamp_(min=0) if slot.book == "unsigned" else values
    states = {leaf: working}
    engines.step(stepper, [run], states, {}, position)
    for slot, book in books.items():
        _encode_by(book, working[slot.values], state, slot, block_size)
    decoded = {slot.values for slot in books}
    state.update({k: v for k, v in states[leaf].items() if k not in decoded}, step=taken + 1)


def _encode_by(book: Tensor, values: Tensor, state: State, slot: Slot, block_size: int) -> None:
    held = values, state[slot.values], state[slot.scales]
    for row, codes, scales in zip(*held, strict=True) if slot.stack else [held]:
        nearest = ops.blockwise_quantize(row, block_size=block_size, custom_book=book)
        codes.copy_(nearest.codes)
        scales.copy_(nearest.scales)
        if slot.book == "unsigned":  # a positive second moment never takes the code for 0
            codes.copy_(torch.where(row > 0, codes.clamp(min=int((book <= 0).sum())), codes))


def _update_from_arguments(name: str, arguments: dict[str, Any]) -> None:
    betas = arguments["beta1"], arguments["beta2"], arguments["beta3"]
    if name in ("momentum", "lars", "rmsprop"):  # bitsandbytes' kernels read only the first
        betas = betas[0], 0.0, 0.0
    config = {**arguments, "betas": betas if name == "ademamix" else betas[:2]}
    keys = "state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2"
    state = {key: arguments[key] for key in keys if arguments.get(key) is not None}
    grad, scale = arguments["g"], arguments["gnorm_scale"]
    state["step"] = arguments["step"] - 1
    if not hasattr(_per_thread, "stepper"):  # kept, to hear later of a GPU's NaN gradients
        _per_thread.stepper = Stepper()
    grad = grad if scale == 1 else grad * scale
    update(_per_thread.stepper, name, config, arguments["p"], grad, state, keeps_books=True)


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
