"""Mixtures of experts: quantizing, loading, saving, and LoRA on the experts."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import quaver
import quaver.torch as qt
from hf_architectures import tiny_model
from hf_models import SIZES, TOKENS, load, load_8bit, logits
from quaver import errors
from quaver.cli import main
from quaver.hf import QuaverConfig
from reference import error

pytestmark = pytest.mark.usefixtures("installed")

FAMILIES = {
    "mixtral": dict(num_local_experts=11),
    "qwen3_moe": dict(num_experts=5, moe_intermediate_size=24, mlp_only_layers=[1]),
    "olmoe": dict(num_experts=5),
    "granitemoe": dict(num_local_experts=5),
}
FORMATS = "int8", "int8_rotated", "nf4", "fp4"
TARGETS = ["experts.gate_up_proj", "experts.down_proj"]


def build(family="mixtral"):
    torch.manual_seed(0)
    sizes = dict(intermediate_size=40, num_key_value_heads=2, num_experts_per_tok=2)
    options = SIZES | sizes | FAMILIES[family] | dict(initializer_range=0.1, eos_token_id=0)
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def experts_of(model):
    return [each for each in model.modules() if isinstance(each, qt.QuantizedExperts)]


def float_twin(model, family="mixtral"):
    """transformers' own modules, over the values that the quantized weights stand for."""
    twin = build(family)
    for name, param in twin.named_parameters():
        is_stack = param.ndim == 3
        value = model.get_parameter(f"{name}.weight" if is_stack else name)
        param.data = value.float().detach().clone().view(param.shape)
    return twin


def same_tensors(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in made.items():
        build(family).save_pretrained(folder, max_shard_size=200_000)
    return made


@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_experts_compute_what_transformers_does(family, device):
    model = qt.quantize_(build(family), mode="weight_only")
    expected = logits(float_twin(model, family))
    assert experts_of(model) and error(logits(model.to(device)), expected) < 1e-4


@pytest.mark.parametrize(
    ("family", "format"), [*zip(FAMILIES, FORMATS, strict=True), ("granitemoe", "int8")]
)
def test_every_way_to_quantize_agrees_and_saves(family, format, folders, tmp_path, device):
    in_place = qt.quantize_(build(family).to(device), format=format)
    on_load = load(folders[family], QuaverConfig(format=format), device)
    on_load.save_pretrained(tmp_path / "saved", max_shard_size=100_000)
    in_place.save_pretrained(tmp_path / "in place")
    assert main(["quantize", str(folders[family]), str(tmp_path / "cli"), "--format", format]) == 0
    saved = (load(tmp_path / name, None, device) for name in ("saved", "in place", "cli"))
    for model in on_load, *saved:
        assert experts_of(model) and same_tensors(model, in_place)
        assert torch.equal(logits(model), logits(in_place))
    prompt = TOKENS[:1].to(device)
    assert in_place.generate(prompt, min_new_tokens=2, max_new_tokens=2).shape == (1, 14)


def test_experts_with_nested_scales_of_their_own_join(folders, tmp_path):
    """As bitsandbytes saved them when each expert was a layer."""
    arguments = [str(folders["olmoe"]), str(tmp_path / "out"), "--format", "nf4", "--nested"]
    assert main(["quantize", *arguments]) == 0
    joined = load(tmp_path / "out").model.layers[0].mlp.experts.down_proj.dequantize()
    stack = build("olmoe").model.layers[0].mlp.experts.down_proj
    each = [qt.QuantizedWeight(matrix, format="nf4", nested=True).float() for matrix in stack]
    assert torch.equal(joined, torch.cat(each))


REAL_SHAPES = {
    "mixtral": {},  # the defaults are Mixtral-8x7B's
    "qwen3_moe": dict(num_hidden_layers=48, head_dim=128),
}


@pytest.mark.parametrize("family", REAL_SHAPES)
def test_nearly_all_of_a_real_model_is_quantized(family):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **REAL_SHAPES[family])
        model = transformers.AutoModelForCausalLM.from_config(config)
    report = qt.quantization_report(qt.quantize_(model))
    assert report.share >= 0.95 and round(report.total / 1e9) == {"mixtral": 47}.get(family, 31)


@pytest.mark.filterwarnings("ignore:only .* are int8")
@pytest.mark.parametrize(
    ("kind", "reason"), [("gpt_oss", "SwiGLU"), ("llama4_text", "experts registry")]
)
def test_other_experts_stay_float_with_the_reason(kind, reason):
    model = qt.quantize_(tiny_model(kind))
    reasons = qt.quantization_report(model).float_layers
    assert not experts_of(model)
    assert reason in next(why for name, why in reasons.items() if name.endswith(".experts"))


@pytest.mark.filterwarnings("ignore:only .* are int8")
@pytest.mark.parametrize(
    "options", [dict(skip="experts"), dict(skip="down_proj"), dict(trainable=True)]
)
def test_experts_that_stay_float_are_untouched_and_come_back(options, folders, tmp_path):
    model = build()
    experts = model.model.layers[0].mlp.experts
    stacks = list(experts.parameters())
    qt.quantize_(model, **options).save_pretrained(tmp_path)
    assert model.model.layers[0].mlp.experts is experts
    assert all(a is b for a, b in zip(experts.parameters(), stacks, strict=True))
    for again in load(tmp_path), load(folders["mixtral"], QuaverConfig(**options)):
        assert not experts_of(again) and same_tensors(again, model)


@pytest.mark.filterwarnings("ignore:only .* are int8")
def test_tied_experts_stay_tied():
    model = build()
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj
    assert not experts_of(qt.quantize_(model)) and second.down_proj is first.down_proj


def test_a_refusal_leaves_the_experts_as_they_were():
    model = build()
    before = dict(model.named_parameters())
    vars(model.model.layers[1].self_attn.q_proj)["forward"] = print
    with pytest.raises(errors.ArgumentError, match="patched forward"):
        qt.quantize_(model)
    assert all(each is before.pop(name) for name, each in model.named_parameters()) and not before


@pytest.mark.filterwarnings("ignore:only .* are int8")
def test_offloaded_experts_stay_float(folders, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.1": "disk"}
    config = QuaverConfig(float_offload=True)
    model = load(folders["mixtral"], config, places, offload_folder=tmp_path)
    expected = logits(qt.quantize_(build(), skip="layers.1"))
    assert len(experts_of(model)) == 1 and error(logits(model), expected) < 1e-5


def edited(source, folder, change):
    folder.mkdir()
    tensors = {k: v for path in source.glob("*.safetensors") for k, v in load_file(path).items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text((source / "config.json").read_text())
    return folder


EXPERT = "model.layers.1.block_sparse_moe.experts.10.w3"
FAULTS = {
    f"lacks {EXPERT}.weight": lambda t: [t.pop(key) for key in list(t) if EXPERT in key],
    f"{EXPERT}.weight is torch.int8, but its scales": lambda t: t.pop(f"{EXPERT}.SCB"),
    rf"{EXPERT}.SCB has shape \(3,\)": lambda t: t.update({f"{EXPERT}.SCB": torch.ones(3)}),
    f"{EXPERT}.weight has shape": lambda t: t.update(
        {f"{EXPERT}.weight": t[f"{EXPERT}.weight"][1:]}
    ),
}


def test_a_damaged_expert_is_named(folders, tmp_path):
    assert main(["quantize", str(folders["mixtral"]), str(tmp_path / "int8")]) == 0
    for index, (message, change) in enumerate(FAULTS.items()):
        with pytest.raises(errors.CheckpointError, match=message):
            load(edited(tmp_path / "int8", tmp_path / str(index), change))
    lacking, change = next(iter(FAULTS.items()))
    with pytest.raises(errors.CheckpointError, match=lacking):
        load_8bit(edited(folders["mixtral"], tmp_path / "float", change))


def test_a_router_that_was_saved_as_an_int8_layer_is_decoded(folders, tmp_path):
    """As bitsandbytes saved it while transformers had it as one."""
    assert main(["quantize", str(folders["mixtral"]), str(tmp_path / "int8")]) == 0
    name = "model.layers.0.block_sparse_moe.gate"
    router = qt.QuantizedWeight(build().model.layers[0].mlp.gate.weight)
    codes, scales = qt.functional.weight_quantize(router.float())

    def change(tensors):
        tensors.update({f"{name}.weight": codes, f"{name}.SCB": scales})

    model = load(edited(tmp_path / "int8", tmp_path / "old", change))
    torch.testing.assert_close(model.model.layers[0].mlp.gate.weight.detach(), router.float())


def test_bitsandbytes_is_stopped_from_drawing_new_experts(tmp_path):
    qt.quantize_(build()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert "quaver.hf.install" in config["bnb_4bit_compute_dtype"]


def test_four_bit_experts_load_however_they_were_saved(folders, tmp_path):
    qt.quantize_(build(), format="nf4").save_pretrained(tmp_path / "stacked")
    quaver.Model.load(folders["mixtral"], "nf4", "cpu").save(tmp_path / "by expert")
    expected = logits(load(tmp_path / "stacked"))
    for name in "stacked", "by expert":
        for config in None, transformers.BitsAndBytesConfig(load_in_4bit=True):
            assert torch.equal(logits(load(tmp_path / name, config)), expected)


@pytest.mark.filterwarnings("ignore:only .* are int8")
def test_files_copies_and_float_stacks_load(folders, tmp_path):
    model, other = qt.quantize_(build()), qt.quantize_(build())
    qt.save(tmp_path / "quantized", model)
    qt.save(tmp_path / "float experts", qt.quantize_(build(), skip="experts"))  # as 0.1.0 did
    loads = [
        lambda: qt.load(tmp_path / "quantized", other),
        lambda: qt.load(tmp_path / "float experts", other),
        lambda: other.load_state_dict(build().state_dict()),
    ]
    for load_into_other in loads:
        experts_of(other)[0].down_proj.reset_parameters()
        load_into_other()
        assert same_tensors(other, model)
    handed = transformers.MixtralForCausalLM.from_pretrained(
        None,
        config=build().config,
        state_dict=build().state_dict(),
        quantization_config=QuaverConfig(),
        device_map="cpu",
    )
    for again in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), handed:
        assert torch.equal(logits(again), logits(model))


def test_dequantizing_gives_transformers_modules_back(folders, tmp_path):
    model = load_8bit(folders["mixtral"])
    expected = logits(float_twin(model))
    model.dequantize().save_pretrained(tmp_path)
    assert not experts_of(model) and torch.equal(logits(load(tmp_path)), expected)


def test_skipped_and_stray_indices(default_device):
    experts = experts_of(qt.quantize_(build(), mode="weight_only"))[0]
    x, weights = torch.randn(4, 64), torch.rand(4, 2)
    y = experts(x, torch.tensor([[3, 11], [11, 11], [12, 0], [0, -1]]), weights)
    torch.testing.assert_close(y[:1], experts(x[:1], torch.tensor([[3]]), weights[:1, :1]))
    assert not y[1].any() and y[2:].isnan().all()
    assert experts(x[:0], torch.zeros(0, 2, dtype=torch.long), weights[:0]).shape == (0, 64)


def wide_experts(device, **options):
    """Of sizes that a GPU's tensor cores take. In 4 bits, blocks run across their rows."""
    layers = torch.nn.Linear(224, 6 * 2 * 80, bias=False), torch.nn.Linear(80, 6 * 224, bias=False)
    return qt.quantize_(qt.QuantizedExperts(*layers), **options).to(device)


def routed(tokens, dtype, device):
    x = torch.randn(tokens, 224, dtype=dtype, device=device, requires_grad=True)
    weights, indices = torch.rand(tokens, 6, device=device).topk(2)
    return x, indices, weights.requires_grad_()


def both_passes(experts, x, indices, weights):
    y = experts(x, indices, weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights), x.detach())


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize(
    "options",
    [
        dict(format="nf4", nested=True),
        dict(format="fp4", block_size=256),
        dict(mode="llm_int8", threshold=2.5),
        dict(threshold=0),
    ],
    ids=["nested", "long blocks", "llm_int8", "no outliers"],
)
def test_a_gpu_agrees_with_the_cpu(options, tokens, cuda):
    experts, inputs = wide_experts("cpu", **options), routed(tokens, torch.float16, cuda)
    expected = both_passes(experts, *(each.cpu() for each in inputs))
    for ours, theirs in zip(both_passes(experts.to(cuda), *inputs), expected, strict=True):
        assert error(ours.cpu(), theirs) < 0.03  # either may quantize x where the other doesn't


@pytest.mark.parametrize("format", FORMATS[:3])
def test_a_cuda_graph_follows_the_routing(format, cuda):
    experts, graph = wide_experts(cuda, format=format), torch.cuda.CUDAGraph()
    inputs = routed(40, torch.bfloat16, cuda)
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = experts(*inputs)
        for each, other in zip(inputs, routed(40, torch.bfloat16, cuda), strict=True):
            each.copy_(other)
        graph.replay()
        assert y.any() and torch.equal(y, experts(*inputs))


def with_lora(model, **options):
    torch.manual_seed(1)
    options = options or dict(target_modules=["q_proj"], target_parameters=TARGETS)
    return peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **options))


def randomize(model):
    for name, param in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(
                param, std=0.05, generator=torch.Generator().manual_seed(len(name))
            )
    return model


def gradients(model):
    model(input_ids=TOKENS.to(model.device), labels=TOKENS.to(model.device)).loss.backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


class LargestFloat(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if type(result) is torch.Tensor and result.is_floating_point():
            self.size = max(self.size, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("options", [{}, dict(target_modules="all-linear")], ids=["stacks", "all"])
def test_lora_has_the_gradients_that_it_has_on_float_experts(options, device):
    model = qt.quantize_(build(), mode="weight_only")
    expected = gradients(randomize(with_lora(float_twin(model), **options)))
    model = randomize(with_lora(model, **options)).to(device)
    with LargestFloat() as largest:
        found = gradients(model)
    assert largest.size < experts_of(model)[0].down_proj.weight.numel()
    assert found.keys() == expected.keys() and any(".experts." in name for name in found)
    assert max(error(found[name], expected[name]) for name in found) < 1e-4


@pytest.mark.parametrize("format", ["int8", "nf4"])
def test_lora_trains_saves_and_merges(format, folders, tmp_path, device):
    base = load(folders["qwen3_moe"], QuaverConfig(format=format), device)
    before = logits(base)
    model = with_lora(base, target_modules=[], target_parameters=TARGETS)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)

    def loss(model):
        return model(input_ids=TOKENS.to(device), labels=TOKENS.to(device)).loss

    first = loss(model).item()
    for _ in range(20):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    gain = first - loss(model).item()
    assert gain > 0.5
    with model.disable_adapter():
        assert torch.equal(logits(model), before)

    model.save_pretrained(tmp_path / "adapter")
    fresh = load(folders["qwen3_moe"], QuaverConfig(format=format), device)
    again = peft.PeftModel.from_pretrained(fresh, tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))
    again.merge_adapter()
    again.unmerge_adapter()
    assert torch.equal(logits(again), logits(model))

    merged = model.merge_and_unload()
    assert experts_of(merged) and first - loss(merged).item() > 0.8 * gain
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(load(tmp_path / "merged", None, device)), logits(merged))


def test_several_adapters_add_up():
    model = qt.quantize_(build(), mode="weight_only")
    models = [with_lora(each) for each in (float_twin(model), model)]
    for each in models:
        each.add_adapter(
            "second", peft.LoraConfig(r=2, target_modules=[], target_parameters=TARGETS)
        )
        randomize(each).base_model.set_adapter(["default", "second"])
    assert error(logits(models[1]), logits(models[0])) < 1e-4


@pytest.mark.parametrize("format", ["int8", "nf4"])
def test_experts_compile_into_one_graph(format, default_device):
    experts = experts_of(qt.quantize_(build(), format=format))[0]
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in 5, 9:
        x, weights = (torch.rand(tokens, size, requires_grad=True) for size in (64, 2))
        inputs = x, torch.randint(0, 11, (tokens, 2)), weights
        results = [
            (y := module(*inputs), *torch.autograd.grad(y.square().sum(), (x, weights)))
            for module in (compiled, experts)
        ]
        assert all(map(torch.equal, *results))
