"""NF4 and FP4 in PyTorch's layers."""

import copy
import io
import json
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

import quaver
import quaver.torch as qt
from quaver import errors
from reference import ACTIVATIONS, TOLERANCE, all_equal, error, f64, saved_for_backward
from small_mlp import float_twin, stored

CODINGS = {
    "nf4": {"format": "nf4"},
    "nested fp4": {"format": "fp4", "nested": True, "block_size": 32},
}
STATE = "weight.quant_state.bitsandbytes__nf4"
pytestmark = pytest.mark.usefixtures("default_device")


def inputs():
    # Once transformers has loaded a model, linspace may ignore the default device.
    return torch.linspace(-1, 1, 5 * 87).view(5, 87).to(torch.get_default_device())


@pytest.fixture(params=CODINGS)
def coding(request):
    return CODINGS[request.param]


def float_mlp():
    """Blocks run across its rows, and its first weight ends within a byte."""
    return nn.Sequential(nn.Linear(87, 95), nn.Tanh(), nn.Linear(95, 32))


def mlp(format="nf4", **options):
    return qt.quantize_(float_mlp(), mode="weight_only", format=format, **options)


@pytest.mark.parametrize("trainable", [False, True])
def test_both_passes_follow_the_decoded_weight(coding, dtype, trainable):
    linear = nn.Linear(87, 50, dtype=dtype)
    options = {"mode": "weight_only", "activation": "swiglu", "trainable": trainable}
    layer, x = qt.Int8Linear.from_float(linear, **coding, **options), inputs().to(dtype)
    assert 0.05 < error(layer.dequantize(), linear.weight) < 0.13
    y = layer(x.requires_grad_())
    y.backward(grad_y := torch.randn_like(y))
    leaves = f64(x), f64(layer.dequantize()), f64(layer.bias)
    expected = ACTIVATIONS["swiglu"](nn.functional.linear(*leaves))
    expected.backward(grad_y.cpu().double())
    assert y.dtype == dtype and error(y, expected) < TOLERANCE[dtype]
    for ours, theirs in zip((x, layer.weight, layer.bias), leaves, strict=True):
        assert not ours.requires_grad or error(ours.grad, theirs.grad) < 2 * TOLERANCE[dtype]
    assert layer.weight.requires_grad == trainable


def test_the_default_mode_is_near_and_keeps_no_floats(coding):
    layer = qt.Int8Linear(128, 96, **coding)
    x = torch.randn(70, 128, requires_grad=True)
    with saved_for_backward(*layer.quantized_weight()[1:]) as kept:
        y = layer(x)
    assert not kept and error(y, float_twin(layer)(x)) < 0.02
    assert torch.equal(qt.functional.int8_linear(x, layer.quantized_weight(), layer.bias), y)


@pytest.mark.parametrize("level", [0, 2])
def test_an_mlp_stays_fused(coding, level):
    fused = qt.quantize_(qt.FusedMLP(87, 40, checkpoint_lvl=level), mode="weight_only", **coding)
    x = inputs().requires_grad_()
    y, expected = fused(x), fused.fc2(ACTIVATIONS["gelu_approx"](fused.fc1(x)))
    assert "Mlp" in type(y.grad_fn).__name__ and error(y, expected) < 1e-5
    leaves = x, fused.fc1.bias, fused.fc2.bias
    grads = (torch.autograd.grad(each.square().sum(), leaves) for each in (y, expected))
    assert all(error(*pair) < 1e-5 for pair in zip(*grads, strict=True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "nf4", "threshold": 6.0}, "threshold"),
        ({"format": "nf4", "mode": "llm_int8"}, "mode"),
        ({"format": "fp4", "block_size": 48}, "block_size"),
        ({"format": "int8", "nested": True}, "nested"),
    ],
)
def test_an_option_that_the_format_lacks_is_refused(options, cause):
    model = float_mlp()
    with pytest.raises(errors.ArgumentError, match=cause):
        qt.quantize_(model, **options)
    assert type(model[0]) is nn.Linear


def test_a_layer_moves_with_its_codes(coding, default_device):
    model = mlp(**coding)
    before, y = stored(model), model(inputs())
    assert error(model.cpu()(inputs().cpu()), y.cpu()) < 1e-5
    assert all_equal(stored(model.to(default_device)), before)


READS = {
    "a product": lambda w: inputs() @ w.T,
    "rows": lambda w: w[7:40:3, 2:] * 2,
    "a flat view": lambda w: w.view(-1)[100:900].sum(),
    "chunks": lambda w: w.detach().chunk(3)[1].abs(),
    "a cast to it": lambda w: inputs().double().to(w.dtype).type_as(w) @ w.clone().T,
    "like it": lambda w: torch.zeros_like(w) + w.new_ones(87) * w,
    "numpy": lambda w: torch.tensor(w.cpu().numpy()),
    "a pickled view": lambda w: pickle.loads(pickle.dumps(w[3:9])) + copy.deepcopy(w[3:9]),
}


@pytest.mark.parametrize("way", READS)
def test_the_weight_reads_as_its_floats(coding, way):
    layer = mlp(**coding)[0]
    result = READS[way](layer.weight)
    assert type(result) is torch.Tensor and error(result, READS[way](layer.dequantize())) < 1e-6


def test_a_parent_may_cast_to_the_weights_dtype():
    class Parent(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(self[0].weight.dtype))

    model = qt.quantize_(Parent(nn.Linear(87, 8, dtype=torch.bfloat16)), format="nf4")
    assert type(model[0]) is qt.Int8Linear and model(inputs()).dtype == torch.bfloat16
    before = model[0].dequantize()
    assert model.half()(inputs()).dtype == torch.float16
    model[0].weight.data = model[0].weight.data.to(torch.float32)  # as PEFT prepares a model
    assert model(inputs()).dtype == torch.float32 and torch.equal(model[0].dequantize(), before)


def test_writes_are_kept_on_average(coding):
    layer = qt.Int8Linear(512, 512, **coding)
    start = layer.dequantize()
    change = torch.randn_like(start) * start.std() / 50
    layer.weight.data[:256] += change[:256]
    layer.weight.T[:, 256:].add_(change[256:].T)
    kept = ((layer.dequantize() - start) * change).sum() / change.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_the_average_of_an_unchanging_model_equals_it(coding, use_buffers):
    model, update = mlp(**coding), swa_utils.get_ema_multi_avg_fn(0.9999)
    average = swa_utils.AveragedModel(model, multi_avg_fn=update, use_buffers=use_buffers)
    for _ in range(20):
        average.update_parameters(model)
    assert all_equal(stored(average.module), stored(model))


def test_its_codes_are_never_taken_for_weights():
    model = mlp()
    layer, codes = model[0], model.state_dict()["0.weight"]
    for misuse in (
        lambda: layer.weight.copy_(codes),
        lambda: setattr(layer, "weight", nn.Parameter(codes.clone(), False)),
        lambda: safetensors.torch.save({"weight": layer.weight}),
        lambda: codes + codes,
    ):
        with pytest.raises(errors.ArgumentError, match='layer "0"'):
            misuse()
    with pytest.raises(RuntimeError, match=r"0\.weight"):
        float_mlp().load_state_dict(model.state_dict(), strict=False)


@pytest.mark.parametrize("home", ["in place", "meta", "trainable", "shards", "other blocks"])
def test_a_state_dict_loads(coding, home, default_device):
    source = mlp(**coding)
    other = {"block_size": 128, "nested": not coding.get("nested")}
    model = mlp(**coding | (other if home == "other blocks" else {}), trainable=home == "trainable")
    model.to("meta" if home == "meta" else default_device)
    saved = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    saved = {key: each.to(default_device) for key, each in saved.items()}
    for part in [{key: each} for key, each in saved.items()] if home == "shards" else [saved]:
        assert not model.load_state_dict(part, strict=home != "shards").unexpected_keys
    assert torch.equal(model[0].weight.float(), source[0].dequantize())
    assert home == "trainable" or all_equal(stored(model), stored(source))


def test_a_float_checkpoint_is_quantized_and_copies_are_equal(coding):
    source, model, file = float_mlp(), mlp(**coding), io.BytesIO()
    model.load_state_dict(source.state_dict())
    expected = stored(qt.quantize_(source, **coding))
    torch.save(dict(model.named_parameters()), file)
    (other := mlp(**coding)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for each in model, other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert all_equal(stored(each), expected)


def with_state(saved, **changes):
    fields = json.loads(bytes(saved.tolist())) | changes
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


FAULTS = [
    *((key, None) for key in ("weight", "weight.absmax", "weight.nested_absmax", STATE)),
    *((key, lambda each: each[:-1]) for key in ("weight", "weight.absmax", "weight.quant_map")),
    ("weight.nested_absmax", lambda each: each.repeat(2)),
    ("weight.absmax", lambda each: each.float()),
    ("weight.quant_map", lambda each: each.flip(0)),
    ("weight.nested_quant_map", lambda each: each / 2),
    (STATE, lambda each: each[:40]),
    (STATE, lambda each: each.float()),
    (STATE, lambda each: with_state(each, shape=[95, 32])),
    (STATE, lambda each: with_state(each, blocksize=63)),
    (STATE, lambda each: with_state(each, quant_type="fp4")),
]


@pytest.mark.parametrize(("key", "damage"), FAULTS)
def test_a_bad_checkpoint_names_the_tensor_and_changes_nothing(key, damage):
    model, saved = mlp(nested=True), mlp(nested=True).state_dict()
    before, entry = stored(model), saved.pop(f"2.{key}")
    if damage:
        saved[f"2.{key}"] = damage(entry)
    with pytest.raises(errors.CheckpointError, match=rf"2\.{key}[ ,:]"):
        model.load_state_dict(saved)
    assert all_equal(stored(model), before)


def test_another_format_and_half_a_weight_dont_pass():
    model = mlp()
    for format in "fp4", "int8":
        with pytest.raises(errors.CheckpointError, match=f'format="{format}"'):
            model.load_state_dict(mlp(format).state_dict(), strict=False)
    model.load_state_dict({"0.weight": mlp().state_dict()["0.weight"]}, strict=False)
    with pytest.raises(errors.CheckpointError, match=r'"0" was loaded without its weight\.absmax'):
        model(inputs())


def test_a_file_comes_back_and_serves_the_other_bindings(coding, tmp_path, default_device):
    path, source = tmp_path / "model", mlp(**coding)
    qt.save(path, source)
    qt.load(path, model := qt.quantize_(float_mlp(), format=coding["format"]))
    assert torch.equal(model(inputs()), source(inputs()))
    with quaver.Context(default_device), quaver.File(path) as file:
        layer = file.load_int8_layer("0")
        y = quaver.int8_linear(inputs(), layer.weight, layer.bias, **layer.options)
    assert torch.equal(torch.from_dlpack(y), source[0](inputs()))


@pytest.mark.parametrize("kind", ["float", "4-bit"])
@torch.no_grad()
def test_accelerate_loads_and_offloads(coding, tmp_path, kind, default_device):
    source, path = float_mlp(), str(tmp_path / "model.safetensors")
    expected = qt.quantize_(copy.deepcopy(source), **coding)
    state = (source if kind == "float" else expected).state_dict()
    safetensors.torch.save_file(state, path, {"format": "pt"})
    with accelerate.init_empty_weights():
        model = qt.quantize_(float_mlp(), **coding)
    accelerate.load_checkpoint_and_dispatch(model, path, {"": default_device})
    assert all_equal(stored(model), stored(expected))
    accelerate.cpu_offload(model, torch.device(default_device))
    for _ in range(2):
        assert torch.equal(model(inputs()), expected(inputs())) and model[0].weight.is_meta


class Everything(nn.Module):
    def __init__(self, coding):
        super().__init__()
        self.table = qt.Int8Embedding(50, 87, **coding)
        self.mlp = qt.quantize_(qt.FusedMLP(87, 24), **coding)
        self.last = qt.Int8Linear(87, 8, **coding)

    def forward(self, ids):
        x = self.mlp(self.table(ids)).to(self.last.weight.dtype)
        return self.last(x) + x @ self.last.weight.T


def test_compiling_and_exporting_give_eager_bits(coding):
    torch.compiler.reset()
    model, ids = Everything(coding), torch.arange(12).view(2, 6) * 4
    biases = [each for each in model.parameters() if each.requires_grad]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    results = [(y := run(ids), *torch.autograd.grad(y.sum(), biases)) for run in (model, compiled)]
    assert all_equal(*results)
    with torch.no_grad():
        program = torch.export.export(model, (torch.zeros_like(ids),))
        assert torch.equal(program.module()(ids), results[0][0])


def test_an_embedding_gives_decoded_rows(coding, dtype):
    table, ids = qt.Int8Embedding.from_float(nn.Embedding(50, 87), **coding), torch.arange(12) * 4
    assert torch.equal(table.to(dtype)(ids), table.dequantize(dtype)[ids])
    for outside in -1, 50:  # on a GPU, torch's check would end the process's use of it
        with pytest.raises((IndexError, RuntimeError), match="index"):
            table.cpu()(torch.tensor([outside], device="cpu"))
