"""4-bit models in transformers, PEFT and diffusers, beside bitsandbytes'."""

import copy
import json

import peft
import pytest
import torch
import transformers
from peft import prepare_model_for_kbit_training
from safetensors.torch import load_file, save_file

import quaver
import quaver.hf
import quaver.torch as qt
from hf_models import TOKENS, build, load, logits
from quaver import errors
from quaver.cli import main
from quaver.hf import QuaverConfig
from quaver.torch._weights.storage import Storage
from reference import all_equal, error
from small_mlp import stored

pytestmark = [
    pytest.mark.usefixtures("installed"),
    pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|only .* parameters)"),
]
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def load_4bit(folder, device_map="cpu", **options):
    return load(folder, transformers.BitsAndBytesConfig(load_in_4bit=True, **options), device_map)


def exact(model):
    for layer in model.modules():
        if isinstance(layer, qt.Int8Linear):
            layer.mode = "weight_only"
    return model


def on_bitsandbytes(loading):
    """In training mode, in which it doesn't round its scales for a faster kernel."""
    pytest.importorskip("bitsandbytes")
    quaver.hf.uninstall()
    model = loading()
    quaver.hf.install()
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    assert not qt.quantization_report(model).int8
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, NF4, {**NF4, "bnb_4bit_quant_storage": "bfloat16"}])
def test_checkpoints_go_both_ways(model_folders, tmp_path, kind, options, device):
    folder = model_folders[kind]
    ours, theirs = (
        load_4bit(folder, device, **options),
        on_bitsandbytes(lambda: load_4bit(folder, device, **options)),
    )
    assert ours.is_loaded_in_4bit and ours.num_parameters() == theirs.num_parameters()
    assert ours.get_memory_footprint() == pytest.approx(theirs.get_memory_footprint(), rel=0.1)
    assert error(logits(ours), logits(theirs)) < 0.02

    exact(ours).save_pretrained(tmp_path / "ours", max_shard_size="9kB")
    assert torch.equal(logits(load(tmp_path / "ours", None, device)), logits(ours))
    assert (
        error(logits(on_bitsandbytes(lambda: load(tmp_path / "ours", None, device))), logits(ours))
        < 1e-5
    )
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="9kB")
    loaded, info = load(tmp_path / "theirs", None, device, output_loading_info=True)
    assert error(logits(exact(loaded)), logits(theirs)) < 1e-5 and not any(info.values())
    assert error(logits(loaded.dequantize()), logits(theirs)) < 1e-5


@pytest.mark.parametrize("trainable", [False, True])
def test_every_way_to_quantize_saves_and_comes_back(model_folders, tmp_path, trainable):
    options = {"format": "nf4", "block_size": 128, "nested": True, "trainable": trainable}
    on_load = load(model_folders["llama"], QuaverConfig(skip="up_proj", **options))
    in_place = qt.quantize_(build("llama"), skip="up_proj", **options)
    assert "are nf4" in str(qt.quantization_report(on_load))
    for name, model in {"on load": on_load, "in place": in_place}.items():
        model.save_pretrained(tmp_path / name)
        for each in model, load(tmp_path / name), load(tmp_path / name, QuaverConfig()):
            assert torch.equal(logits(each), logits(in_place))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_command_writes_what_loading_would_make(capsys, model_folders, tmp_path, kind):
    source, out = model_folders[kind], tmp_path / "out"
    assert main(["quantize", str(source), str(out), "--format", "nf4", "--nested", "--json"]) == 0
    assert all(
        0.08 < each["error"] < 0.11 for each in json.loads(capsys.readouterr().out)["layers"]
    )
    ours, expected = load(out), load_4bit(source, **NF4)
    assert all_equal(ours.state_dict().values(), expected.state_dict().values())
    assert error(logits(on_bitsandbytes(lambda: load(out))), logits(exact(ours))) < 1e-5
    if kind == "llama":
        whole = quaver.Model.load(out, device="cpu").logits(TOKENS[0].tolist())
        assert error(torch.from_dlpack(whole), logits(ours)[0]) < 0.02


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("weight", None),
        ("weight.absmax", None),
        ("weight.quant_state.bitsandbytes__nf4", None),
        ("weight.quant_state.bitsandbytes__nf4", lambda each: each[:30]),
        ("weight", lambda each: each[:-1]),
        ("weight.nested_absmax", lambda each: each.repeat(2)),
    ],
)
def test_a_damaged_checkpoint_names_the_tensor(model_folders, tmp_path, key, damage):
    load_4bit(model_folders["llama"], **NF4).save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), f"model.layers.1.mlp.up_proj.{key}"
    tensors = {key: each.clone() for key, each in tensors.items()}
    entry = tensors.pop(name)
    save_file(tensors | ({name: damage(entry)} if damage else {}), tmp_path / "model.safetensors")
    with pytest.raises(errors.CheckpointError, match=rf"{name}[ ,:]"):
        load(tmp_path)


def test_a_model_goes_to_the_gpu_by_default(model_folders, cuda):
    on_cpu, model = (
        exact(load_4bit(model_folders["llama"], each, **NF4)) for each in ("cpu", None)
    )
    assert model.device.type == cuda and qt.quantization_report(model).int8
    assert all_equal((each.cpu() for each in stored(model)), stored(on_cpu))
    assert error(logits(model), logits(on_cpu)) < 1e-5


def test_preparing_for_training_decodes_no_weight(tmp_path, device, monkeypatch):
    build("mixtral").bfloat16().save_pretrained(tmp_path)
    model = load_4bit(tmp_path, device, **NF4)
    expected = logits(torch.nn.Module.float(copy.deepcopy(model)))
    with monkeypatch.context() as patch:
        patch.delattr(Storage, "decode")
        prepare_model_for_kbit_training(model)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_a_gpu_multiplies_float32_in_the_compute_dtype(tmp_path, device, name):
    build("mixtral").save_pretrained(tmp_path)
    block = load_4bit(tmp_path, device, bnb_4bit_compute_dtype=name).model.layers[0]
    dtype = getattr(torch, name) if device == "cuda" else torch.float32
    x = torch.randn(5, 64, device=device, requires_grad=True)
    routing = torch.arange(10, device=device).view(5, 2) % 8, torch.rand(5, 2, device=device)
    for layer, more in (block.self_attn.q_proj, ()), (block.mlp.experts, routing):
        ours, expected = layer(x, *more), layer(x.to(dtype), *more).float()
        assert ours.dtype == torch.float32 and torch.equal(ours, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, expected)))
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(layer(x, *more).float(), layer(x.bfloat16(), *more).float())


def test_an_adapter_acts_as_on_bitsandbytes_and_unmerges(model_folders, tmp_path, device):
    load_4bit(model_folders["llama"], **NF4).save_pretrained(tmp_path)

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), config)

    ours, theirs = (
        adapted(exact(load(tmp_path, None, device))),
        adapted(on_bitsandbytes(lambda: load(tmp_path, None, device))),
    )
    theirs.load_state_dict(
        {key: each for key, each in ours.state_dict().items() if "lora_" in key}, strict=False
    )
    grads, tokens = [], TOKENS.to(device)
    for model in ours, theirs:
        model.train()(input_ids=tokens, labels=tokens).loss.backward()
        grads.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert error(*grads) < 1e-4
    assert ours.get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()
    expected = logits(ours)
    ours.merge_adapter()
    ours.unmerge_adapter()
    assert torch.equal(logits(ours), expected)


def test_a_diffusers_model_comes_back(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    kind, sizes = diffusers.DiTTransformer2DModel, {"sample_size": 8, "norm_num_groups": 4}
    source = kind(num_attention_heads=2, attention_head_dim=8, num_layers=1, **sizes)
    source.save_pretrained(tmp_path / "float")
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, **NF4)
    model = kind.from_pretrained(tmp_path / "float", quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path / "nf4", max_shard_size="3KB")
    loaded = kind.from_pretrained(tmp_path / "nf4", device_map="cpu")
    expected = qt.quantize_(source, format="nf4", nested=True).state_dict()
    for each in model, loaded:
        assert all_equal(each.state_dict().values(), expected.values())
    assert loaded.num_parameters() == source.num_parameters()
