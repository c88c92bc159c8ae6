"""Tiny models with and without `fuse_`, for its tests on one process and on two."""

import copy

import peft
import torch

import quaver.hf
import quaver.torch as qt
from whole_models import IDS, build

FAMILIES = {
    "llama": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "mistral": dict(sliding_window=7),
    "qwen2": dict(use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": dict(head_dim=24),
}
TOKENS = torch.tensor([IDS[:16], IDS[16:32], IDS[32:]])


def base(family="llama", format=None, attention="sdpa", **options):
    sizes = dict(num_hidden_layers=2, intermediate_size=128)
    model = build(family, **sizes | FAMILIES[family] | options)
    model.set_attn_implementation(attention)
    model.requires_grad_(False)
    return qt.quantize_(model, format=format) if format else model


def adapted(model, **options):
    torch.manual_seed(1)
    options = dict(r=4, target_modules="all-linear", init_lora_weights=False) | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def pair(model, device="cpu"):
    """A fused copy, and the model."""
    return quaver.hf.fuse_(copy.deepcopy(model)).to(device), model.to(device)


def moved(inputs, device):
    return {key: each.to(device) if torch.is_tensor(each) else each for key, each in inputs.items()}


def gradients(model):
    found = [each.grad for each in model.parameters() if each.requires_grad]
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in found]
    model.zero_grad()
    return torch.cat([each.flatten().float().cpu() for each in whole])


def step(model, input_ids=TOKENS, **inputs):
    """The loss and the gradients."""
    inputs = {"input_ids": input_ids, "labels": input_ids} | inputs
    loss = model(**moved(inputs, next(model.parameters()).device)).loss
    loss.backward()
    return loss.detach(), gradients(model)


@torch.no_grad()
def assert_close(found, wanted, limit=2e-4):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.dtype == theirs.dtype and ours.shape == theirs.shape
        ours, theirs = ours.float().cpu(), theirs.float().cpu()
        assert torch.dist(ours, theirs) <= limit * theirs.norm()


def assert_fused(model):
    report = quaver.hf.fusion_report(model)
    blocks = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    assert len(report.fused) == len(blocks) + 1 and not report.ordinary, str(report)
    assert all(vars(each)["_why_not_fused"] == "" for each in blocks)  # they were really called
