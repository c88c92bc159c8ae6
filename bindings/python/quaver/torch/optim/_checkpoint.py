"""Reading optimizer checkpoints, ours and bitsandbytes', into new state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from quaver.errors import CheckpointError
from quaver.torch._shards import local
from quaver.torch.optim._codes import decode, decode_by, encode, second_book, steps_read
from quaver.torch.optim._options import BETA_NAMES, Group, Run
from quaver.torch.optim._state import (
    TRUST_KEYS,
    Slot,
    State,
    completed,
    new_state,
    shapes_of,
    slots_of,
    step_book,
)

_BITSANDBYTES_LARS_LIMIT = 0.02  # of a step's norm, as a share of the parameter's
_NESTED_KEY = "__bnb_optimizer_quant_state__"
_UNRECORDED_BLOCK_SIZES = (256, 2048, 4096)
_BOOK_SIZE = 256
_STATE_KEYS = ("state1", "state2", "absmax1", "absmax2", "gnorm_vec")

Origin = Literal["quaver", "bitsandbytes", "torch"]


def flatten(saved: Mapping[str, Any]) -> State:
    """Undoes the nesting by which newer bitsandbytes hides its tensors from torch's casts."""
    flat = dict(saved)
    return {**flat.pop(_NESTED_KEY, {}), **flat}


def origin_of(group: Group, states: Sequence[State]) -> Origin:
    """Whose form a saved group has. The facade's is bitsandbytes'; any unknown one is torch's."""
    if "method" in group or {"optim_bits", "update_chunk_size"} <= group.keys():
        return "quaver"
    keys = {key for state in states for key in state} - {"step"}
    if keys:
        return "torch" if keys.isdisjoint(_STATE_KEYS) else "bitsandbytes"
    return "bitsandbytes" if "betas" in group and "amsgrad" not in group else "torch"


def infer_block_size(params: Sequence[Tensor], states: Sequence[State], default: int) -> int:
    """The block size that explains the number of every parameter's scales."""
    counts = [
        (param.numel(), state["absmax1"].shape[-1])
        for param, state in zip(params, states, strict=True)
        if isinstance(state.get("absmax1"), Tensor) and state["absmax1"].ndim
    ]
    for size in (default, *_UNRECORDED_BLOCK_SIZES):
        if all(-(-values // size) == blocks for values, blocks in counts):
            return size
    return default  # read_state names the tensor that doesn't fit it


def read_step(saved: State) -> int:
    step = saved.get("step")
    count = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not isinstance(count, int | float) or not 0 <= count < 2**31 or count != int(count):
        raise CheckpointError(f"step is {step!r}; it must be a count")
    return int(count)


def read_state(saved: State, param: Tensor, run: Run, book_on: Callable[..., Tensor]) -> State:
    """Checked copies of this rank's saved state of a parameter, placed as the group says."""
    slots, shapes = slots_of(saved, run.options), shapes_of(param, run, saved)
    if "state2" in saved and "state2" not in shapes:
        raise CheckpointError(f"it has a state2, which {run.options['method']} doesn't keep")
    if "trust" not in saved and all(key in saved for key in TRUST_KEYS):
        saved = {**saved, "trust": torch.tensor([float(saved[key]) for key in TRUST_KEYS]).float()}

    tensors = {"step": torch.tensor(read_step(saved), device="cpu")}
    for slot in slots:
        tensors |= _read_slot(saved, slot, shapes, run.group["block_size"])
    for key in shapes.keys() & saved.keys() & {"trust", "gnorm_vec"}:
        tensors[key] = checked_tensor(saved, key, *shapes[key])
    state = {k: new_state(k, *shapes[k], param, run).copy_(each) for k, each in tensors.items()}
    for slot in slots:
        if slot.book == "unsigned" and slot.scales in state:
            state[slot.book_key] = second_book(state[slot.scales]).to(state[slot.values].device)
    return completed(state, param, run, book_on)


def checked_tensor(saved: State, key: str, shape: tuple[int, ...], *dtypes: torch.dtype) -> Tensor:
    tensor = saved.get(key)
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        raise CheckpointError(f"{key} is missing")
    if tensor.shape != shape:
        raise CheckpointError(f"{key} has shape {tuple(tensor.shape)}; it must be {shape}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise CheckpointError(f"{key} is {tensor.dtype}; it must be {wanted}")
    return tensor.detach()


def checked_sign(values: Tensor, key: str, slot: Slot) -> Tensor:
    if slot.book == "unsigned" and (values < 0).any():
        raise CheckpointError(f"{key} is negative, so it is no second moment")
    return values


def saved_book(saved: State, slot: Slot) -> Tensor:
    book = saved.get(slot.book_key)
    if isinstance(book, Tensor) and book.ndim == 1:  # some versions built one that was too long
        book = book[:_BOOK_SIZE]
    book = checked_tensor({slot.book_key: book}, slot.book_key, (_BOOK_SIZE,), torch.float32).cpu()
    # A restart that zeroes every tensor of the state zeroes its books, which steps do without.
    return book if book.any() else step_book(slot.book)


def _read_slot(saved: State, slot: Slot, shapes: Mapping[str, Any], block_size: int) -> State:
    values = checked_tensor(saved, slot.values, *shapes[slot.values])
    if values.dtype == torch.float32:
        if slot.scales in saved:
            raise CheckpointError(f"{slot.values} has scales but is float: its codes were cast")
        return {slot.values: checked_sign(values, slot.values, slot)}

    whole_tensor_scale = slot.scales.replace("absmax", "max")
    if slot.scales not in saved and whole_tensor_scale in saved:
        scale = checked_tensor(saved, whole_tensor_scale, (1,), torch.float32)
        saved = {**saved, slot.scales: scale.expand(shapes[slot.scales][0])}
    scales = checked_tensor(saved, slot.scales, *shapes[slot.scales])

    book = saved_book(saved, slot)
    if not steps_read(book, slot.book):
        decoded = decode_by(book, values.cpu(), scales.cpu(), block_size)
        values, scales = encode(checked_sign(decoded, slot.values, slot), slot, block_size)
    return {slot.values: values, slot.scales: scales}


def with_torchs_keys(saved: Group, method: str, states: Sequence[State]) -> Group:
    """A saved group whose keys may be bitsandbytes', with those that Quaver's own classes have."""
    if method == "adam":  # bitsandbytes' Adam always decouples
        return {"decoupled_weight_decay": True, **saved}
    if method not in (*BETA_NAMES, "lars") or "betas" not in saved:
        return saved
    group = dict(saved)
    group.update(zip(BETA_NAMES.get(method, ["momentum"]), group.pop("betas"), strict=False))
    # bitsandbytes ignores these two. The facade doesn't, and saves `nesterov` or a state2.
    if method == "sgd" and "nesterov" not in saved:
        group["dampening"] = 0.0
    if method == "rmsprop" and not any("state2" in state for state in states):
        group["momentum"] = 0.0
    return group


def convert_from_bitsandbytes(state: State, param: Tensor, run: Run) -> None:
    """Rewrites the moments that mean something else there."""
    block_size = run.group["block_size"]
    for slot in slots_of(state, run.options):
        # It gives a block of equal negative values code 0 throughout, which a step reads as zeros.
        # It makes no negative scale.
        if slot.book == "signed" and slot.scales in state and (state[slot.scales] >= 0).all():
            codes, scales = state[slot.values], state[slot.scales]
            flat = codes[..., None].flatten(len(slot.stack))
            blocks = pad(flat, (0, -flat.shape[-1] % block_size)).view(*scales.shape, block_size)
            if (scales[blocks.amax(-1) == 0] > 0).any():
                values = decode_by(state[slot.book_key], codes, scales, block_size)
                for held, new in zip(
                    (codes, scales), encode(values, slot, block_size), strict=True
                ):
                    held.copy_(new)
    if run.options["method"] == "lars":  # it sums bare gradients; our momentum is the step itself
        (slot,) = slots_of(state, run.options)
        momentum = decode(state, slot, block_size) if "absmax1" in state else state["state1"]
        limit = _BITSANDBYTES_LARS_LIMIT * local(param).detach().float().norm().item()
        norm = momentum.norm().item()
        factor = float(run.group["lr"]) * (limit / norm if norm > limit else 1.0)
        state["absmax1" if "absmax1" in state else "state1"].mul_(factor)
