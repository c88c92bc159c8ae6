"""`fuse_` on Llama-3-8B's shapes against bf16 and bitsandbytes' NF4: LoRA steps, and `generate`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import quaver.hf
from bench import lora, peers
from bench.case import OURS, Case, Result, Row, Settings, cost, speedup
from bench.linear import sharing_weights
from bench.suites.cpu_fine_tune import RATE, generating
from bench.suites.gpu_model import NEW_TOKENS, PROMPT, SIZES, Size, random_llama
from bench.timing import Contender, relative_error, time_in_turns

RANK = 16
BATCH = (4, 512)
STEP_SIZE = Size(SIZES["8B"].width, SIZES["8B"].hidden, layers=8, tied=False)
GRADIENT_ERROR_LIMIT = 0.5  # a random network amplifies rounding in both passes
FUSED_ERROR_RATIO = 1.1  # of the logits' error, to that of the same weights without `fuse_`


def _compiled(model: Any) -> Any:
    for block in model.model.layers:
        block.compile()
    return model


def _in_bitsandbytes_nf4(nested: bool, model: Any) -> Any:
    """As transformers loads it."""
    for name, layer in list(model.model.named_modules()):
        if type(layer) is torch.nn.Linear:
            model.model.set_submodule(name, peers.bitsandbytes_nf4_linear(layer.weight, nested))
    model.is_loaded_in_4bit = True  # by which PEFT chooses its layer
    return model


class _Steps:
    """Trainers of copies of one model, on one batch."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._floating = settings, random_llama(settings, STEP_SIZE)
        shape = [settings.size(each) for each in BATCH]
        self._ids = torch.randint(self._floating.config.vocab_size, shape, device=settings.device)
        self._peaks, self._gradients = dict[str, Result](), dict[str, torch.Tensor]()

    def enter(self, name: str, change: Callable[[Any], Any]) -> lora.TorchTrainer:
        """Also takes its peak memory, as if it ran alone."""
        ids = self._ids
        others = torch.cuda.memory_allocated() if ids.is_cuda else 0
        model = lora.add_adapters(change(copy.deepcopy(self._floating)), RANK, spread=0.01)
        trainer = lora.TorchTrainer(model, in_8_bits=name == OURS)
        self._gradients[name] = trainer.gradients(ids)
        trainer.step(ids, RATE)
        if ids.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            trainer.step(ids, RATE)
            self._peaks[name] = Result(name, [torch.cuda.max_memory_allocated() - others])
        return trainer

    def compare(self, trainers: dict[str, lora.TorchTrainer], baseline: str) -> Iterator[Row]:
        lora.check_fused(trainers[OURS].model)
        contenders = {
            name: Contender(
                partial(trainer.step, self._ids, RATE),
                relative_error(self._gradients[name], self._gradients[baseline]),
            )
            for name, trainer in trainers.items()
        }
        ours, *others = time_in_turns(self._settings, contenders, turn=0.05).values()
        for other in others:
            yield speedup(f"over {other.name}", ours, other).checked(GRADIENT_ERROR_LIMIT)
        if self._peaks:
            yield cost("peak memory", self._peaks[OURS], self._peaks[baseline], "B")


def _step(settings: Settings) -> Iterator[Row]:
    steps, lineup = _Steps(settings), peers.Lineup(settings)
    trainers = {
        OURS: steps.enter(OURS, lora.fused),
        lora.PEFT: steps.enter(lora.PEFT, lambda model: model),
    }
    lineup.add(trainers, peers.COMPILE, partial(steps.enter, peers.COMPILE, _compiled))
    yield from steps.compare(trainers, lora.PEFT)
    yield from lineup.absences()


def _nf4_step(settings: Settings, nested: bool) -> Iterator[Row]:
    steps, lineup, peer = _Steps(settings), peers.Lineup(settings), peers.BITSANDBYTES
    trainers = {OURS: steps.enter(OURS, partial(lora.fused, format="nf4", nested=nested))}
    lineup.add(trainers, peer, partial(steps.enter, peer, partial(_in_bitsandbytes_nf4, nested)))
    if peer in trainers:
        yield from steps.compare(trainers, peer)
    yield from lineup.absences()


@torch.no_grad()
def _generate(settings: Settings) -> Iterator[Row]:
    floating = random_llama(settings, SIZES["8B"])
    ids = torch.randint(floating.config.vocab_size, (1, PROMPT), device=settings.device)
    wanted, count = floating(ids).logits, 2 if settings.smoke else NEW_TOKENS
    ours = lora.quantized(sharing_weights(floating))
    unfused_error = relative_error(ours(ids).logits, wanted)
    models = {OURS: quaver.hf.fuse_(ours), "bf16": floating}
    contenders = {name: generating(model, ids, count, wanted) for name, model in models.items()}
    times = time_in_turns(settings, contenders)
    lora.check_fused(models[OURS])
    yield speedup("", times[OURS], times["bf16"]).checked(FUSED_ERROR_RATIO * unfused_error)


def cases(settings: Settings) -> Iterator[Case]:
    """Eight layers and the head with rank-16 adapters at 4x512 tokens; and all 32 layers."""
    yield Case("step", partial(_step, settings))
    yield Case("nf4-step", partial(_nf4_step, settings, False))
    yield Case("nested-nf4-step", partial(_nf4_step, settings, True))
    yield Case("generate", partial(_generate, settings))
