"""The facade's 4-bit names, beside bitsandbytes' own."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

import quaver.compat.bitsandbytes as bnb
from quaver import errors
from quaver.compat.bitsandbytes.nn.parametrize import replace_parameter_4bit
from reference import TOLERANCE, all_equal, error

F = bnb.functional
pytestmark = [
    pytest.mark.usefixtures("default_device"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
here = torch.get_default_device


@pytest.fixture
def peer():
    return pytest.importorskip("bitsandbytes")


def layer_of(library, linear, **options):
    layer = library.nn.Linear4bit(linear.in_features, linear.out_features, **options)
    layer.load_state_dict(linear.state_dict())
    return layer.to(here())


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocksize"), [((40, 128), None), ((3, 7, 45), 32), ((333,), 256)]
)
def test_codes_and_state_go_both_ways(peer, dtype, quant_type, nested, shape, blocksize):
    values, options = torch.randn(shape, dtype=dtype), (None, None, blocksize, nested, quant_type)
    pairs = [each.quantize_4bit(values, *options) for each in (F, peer.functional)]
    table = F.get_4bit_type(
        quant_type
    )  # FP4 has two zeros, and bitsandbytes' devices differ in them
    ours, theirs = (table[torch.cat([codes >> 4, codes & 15], 1).long()] for codes, _ in pairs)
    assert (ours != theirs).any(1).float().mean() < 0.005  # but for ties
    for codes, state in pairs:
        ours, theirs = (
            each.dequantize_4bit(codes, each.QuantState.from_dict(state.as_dict(True), here()))
            for each in (F, peer.functional)
        )
        assert ours.dtype == dtype and error(ours, theirs.view(shape)) < TOLERANCE[dtype]
        assert torch.equal(F.dequantize_4bit(codes, state), ours) and error(ours, values) < 0.17


def test_the_functions_other_forms(peer):
    values, out = torch.randn(8, 64), torch.empty(8, 64)
    codes, state = F.quantize_nf4(values, quant_storage=torch.bfloat16)
    expected = F.dequantize_nf4(codes, state)
    assert codes.shape == (128, 1) and torch.equal(F.dequantize_4bit(codes.t(), state), expected.T)
    assert F.dequantize_nf4(codes, absmax=state.absmax, out=out) is out and torch.equal(
        out, expected
    )
    assert state[1] == values.shape and F.QuantState.from_dict(state.as_dict(), here()) == state
    for name in "nf4", "fp4":
        assert torch.equal(F.get_4bit_type(name), peer.functional.get_4bit_type(name, here()))
    assert error(F.create_normal_map().unique(), F.get_4bit_type("nf4")) < 1e-6
    for wrong in {"quant_type": "int4"}, {"blocksize": 48}, {"blocksize": 0}:
        with pytest.raises(ValueError, match=r"quant_type|block_?size"):
            F.quantize_4bit(values, **wrong)
    damaged = state.as_dict(packed=True)
    del damaged["absmax"]
    with pytest.raises(errors.CheckpointError, match="absmax"):
        F.QuantState.from_dict(damaged, here())


@pytest.mark.parametrize("way", ["codes", "transposed codes", "a [K, N] weight"])
def test_matmul_and_its_gradients(way):
    codes, state = F.quantize_4bit(torch.randn(24, 96), compress_statistics=True)
    matrix = F.dequantize_4bit(codes, state)
    matrix = matrix.T if way == "a [K, N] weight" else matrix
    x, bias = (
        torch.randn(*each, requires_grad=True)
        for each in ((2, 5, matrix.shape[1]), matrix.shape[:1])
    )
    y = bnb.matmul_4bit(x, codes.t() if way == "transposed codes" else codes, state, bias=bias)
    expected = x @ matrix.T + bias
    grads = (torch.autograd.grad(each.square().sum(), (x, bias)) for each in (y, expected))
    assert error(y, expected) < 1e-5 and all(
        error(*pair) < 1e-5 for pair in zip(*grads, strict=True)
    )
    assert error(F.gemv_4bit(x[0, :1], codes, state=state) + bias, expected[0, :1]) < 1e-5


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("nested", [False, True])
def test_a_layers_checkpoint_goes_both_ways(peer, storage, nested):
    linear, x = nn.Linear(96, 40), torch.randn(5, 96)
    options = {"quant_type": "nf4", "quant_storage": storage, "compress_statistics": nested}
    ours, theirs = (layer_of(each, linear, **options) for each in (bnb, peer))
    assert ours.weight.dtype == storage and ours.weight.shape == theirs.weight.shape
    assert ours.state_dict().keys() == theirs.state_dict().keys()

    for home in here(), "meta":  # neither is quantized yet
        loaded = bnb.nn.Linear4bit(96, 40, **options, device=home)
        loaded.load_state_dict(theirs.state_dict())
        assert error(loaded(x), theirs(x)) < 1e-5 and type(loaded.weight) is bnb.nn.Params4bit
    for library, source, target in (peer, ours, theirs), (bnb, theirs, loaded):
        saved = {key: each for key, each in source.state_dict().items() if key != "bias"}
        target.weight = library.nn.Params4bit.from_prequantized(
            saved.pop("weight"), saved, device=here()
        )
        assert error(target(x), source(x)) < 1e-5


def test_a_layers_life():
    layer, x = bnb.nn.LinearNF4(96, 40, quant_storage=torch.float32), torch.randn(5, 96)
    floats, weight = layer.weight.clone(), layer.weight
    assert layer.quant_state is None and list(layer.half().float().state_dict()) == [
        "weight",
        "bias",
    ]
    y = layer(x)  # quantizes
    assert layer.weight is weight and layer.quant_state is weight.quant_state
    assert error(layer.dequantize(), floats) < 0.1 and weight.absmax is weight.quant_state.absmax
    copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    for each in *copies, layer.half().to(here(), torch.float32):
        assert torch.equal(each(x), y) and each.weight.quant_state == weight.quant_state
    assert layer(x.bfloat16()).dtype == torch.bfloat16 and layer.compute_dtype == torch.float32
    saved = copy.deepcopy(layer.state_dict())
    layer.to("meta").to_empty(device=here()).load_state_dict(saved)
    assert torch.equal(layer(x), y)


@pytest.mark.parametrize("kind", ["LinearNF4", "EmbeddingNF4"])
@pytest.mark.parametrize("first_use", ["call", "quant_state"])
def test_a_weight_rebuilt_without_its_state_gets_it_back(kind, first_use):
    layer = getattr(bnb.nn, kind)(96, 40).to(here())
    x = torch.randn(5, 96) if kind == "LinearNF4" else torch.arange(5)
    y, state = layer(x), layer.weight.quant_state
    layer.weight = weight = bnb.nn.Params4bit(layer.weight.data, bnb_quantized=True)
    assert torch.equal(layer(x), y) if first_use == "call" else layer.quant_state == state
    assert weight.quant_state == state and weight.quant_type == "nf4"
    assert torch.equal(F.dequantize_4bit(weight, weight.quant_state), layer.dequantize())


def test_a_move_quantizes_and_takes_the_state_along(default_device):
    layer, x = bnb.nn.LinearNF4(96, 40, device="cpu"), torch.randn(5, 96)
    y = layer.to(default_device)(x)
    assert layer.weight.bnb_quantized and layer.quant_state.absmax.device == x.device
    weight = layer.weight.cpu()
    assert weight.quant_state.state2.absmax.is_cpu and layer.weight.absmax.device == x.device
    assert error(layer.cpu()(x.cpu()), y.cpu()) < 1e-5
    assert torch.equal(layer.to(default_device)(x), y)


def test_a_layer_compiles_and_takes_an_adapter():
    torch.compiler.reset()
    model, x = nn.Sequential(layer_of(bnb, nn.Linear(96, 40))), torch.randn(5, 96)
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    plain, model = model(x), peft.get_peft_model(model, config)
    expected = model(x)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)
    merged = model.merge_and_unload()
    assert type(merged[0].weight) is bnb.nn.Params4bit
    assert error(merged(x), expected) < error(plain, expected) / 2


@pytest.mark.parametrize("width", [64, 50])
def test_an_embedding_follows_bitsandbytes_and_saves(peer, width):
    source, ids = nn.Embedding(30, width), torch.arange(12).view(3, 4) * 2
    ours, theirs = (each.nn.EmbeddingNF4(30, width) for each in (bnb, peer))
    for each in ours, theirs:
        each.load_state_dict(source.state_dict())
    assert error(ours(ids), theirs.to(here())(ids)) < 1e-6
    (loaded := bnb.nn.EmbeddingNF4(30, width)).load_state_dict(ours.state_dict())
    assert torch.equal(loaded(ids), ours(ids))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(4, 16, 48))

    def forward(self, x):
        assert self.experts is self.experts  # decoded once
        return x @ self.experts[1].T


def test_any_parameter_is_parametrized_saved_and_loaded(peer):
    from bitsandbytes.nn import parametrize

    ours, fresh, x = Stack(), Stack(), torch.randn(3, 48)
    theirs, expected = copy.deepcopy(ours), ours(x)
    parametrize.replace_parameter_4bit(theirs, "experts", compress_statistics=True)
    for each in ours, fresh:
        replace_parameter_4bit(each, "experts", compress_statistics=True)
    assert 0 < error(ours(x), expected) < 0.15 and ours.experts is not ours.experts
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    fresh.load_state_dict(theirs.state_dict())
    assert error(fresh(x), theirs(x)) < 1e-6
    fresh.load_state_dict(ours.state_dict())
    assert all_equal([fresh.bfloat16().experts], [ours.experts.bfloat16()])
