"""Whole Llama models with random weights: quaver.Model against transformers in bf16."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import quaver
from bench.case import OURS, Case, Row, Settings, speedup
from bench.timing import Contender, relative_error, replayed, time_in_turns

BASELINE = "transformers"
ERROR_LIMIT = 0.25  # a random network amplifies each layer's rounding
PROMPT, NEW_TOKENS, LONG_PROMPT = 128, 64, 2048
ADAPTER_RANK = 16


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    hidden: int
    layers: int
    tied: bool


SIZES = {"8B": Size(4096, 14336, 32, False), "1B": Size(2048, 8192, 16, True)}


def random_llama(settings: Settings, size: Size) -> Any:
    """Frozen, in bf16."""
    import transformers

    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=settings.size(128256),
        hidden_size=settings.size(size.width),
        intermediate_size=settings.size(size.hidden),
        num_hidden_layers=2 if settings.smoke else size.layers,
        num_attention_heads=2 if settings.smoke else 32,
        num_key_value_heads=1 if settings.smoke else 8,
        max_position_embeddings=8192,
        tie_word_embeddings=size.tied,
    )
    with settings.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


@functools.lru_cache(maxsize=1)
def both_models(settings: Settings, size: Size) -> tuple[Any, quaver.Model, float]:
    """Both models, and the error of our logits."""
    theirs = random_llama(settings, size)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        ours = quaver.Model.load(folder, device=settings.device.type)
    ids = _random_ids(theirs, 1, 32)
    logits = torch.from_numpy(ours.logits(ids[0].tolist()))
    return theirs, ours, relative_error(logits, theirs(ids).logits[0].cpu())


def _random_ids(model: Any, sequences: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (sequences, length), device=model.device)


def _compare(settings: Settings, ours: Contender, theirs: Contender) -> list[Row]:
    results = time_in_turns(settings, {OURS: ours, BASELINE: theirs}, turn=0.05)
    return [speedup("", results[OURS], results[BASELINE]).checked(ERROR_LIMIT)]


def _decode(settings: Settings, size: Size, sequences: int) -> list[Row]:
    theirs, ours, error = both_models(settings, size)
    ids = _random_ids(theirs, sequences, PROMPT + NEW_TOKENS // 2)
    cache = theirs(ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values

    def step() -> torch.Tensor:
        logits: torch.Tensor = theirs(ids[:, -1:], past_key_values=cache, use_cache=True).logits
        cache.crop(-1)
        return logits

    # After the first call the prompts are in the cache, so a call is NEW_TOKENS steps.
    generate = partial(ours.generate, ids[:, :PROMPT].tolist(), NEW_TOKENS, stop=[])
    return _compare(settings, Contender(generate, error, NEW_TOKENS), replayed([step], step()))


def _decode_adapted(settings: Settings, size: Size) -> Iterator[Row]:
    """Only Quaver's model has the adapter, and a new one changes no output."""
    ours = both_models(settings, size)[1]
    ours.add_adapter(ADAPTER_RANK)
    try:
        yield from _decode(settings, size, 1)
    finally:
        ours.remove_adapter()


def _prompt(settings: Settings, size: Size) -> list[Row]:
    theirs, ours, error = both_models(settings, size)
    ids = _random_ids(theirs, 1, settings.size(LONG_PROMPT))
    rest = ids[0, 1:].tolist()
    first = itertools.cycle(range(ours.vocabulary))  # or the prompt would come from the cache
    return _compare(
        settings,
        Contender(lambda: ours.generate([next(first), *rest], 1, stop=[]), error),
        Contender(lambda: theirs(ids, use_cache=True, logits_to_keep=1).logits.argmax().item()),
    )


def cases(settings: Settings) -> Iterator[Case]:
    """Decoding against a step that is replayed from a CUDA graph, and a long prompt."""
    for label, size in SIZES.items():
        yield Case(f"{label}/decode", partial(_decode, settings, size, 1))
        yield Case(f"{label}/decode-32", partial(_decode, settings, size, 32))
        yield Case(f"{label}/decode-adapter", partial(_decode_adapted, settings, size))
        yield Case(f"{label}/prompt", partial(_prompt, settings, size))
