"""The forward passes of a fused block, decoder and language model.

Each takes the module and transformers' own forward pass, to which it leaves what it can't fuse.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from quaver.hf._fusing.block import run_block
from quaver.hf._fusing.decoding import run_whole
from quaver.hf._fusing.devices import check_device
from quaver.hf._fusing.loss import (
    LazyLogits,
    chunked_loss,
    counted_targets,
    read_head,
    start_reading_targets,
)
from quaver.hf._fusing.operands import NotFusedError, check_modes, check_tensor
from quaver.hf._fusing.shared import CACHE_KEYWORDS, Pass

Forward = Callable[..., Any]

LAST_REASON = "_why_not_fused"  # a module's attribute: of its last call, and "" if that was fused
KEEPS_LOSS = "_keeps_ordinary_loss"

_PASS = "quaver_pass"
_is_compiling = torch.compiler.is_compiling
_signature = functools.cache(inspect.signature)


def block_forward(block: nn.Module, ordinary: Forward, /, *arguments: Any, **keywords: Any) -> Any:
    shared = keywords.pop(_PASS, None)
    if _is_compiling():
        block.__dict__[LAST_REASON] = "torch.compile traces it"
        return ordinary(block, *arguments, **keywords)
    try:
        if shared is None or len(arguments) != 1:
            raise NotFusedError("it wasn't called by its own model's forward pass")
        y = run_block(block, arguments[0], shared, keywords)
    except NotFusedError as error:
        block.__dict__[LAST_REASON] = str(error)
    else:
        block.__dict__[LAST_REASON] = ""
        return y
    return ordinary(block, *arguments, **keywords)


def decoder_forward(decoder: Any, ordinary: Forward, /, *arguments: Any, **keywords: Any) -> Any:
    if not _is_compiling():
        shared = Pass(decoder, keywords)
        if not arguments and (output := run_whole(decoder, keywords, shared)) is not None:
            return output
        keywords[_PASS] = shared
    return ordinary(decoder, *arguments, **keywords)


def language_model_forward(
    model: Any, ordinary: Forward, /, *arguments: Any, **keywords: Any
) -> Any:
    if _is_compiling() or (len(arguments) < 2 and keywords.get("labels") is None):
        return ordinary(model, *arguments, **keywords)
    if arguments:
        given = _signature(ordinary).bind(model, *arguments, **keywords).arguments
        keywords = {**given.pop("kwargs", {}), **given}
        del keywords["self"]
    if isinstance(labels := keywords.get("labels"), Tensor):
        try:
            check_device(labels)
            if _makes_unasked_cache(keywords):
                keywords["use_cache"] = False
            _check_call(model, keywords)
        except NotFusedError as error:
            vars(model)[LAST_REASON] = str(error)
        else:
            return _with_chunked_loss(model, **keywords)
    return ordinary(model, **keywords)


def _makes_unasked_cache(keywords: dict[str, Any]) -> bool:
    """Whether a training call would fill a cache only by default, which keeps blocks from fusing.

    With a cache, transformers doesn't take position_ids for packed sequences. So there it stays.
    """
    is_unasked = all(keywords.get(name) is None for name in ("use_cache", *CACHE_KEYWORDS))
    may_be_packed = (
        keywords.get("position_ids") is not None and keywords.get("attention_mask") is None
    )
    return torch.is_grad_enabled() and is_unasked and not may_be_packed


def check_loss(model: Any, with_grad: bool) -> None:
    if vars(model).get(KEEPS_LOSS):
        raise NotFusedError("fuse_ was given loss=False")
    read_head(model, with_grad)


def _check_call(model: Any, keywords: dict[str, Any]) -> None:
    with_grad = torch.is_grad_enabled()
    check_modes()
    check_loss(model, with_grad)
    kept = keywords.get("logits_to_keep", 0)
    if isinstance(kept, Tensor) or kept:
        raise NotFusedError("the call has logits_to_keep")
    if not with_grad and vars(model.lm_head).get("_is_fsdp_managed_module"):
        raise NotFusedError("FSDP may shard the head again before an evaluation reads its logits")


def _with_chunked_loss(
    model: Any,
    /,
    labels: Tensor,
    logits_to_keep: int = 0,
    return_dict: bool | None = None,
    **keywords: Any,
) -> Any:
    read_targets = start_reading_targets(labels, keywords)
    outputs = dict(model.model(**keywords, return_dict=True))
    hidden = outputs.pop("last_hidden_state")
    try:
        check_tensor(hidden, "the head's input")
        head, targets = read_head(model, torch.is_grad_enabled()), read_targets()
        check_device(head.values())
        if hidden.shape[:-1].numel() != targets.numel():
            raise NotFusedError("the labels don't fit the input")
        counted = counted_targets(model, targets, keywords)
    except NotFusedError as error:
        vars(model)[LAST_REASON] = str(error)
        logits = model.lm_head(hidden)
        loss = model.loss_function(logits, labels, model.config.vocab_size, **keywords)
    else:
        vars(model)[LAST_REASON] = ""
        hidden = hidden.to(head.values().device)  # as accelerate's wrapper of the head would
        loss = chunked_loss(hidden, head, counted, keywords.get("num_items_in_batch"))
        logits = LazyLogits.apply(hidden, model.lm_head, head)
    result = CausalLMOutputWithPast(loss=loss, logits=logits, **outputs)
    as_dict = model.config.return_dict if return_dict is None else return_dict
    return result if as_dict else result.to_tuple()
