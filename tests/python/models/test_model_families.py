"""Every family and option of a decoder, against transformers in f32."""

import numpy as np
import pytest
import torch
import transformers

import quaver
from whole_models import IDS, build, edit_json, reference_logits, relative_error

LLAMA3 = dict(low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128)
WINDOW = dict(use_sliding_window=True, sliding_window=7)
TYPES = ["sliding_attention", "full_attention", "sliding_attention"]


def rope(**keys):
    return dict(rope_parameters=dict(rope_theta=500.0, **keys))


CASES = {
    "llama": ("llama", {}),
    "smollm2": ("llama", dict(tie_word_embeddings=True, rms_norm_eps=1e-2, **rope())),
    "llama-biases": ("llama", dict(attention_bias=True, mlp_bias=True, num_key_value_heads=6)),
    "llama-head-dim": ("llama", dict(head_dim=24, num_key_value_heads=1)),
    "linear": ("llama", rope(rope_type="linear", factor=3.0)),
    "dynamic": ("llama", rope(rope_type="dynamic", factor=3.0)),
    "llama3": ("llama", rope(rope_type="llama3", factor=8.0, **LLAMA3)),
    "yarn": ("qwen2", rope(**YARN)),
    "yarn-betas": ("llama", rope(**YARN, beta_fast=8.0, beta_slow=2.0, truncate=False)),
    "yarn-mscale": ("llama", rope(**YARN, mscale=2.0, mscale_all_dim=0.5)),
    "yarn-gain": ("qwen3", rope(**YARN, attention_factor=1.3)),
    "mistral": ("mistral", dict(sliding_window=None)),
    "mistral-window": ("mistral", dict(sliding_window=7)),
    "qwen2": ("qwen2", dict(sliding_window=7, max_window_layers=0)),
    "qwen2-window": ("qwen2", dict(**WINDOW, max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=32, tie_word_embeddings=True)),
    "qwen3-window": ("qwen3", dict(**WINDOW, layer_types=TYPES, attention_bias=True)),
}


@pytest.mark.parametrize("case", CASES)
def test_float_logits_and_tokens_are_transformers(case, device, tmp_path):
    family, options = CASES[case]
    reference = build(family, **options)
    reference.save_pretrained(tmp_path)
    model = quaver.Model.load(tmp_path, "float", device)
    assert (model.architecture, model.format, model.dtype) == (family, "float", "float32")
    ids = IDS * 7  # several chunks
    assert np.abs(model.logits(ids) - reference_logits(reference, ids)).max() <= 1e-4

    new = model.generate(IDS, max_new_tokens=20, stop=[])
    scores = reference_logits(reference, IDS + new)[len(IDS) - 1 : -1]
    assert len(new) == 20 and (scores.max(1) - scores[range(20), new]).max() <= 2e-4


OLDER_CONFIGS = {
    "theta": ("llama", dict(rope_theta=300, rope_scaling=None)),
    "type": ("llama", dict(rope_theta=300, rope_scaling=dict(type="linear", factor=2.0))),
    "llama3": ("llama", dict(rope_scaling=dict(rope_type="llama3", factor=8.0, **LLAMA3))),
    "window-layers": ("qwen2", dict(**WINDOW, max_window_layers=2)),
    "mistral-layer-types": ("mistral", dict(sliding_window=7, head_dim=16)),
}


@pytest.mark.parametrize("case", OLDER_CONFIGS)
def test_older_configs_mean_what_they_do_in_transformers(case, tmp_path):
    family, keys = OLDER_CONFIGS[case]
    build(family).save_pretrained(tmp_path)
    absent = ["rope_parameters", "layer_types", "dtype", "rms_norm_eps", "tie_word_embeddings"]
    edit_json(tmp_path / "config.json", remove=absent, **keys)
    if case == "mistral-layer-types":
        edit_json(tmp_path / "config.json", layer_types=TYPES)
    wanted = reference_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert np.abs(quaver.Model.load(tmp_path, "float", "cpu").logits(IDS) - wanted).max() <= 1e-4


@pytest.mark.parametrize("format", ["int8_rotated", "int8", "float"])
def test_each_format_and_dtype_stays_close(format, dtype, device, tmp_path):
    reference = build("qwen3", head_dim=32, attention_bias=True).to(dtype)
    reference.save_pretrained(tmp_path)
    wanted = reference_logits(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    )
    model = quaver.Model.load(tmp_path, format, device)
    activations = torch.float32 if device == "cpu" else dtype
    if device == "cuda" and format != "float":
        activations = torch.float16 if dtype == torch.float16 else torch.bfloat16
    assert (model.format, f"torch.{model.dtype}") == (format, str(activations))
    bound = 1e-5 if format == "float" and activations == torch.float32 else 0.06
    assert relative_error(model.logits(IDS), wanted) <= bound


def test_everything_is_quantized_and_a_tied_pair_is_held_once(tmp_path):
    for tied in False, True:
        reference = build(tie_word_embeddings=tied)
        reference.save_pretrained(tmp_path / str(tied))
        wanted = sum(
            each.numel() + 4 * len(each) if each.ndim == 2 else 4 * len(each)
            for each in reference.parameters()
        )
        assert quaver.Model.load(tmp_path / str(tied), device="cpu").nbytes == wanted
