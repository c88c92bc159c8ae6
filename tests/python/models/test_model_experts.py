"""Mixtral and Qwen3-MoE, against transformers in f32."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import quaver
import quaver.torch as qt
from quaver import errors
from quaver.cli import main
from whole_models import IDS, build, edit_json, reference_logits, relative_error

MIXTRAL = dict(num_local_experts=11, intermediate_size=64)
QWEN = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=40)
CASES = {
    "mixtral": ("mixtral", MIXTRAL),
    "mixtral-window": ("mixtral", MIXTRAL | dict(sliding_window=7, num_experts_per_tok=1)),
    "qwen3_moe": ("qwen3_moe", QWEN | dict(head_dim=32, tie_word_embeddings=True)),
    "qwen3_moe-normalized": ("qwen3_moe", QWEN | dict(norm_topk_prob=True, mlp_only_layers=[0])),
    "qwen3_moe-window": (
        "qwen3_moe",
        QWEN | dict(use_sliding_window=True, sliding_window=7, decoder_sparse_step=2),
    ),
}


def load(folder, format="float"):
    return quaver.Model.load(folder, format, "cpu")


def transformers_logits(folder):
    kind = transformers.AutoModelForCausalLM
    return reference_logits(kind.from_pretrained(folder, device_map="cpu"))


@pytest.mark.parametrize("case", CASES)
def test_float_logits_and_tokens_are_transformers(case, tmp_path):
    family, options = CASES[case]
    reference = build(family, **options)
    reference.save_pretrained(tmp_path / "published", max_shard_size=500_000)
    model = load(tmp_path / "published")
    ids = IDS * 7  # several chunks
    assert model.architecture == family
    assert np.abs(model.logits(ids) - reference_logits(reference, ids)).max() <= 1e-4

    new, _ = model.generate([IDS, IDS[:5]], max_new_tokens=20, stop=[])
    scores = reference_logits(reference, IDS + new)[len(IDS) - 1 : -1]
    assert len(new) == 20 and (scores.max(1) - scores[range(20), new]).max() <= 2e-4

    reference.save_pretrained(tmp_path / "stacked", save_original_format=False)
    stacked = load(tmp_path / "stacked")
    assert np.array_equal(stacked.logits(IDS), model.logits(IDS))
    stacked.save(tmp_path / "saved")
    assert np.array_equal(
        *(transformers_logits(tmp_path / name) for name in ("saved", "published"))
    )


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_absent_keys_mean_what_they_do_in_transformers(family, tmp_path):
    sizes = dict(moe_intermediate_size=8) if family == "qwen3_moe" else dict(intermediate_size=8)
    build(family, **sizes, num_hidden_layers=1).save_pretrained(tmp_path)
    absent = "rope_parameters rms_norm_eps sliding_window num_experts num_local_experts head_dim"
    absent += " num_experts_per_tok norm_topk_prob decoder_sparse_step mlp_only_layers"
    edit_json(tmp_path / "config.json", remove=absent.split())
    assert np.abs(load(tmp_path).logits(IDS) - transformers_logits(tmp_path)).max() <= 1e-4


def typical_error(result, wanted):
    """Rounding sends a few tokens to other experts, so this takes the median row's."""
    return np.median([relative_error(*rows) for rows in zip(result, wanted, strict=True)])


@pytest.mark.parametrize("format", ["int8_rotated", "int8", "nf4", "fp4"])
def test_quantized_models_save_and_interchange(format, installed, tmp_path):
    reference = build("mixtral", **MIXTRAL)
    reference.save_pretrained(tmp_path / "float")
    model = load(tmp_path / "float", format)
    model.save(tmp_path / "saved")
    assert np.array_equal(load(tmp_path / "saved").logits(IDS), model.logits(IDS))

    qt.quantize_(reference, format=format).save_pretrained(tmp_path / "stacked")
    assert (
        main(["quantize", str(tmp_path / "float"), str(tmp_path / "cli"), "--format", format]) == 0
    )
    stacked = load(tmp_path / "stacked")
    assert stacked.format == format
    assert np.array_equal(load(tmp_path / "cli").logits(IDS), stacked.logits(IDS))
    assert typical_error(stacked.logits(IDS), reference_logits(reference)) < 0.05
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("saved", "cli"))
    keys = [key for key in theirs if "_moe." in key and "quant_state" not in key]
    assert len(keys) > 3 * 11 * 6 and all(torch.equal(ours[key], theirs[key]) for key in keys)
    if format != "int8":  # whose embedding bitsandbytes' layout can't hold
        assert typical_error(transformers_logits(tmp_path / "saved"), model.logits(IDS)) < 0.05


def test_what_it_cant_run_is_refused(tmp_path):
    build("qwen3_moe", **QWEN).save_pretrained(tmp_path)
    model = load(tmp_path)
    for train in model.add_adapter, lambda: model.loss([IDS]):
        with pytest.raises(errors.ArgumentError, match="has experts"):
            train()

    tensors, lost = (
        load_file(tmp_path / "model.safetensors"),
        "model.layers.2.mlp.experts.5.up_proj",
    )
    stack = {"model.layers.0.mlp.experts.down_proj": torch.zeros(6, 96, 40)}
    faults = {
        rf'no tensor "{lost}\.weight"': {k: v for k, v in tensors.items() if lost not in k},
        rf'{lost}\.weight" has shape': tensors | {f"{lost}.weight": torch.zeros(39, 96)},
        "beside stacked experts": tensors | stack,
    }
    for message, damaged in faults.items():
        save_file(damaged, tmp_path / "model.safetensors")
        with pytest.raises(errors.FormatError, match=message):
            load(tmp_path)
    edit_json(tmp_path / "config.json", num_experts_per_tok=7)
    with pytest.raises(errors.FormatError, match="num_experts_per_tok"):
        load(tmp_path)


@pytest.mark.parametrize("format", ["float", "int8_rotated", "int8", "nf4"])
@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe-normalized"])
def test_a_gpu_reads_and_generates_as_the_cpu_does(case, format, cuda, tmp_path):
    family, options = CASES[case]
    build(family, **options).half().save_pretrained(tmp_path)
    model, on_cpu = quaver.Model.load(tmp_path, format, "auto"), load(tmp_path, format)
    assert model.device.startswith("cuda")
    assert typical_error(model.logits(IDS * 7), on_cpu.logits(IDS * 7)) < 0.05

    # One recorded step makes all of these, each through other experts.
    new, _ = model.generate([IDS, IDS[:5]], max_new_tokens=20, stop=[])
    scores = model.logits(IDS + new)[len(IDS) - 1 : -1]
    assert np.mean(scores.argmax(1) == new) >= 0.8
    if format == "int8_rotated":
        assert np.array_equal(model.logits(IDS * 7)[:5], model.logits(IDS[:5]))
        assert model.generate(IDS, max_new_tokens=20, stop=[]) == new
