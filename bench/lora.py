"""One LoRA training step behind one interface: PEFT as it is, with `fuse_`, and quaver.Model."""

from __future__ import annotations

import tempfile
import warnings
from typing import Any

import torch

import quaver
import quaver.hf
import quaver.torch as qt
from bench.case import UnavailableError

PEFT, FUSED, MODEL = "PEFT", "fuse_", "Model"


def add_adapters(model: Any, rank: int, spread: float = 0) -> Any:
    """The same for every model, on all the blocks' layers. Unless B has a spread, A's first
    gradients are zero."""
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    model = peft.get_peft_model(model, config).train()
    generator = torch.Generator(model.device).manual_seed(0)
    for name, each in model.named_parameters():
        if each.requires_grad:  # A as PEFT draws it
            bound = each.shape[1] ** -0.5 if "lora_A" in name else spread
            drawn = torch.rand(each.shape, generator=generator, device=each.device)
            each.data.copy_((2 * drawn - 1) * bound)
    return model


def quantized(model: Any, format: quaver.Format = "int8_rotated", nested: bool = False) -> Any:
    """`int8_rotated` includes the head. In 4 bits it stays float, as under bitsandbytes."""
    return qt.quantize_(model, format=format, nested=nested, include_head=format == "int8_rotated")


def fused(model: Any, format: quaver.Format = "int8_rotated", nested: bool = False) -> Any:
    quaver.hf.fuse_(quantized(model, format, nested))
    check_fused(model)
    return model


def check_fused(model: Any) -> None:
    for name, reason in quaver.hf.fusion_report(model).ordinary.items():
        raise UnavailableError(f"{name} isn't fused: {reason}")


def _joined(gradients: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([gradients[name].flatten().float().cpu() for name in sorted(gradients)])


class TorchTrainer:
    """With torch's AdamW, or with Quaver's in 8 bits."""

    def __init__(self, model: Any, in_8_bits: bool) -> None:
        self.model = model
        self._adapters = {
            name.replace(".default", ""): each
            for name, each in model.named_parameters()
            if each.requires_grad
        }
        adapters = list(self._adapters.values())
        self._optimizer: torch.optim.Optimizer = (
            qt.optim.AdamW8bit(adapters, weight_decay=0)
            if in_8_bits
            else torch.optim.AdamW(adapters, weight_decay=0, fused=True)
        )

    def _loss(self, ids: torch.Tensor) -> Any:
        ids = ids.to(self.model.device)
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            return self.model(ids, labels=ids, use_cache=False).loss

    @torch.no_grad()
    def loss(self, ids: torch.Tensor) -> float:
        return float(self._loss(ids))

    def gradients(self, ids: torch.Tensor) -> torch.Tensor:
        found = torch.autograd.grad(self._loss(ids), list(self._adapters.values()))
        return _joined(dict(zip(self._adapters, found, strict=True)))

    def step(self, ids: torch.Tensor, lr: float) -> None:
        self._loss(ids).backward()
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()


class ModelTrainer:
    """quaver.Model, from the adapters of a PEFT model."""

    def __init__(self, name: str, adapted: Any) -> None:
        self._context = quaver.Context("cpu", threads=torch.get_num_threads())
        with self._context, tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT's, where it can't ask the Hub for the config
            adapted.save_pretrained(folder, save_embedding_layers=False)
            self._model = quaver.Model.load(name, device="cpu")
            self._model.load_adapter(folder)
            self._optimizer = quaver.Optimizer(self._model.parameters(), "adam", weight_decay=0)

    def loss(self, ids: torch.Tensor) -> float:
        with self._context:
            return self._model.loss(ids.tolist())

    def gradients(self, ids: torch.Tensor) -> torch.Tensor:
        with self._context:
            found = map(torch.utils.dlpack.from_dlpack, self._model.loss_with_grad(ids.tolist())[1])
            return _joined(dict(zip(self._model.named_parameters(), found, strict=True)))

    def step(self, ids: torch.Tensor, lr: float) -> None:
        with self._context:
            self._optimizer.options["lr"] = lr
            self._optimizer.step(self._model.loss_with_grad(ids.tolist())[1])


Trainer = TorchTrainer | ModelTrainer


def make_trainer(kind: str, name: str, floating: Any, rank: int, spread: float = 0) -> Trainer:
    """Of the pretrained model `name`, which `floating` is. That is changed."""
    adapted = add_adapters(fused(floating) if kind == FUSED else floating, rank, spread)
    return ModelTrainer(name, adapted) if kind == MODEL else TorchTrainer(adapted, kind == FUSED)
