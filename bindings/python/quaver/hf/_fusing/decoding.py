"""On a GPU, a decoding step replays a recorded graph, and is checked while the GPU works.

Launching a block's kernels takes the host longer than the GPU needs to run them. So a block replays
a graph of itself and those after it (`run_ahead`). Each of those takes its output from the graph if
it finds that it was run rightly (`take`), or else runs on its own. Once one graph has all the
blocks, a plain step skips the decoder's own forward pass too (`run_whole`).
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from quaver.hf._fusing.caches import Cache, Rows
from quaver.hf._fusing.devices import check_device, start_download
from quaver.hf._fusing.operands import Block, NotFusedError
from quaver.hf._fusing.recorded_step import Step, may_record, record
from quaver.hf._fusing.sequences import Sequences, after_padding, read_mask
from quaver.hf._fusing.shared import CACHE_KEYWORDS, Layout, Pass
from quaver.torch._modes import autocast

_CACHE_FIELD = next(each for each in CACHE_KEYWORDS if hasattr(BaseModelOutputWithPast, each))
_INPUTS = frozenset(("input_ids", "inputs_embeds", "attention_mask", "position_ids", _CACHE_FIELD))
_PLAIN_OPTIONS = {
    "use_cache": True,
    "return_dict": True,
    "output_hidden_states": False,
    "output_attentions": False,
}

# By cache, and by the number of the first block. So they are freed with the cache.
_steps: weakref.WeakKeyDictionary[Any, dict[int, Step]] = weakref.WeakKeyDictionary()


class _Ahead(NamedTuple):
    """A replay, and how many of its blocks have taken their outputs."""

    step: Step
    cache: Cache
    outputs: tuple[Tensor, ...]
    taken: int


def run_ahead(
    module: nn.Module,
    block: Block,
    x: Tensor,
    positions: Tensor,
    rows: Rows,
    layout: Layout,
    cache: Cache,
    shared: Pass,
) -> Tensor | None:
    """For one new token in each row of the batch. None if the block has to run on its own."""
    if torch.is_grad_enabled() or not may_record(module, block, x, shared):
        return None
    steps = _steps.setdefault(cache.given, {})
    step = steps.pop(block.number, None)
    if step and not (
        step.has_recorded(0, shared) and step.is_safe(x, rows, layout.next_place, cache, shared)
    ):
        step = None  # its memory can serve the next one
    step = step or record(block, x, rows, layout, cache, shared)
    if not step:
        return None
    steps[block.number] = step
    step.replay(x, positions, layout, shared)
    length, past = cache.lengths(block.number)
    hidden = layout.sequences.table[:, 2]
    step.padding = np.where(hidden > 0, hidden + length - past, 0)
    outputs = step.outputs.clone().unbind()
    shared.ahead = _Ahead(step, cache, outputs, 1)
    return outputs[0]


def take(module: nn.Module, x: Tensor, shared: Pass) -> Tensor | None:
    """The output of the block after the last one, if the replay has it right."""
    (step, cache, outputs, index), shared.ahead = shared.ahead, None
    is_next = x is outputs[index - 1] and module is shared.blocks.get(str(step.first + index))
    if not (is_next and step.has_recorded(index, shared)):
        _steps[cache.given].pop(step.first, None)
        return None
    cache.fill_free_place(step.first + index)
    if index + 1 < step.count:
        shared.ahead = _Ahead(step, cache, outputs, index + 1)
    y: Tensor = outputs[index]
    return y


def _is_plain(decoder: Any, keywords: dict[str, Any]) -> bool:
    """Whether transformers' forward pass would only embed, run the blocks and norm."""
    config, rope_type = vars(decoder.config), decoder.rotary_emb.rope_type
    return (
        all(keywords[key] is None for key in keywords.keys() - _INPUTS - _PLAIN_OPTIONS.keys())
        and all(
            (config.get(key, plain) if keywords.get(key) is None else keywords[key]) is plain
            for key, plain in _PLAIN_OPTIONS.items()
        )
        and (keywords.get("input_ids") is None) != (keywords.get("inputs_embeds") is None)
        and not ("dynamic" in rope_type or rope_type == "longrope")
        and config.get("num_hidden_layers") == len(decoder.layers)
    )


def _start_checking(
    mask: Any, expected: Sequences, x: Tensor, lengths: tuple[int, int], window: int
) -> Callable[[], bool]:
    """The result says whether the decoder's own mask, which may mark only the padding, has that
    table. Raises NotFusedError if this could depend on a rule of the family."""
    (length, past), padding = lengths, expected.table[:, 2, None]
    if type(mask) is Tensor and mask.ndim == 4:
        fetch = start_download(mask)
        return lambda: np.array_equal(read_mask(fetch(), x, past, window).table, expected.table)
    if 0 < window <= past:
        raise NotFusedError("the cache holds keys outside the window")
    if mask is None:
        return lambda: not padding.any()
    if type(mask) is not Tensor or mask.shape != (x.shape[0], length + 1):
        raise NotFusedError("the mask isn't [batch, tokens]")
    fetch = start_download(mask)
    return lambda: np.array_equal(
        fetch().bool().numpy()[:, length - past :], np.arange(past + 1) >= padding
    )


def _run_blocks(
    step: Step, x: Tensor, keywords: dict[str, Any], cache: Cache, shared: Pass
) -> bool:
    """Expects the last step's padding, so that nothing waits for the mask."""
    free = cache.free_place(0)
    if not free or not step.is_safe(x, *free, cache, shared):
        return False
    length, past = cache.lengths(0)
    positions, mask = keywords.get("position_ids"), keywords.get("attention_mask")
    if positions is None:
        positions = torch.full((1, 1), length, device="cpu")
    if not (isinstance(positions, Tensor) and positions.ndim == 2) or positions.is_floating_point():
        return False
    if type(mask) is dict and shared.layer_types:
        mask = mask.get(shared.layer_types[0], mask)
    expected = after_padding(np.clip(step.padding - (length - past), 0, past), past + 1)
    is_as_expected = _start_checking(mask, expected, x, (length, past), step.window)
    places = free[0][0].shape[0] // x.shape[0]
    step.replay(x, positions, Layout(expected, x, past, free[1] - past, places), shared)
    del _steps[cache.given][0]  # if this replay was in vain, the next one would be too
    if not (is_as_expected() and all(step.has_recorded(n, shared) for n in range(step.count))):
        return False
    _steps[cache.given][0] = step
    return True


def run_whole(decoder: Any, keywords: dict[str, Any], shared: Pass) -> Any:
    """The decoder's output, or None. `keywords` may get the embeddings in place of the ids."""
    given = keywords.get(_CACHE_FIELD)
    if given is None or shared.refusal or torch.is_grad_enabled():
        return None
    try:
        cache: Any = shared.cache(keywords)
        step = _steps.get(given, {}).get(0)
        if not step or step.count != len(shared.blocks) or not _is_plain(decoder, keywords):
            return None
        if (ids := keywords.pop("input_ids", None)) is not None:
            keywords["inputs_embeds"] = decoder.embed_tokens(ids)
        (x,) = autocast(keywords["inputs_embeds"])
        check_device(x)
        if type(x) is not Tensor or not _run_blocks(step, x, keywords, cache, shared):
            return None
    except NotFusedError:
        return None
    for number in range(step.count):
        cache.fill_free_place(number)
    hidden = decoder.norm(step.outputs[-1].clone())
    return BaseModelOutputWithPast(last_hidden_state=hidden, **{_CACHE_FIELD: given})
