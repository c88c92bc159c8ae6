"""Saving and resuming optimizers, and reading bitsandbytes' checkpoints."""

import copy
import functools
import io
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import quaver
import quaver.compat.bitsandbytes as bnb
import quaver.torch as qt
from quaver import errors
from quaver.torch import functional as ops
from quaver.torch import optim
from reference import all_equal, error, movement, parameters, train

MAKERS = {
    "adamw": functools.partial(optim.AdamW8bit, stochastic_rounding=True, percentile_clipping=5),
    "lamb": functools.partial(optim.LAMB8bit, block_size=64),
    "cpu_lamb": functools.partial(optim.CPULAMB8Bit, min_8bit_size=0, max_grad_norm=1.0),
    "lars": optim.LARS8bit,
    "lion": optim.Lion8bit,
    "sgd": optim.SGD8bit,
    "momentum": functools.partial(optim.SGD8bit, momentum=0.9),
    "rmsprop": functools.partial(optim.RMSprop8bit, momentum=0.5),
    "adagrad": optim.Adagrad8bit,
    "ademamix": optim.AdEMAMix8bit,
}


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def state_tensors(optimizer):
    states = optimizer.state_dict()["state"]
    return [states[index][key] for index in sorted(states) for key in sorted(states[index])]


@pytest.mark.parametrize("name", MAKERS)
def test_resume_equals_an_unbroken_run(device, name):
    def fresh():
        return MAKERS[name](parameters(device=device, dtype=torch.bfloat16), lr=0.05)

    unbroken, first = fresh(), fresh()
    expected = train(unbroken, range(6))
    params = train(first, range(3))
    twin = copy.deepcopy(first)
    saved = through_a_file(first.state_dict())
    resumed = type(first)(params)
    resumed.load_state_dict(saved)
    for optimizer in resumed, twin:
        assert all_equal(train(optimizer, range(3, 6)), expected)
        assert all_equal(state_tensors(optimizer), state_tensors(unbroken))
    assert all(state["step"] == 3 for state in saved["state"].values())


RESUME = """
import sys, torch
sys.path.append(sys.argv[2])
from quaver.torch import optim
from reference import train

results = []
for params, saved in torch.load(sys.argv[1], weights_only=True):
    optimizer = optim.AdamW8bit(params, offload=True)
    optimizer.load_state_dict(saved)
    results.append((train(optimizer, range(5, 10)), optimizer.state_dict()["state"]))
torch.save(results, sys.argv[1])
"""


def test_a_new_process_resumes_also_from_before_an_option_existed(device, tmp_path):
    params = parameters([(100,), (4096,), (4097,)], device, torch.bfloat16)
    optimizer, path = optim.AdamW8bit(params, lr=0.05, offload=True), tmp_path / "run.pt"
    train(optimizer, range(5))
    halfway = params, optimizer.state_dict()
    older = copy.deepcopy(halfway)
    for option in "stochastic_rounding", "skip_zeros", "maximize":
        del older[1]["param_groups"][0][option]
    torch.save([halfway, older], path)
    subprocess.run([sys.executable, "-c", RESUME, path, Path(__file__).parents[1]], check=True)
    train(optimizer, range(5, 10))
    for resumed, states in torch.load(path, weights_only=True):
        assert all_equal(resumed, params)
        assert (states[2]["state1"].dtype, states[2]["absmax1"].dtype) == (
            torch.uint8,
            torch.float32,
        )


def test_load_hooks_run():
    optimizer, calls = optim.Lion8bit(parameters()), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("post"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["pre", "post"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda saved: saved["param_groups"][0]["params"].pop(), "groups"),
        (lambda saved: saved["param_groups"][0].update(lr=-1), "lr"),
        (lambda saved: saved["param_groups"][0].update(method="lion"), "method is lion"),
        (lambda saved: saved["state"][0]["state2"].neg_(), "state2 is negative"),
        (lambda saved: saved["param_groups"][0].update(block_size=64), "absmax1"),
        (lambda saved: saved["state"][2].pop("absmax2"), "parameter 2: absmax2"),
        (lambda saved: saved["state"][2].pop("state2"), "state2"),
        (lambda saved: saved["state"][2].update(step=-1), "step"),
        (lambda saved: saved["state"][2].update(state1=torch.zeros(4097)), "cast"),
        (lambda saved: saved["state"][2].update(absmax1=torch.ones(17).half()), "float16"),
        (lambda saved: saved["state"].update({2: saved["state"][1]}), "shape"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(spoil, cause):
    source, optimizer = optim.AdamW8bit(parameters(), lr=0.5), optim.AdamW8bit(parameters())
    train(source, [0, 1])
    train(optimizer, [2])
    saved, before = copy.deepcopy(source.state_dict()), copy.deepcopy(state_tensors(optimizer))
    spoil(saved)
    with pytest.raises(errors.QuaverError, match=cause):
        optimizer.load_state_dict(saved)
    assert all_equal(state_tensors(optimizer), before) and optimizer.param_groups[0]["lr"] == 1e-3


def test_another_methods_checkpoint_is_refused():
    source = optim.AdamW8bit(parameters())
    train(source, [0])
    with pytest.raises(errors.CheckpointError, match="method is adam, not rmsprop"):
        optim.RMSprop8bit(parameters()).load_state_dict(source.state_dict())


def test_a_run_saved_with_nearest_rounding_keeps_it():
    source = optim.AdamW8bit(parameters(dtype=torch.bfloat16), stochastic_rounding=False)
    resumed = optim.AdamW8bit(copy.deepcopy(train(source, [0])))
    resumed.load_state_dict(source.state_dict())
    assert all_equal(train(resumed, [1]), train(source, [1]))


def peer_checkpoint(moments, books, block_size, nested, betas=(0.9, 0.999)):
    tensors = {}
    for number, (moment, book) in enumerate(zip(moments, books, strict=True), start=1):
        codes, scales, *_ = ops.blockwise_quantize(
            moment, block_size=block_size, custom_book=book[:256]
        )
        tensors |= {f"state{number}": codes, f"absmax{number}": scales, f"qmap{number}": book}
    state = {"__bnb_optimizer_quant_state__": tensors} if nested else tensors
    group = {"params": [0], "lr": 0.01, "betas": betas, "eps": 1e-8, "weight_decay": 0.0}
    return {"state": {0: {"step": 7, **state}}, "param_groups": [group]}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("block_size", [256, 2048, 4096])
def test_peer_key_forms_and_block_sizes(device, block_size, nested):
    moments = torch.randn(9000), torch.rand(9000)
    books = ops.code_book("signed"), ops.code_book("unsigned")
    optimizer = optim.AdamW8bit(parameters([(9000,)], device, torch.bfloat16))
    optimizer.load_state_dict(peer_checkpoint(moments, books, block_size, nested))
    expected = peer_checkpoint(moments, books, block_size, nested=False)["state"][0]
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["block_size"] == block_size
    assert all(
        torch.equal(saved["state"][0][k].cpu(), torch.as_tensor(v)) for k, v in expected.items()
    )
    (param,) = train(optimizer, [0])
    assert optimizer.state[param]["step"] == 8


@pytest.mark.parametrize("book", [ops.code_book("signed"), torch.linspace(0, 2, 524)])
def test_a_foreign_book_is_reencoded(book):
    (param,), moment = parameters([(5000,)]), torch.rand(5000)
    optimizer = optim.RMSprop8bit([param])
    saved = peer_checkpoint([moment], [book], 2048, False, betas=(0.95, 0))
    optimizer.load_state_dict(saved)
    held, loaded = (
        ops.blockwise_dequantize(
            state["state1"], state["absmax1"], block_size=2048, custom_book=state["qmap1"][:256]
        )
        for state in (saved["state"][0], optimizer.state[param])
    )
    nearest = quaver.encode_moment(held, second=True, block_size=2048)
    assert torch.equal(
        loaded, torch.from_dlpack(quaver.decode_moment(*nearest, second=True, block_size=2048))
    )
    assert error(held, moment) < 0.01
    assert optimizer.param_groups[0]["alpha"] == 0.95


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("AdamW8bit", {}),
        ("Adam8bit", {"weight_decay": 0.5}),
        ("Lion8bit", {}),
        ("SGD8bit", {"momentum": 0.8}),
        ("RMSprop8bit", {"alpha": 0.9}),
        ("Adagrad8bit", {}),
        ("AdEMAMix8bit", {}),
    ],
)
def test_a_real_peer_run_goes_on(name, arguments):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    sizes = (100,), (64, 64)
    peer = getattr(bitsandbytes.optim, name)(parameters(sizes), lr=0.01, **arguments)
    params = train(peer, range(5))
    halfway = movement(params)
    ours = getattr(optim, name)(copy.deepcopy(params))
    ours.load_state_dict(through_a_file(peer.state_dict()))
    moved, expected = (movement(train(each, [5])) - halfway for each in (ours, peer))
    assert error(moved, expected) < 0.05


def test_peer_lars_keeps_its_velocity():
    (param,), momentum = parameters([(5000,)]), torch.randn(5000)
    optimizer = optim.LARS8bit([param])
    optimizer.load_state_dict(peer_checkpoint([momentum], [ops.code_book()], 256, True, (0.5, 0)))
    param.grad = torch.zeros_like(param)
    peer_step = 0.01 * 0.02 * param.detach().norm() * momentum / momentum.norm()
    optimizer.step()
    assert error(movement([param]), -0.5 * peer_step) < 0.02


def test_peer_state_with_one_scale_a_tensor():
    (param,), momentum = parameters([(4096,)]), torch.randn(4096)
    saved = peer_checkpoint([momentum], [ops.code_book()], 4096, False)
    saved["state"][0]["max1"] = saved["state"][0].pop("absmax1")
    optimizer = optim.Lion8bit([param])
    optimizer.load_state_dict(saved)
    state = optimizer.state[param]
    assert error(ops.blockwise_dequantize(state["state1"], state["absmax1"]), momentum) < 0.02


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(("name", "arguments"), [("SGD", {"dampening": 0.5}), ("RMSprop", {})])
def test_a_file_keeps_momentum_that_a_schedule_has_at_0(tmp_path, device, name, arguments, bits):
    def build(**options):
        model = torch.nn.ParameterList(parameters(device=device))
        return model, getattr(optim, f"{name}8bit")(model.parameters(), 0.02, **options)

    model, unbroken = build(momentum=0.9, optim_bits=bits, **arguments)
    train(unbroken, range(3))
    unbroken.param_groups[0]["momentum"] = 0.0
    qt.save(tmp_path / "run", model, unbroken)
    other, resumed = build()
    qt.load(tmp_path / "run", other, resumed)
    for optimizer in unbroken, resumed:
        train(optimizer, [3])
        optimizer.param_groups[0]["momentum"] = 0.9
    assert all_equal(train(resumed, [4, 5]), train(unbroken, [4, 5]))


@pytest.mark.parametrize(
    "kind", [optim.AdamW8bit, optim.CPULAMB8Bit, bnb.optim.PagedLion8bit, bnb.optim.Adagrad]
)
def test_a_pickle_names_public_modules_only(kind):
    optimizer = kind(parameters())
    train(optimizer, [0])
    data = pickle.dumps(optimizer)
    assert set(re.findall(rb"quaver[.\w]+", data)) < {b"quaver.torch.optim", b"quaver.compat.optim"}
    assert all_equal(train(pickle.loads(data), [1]), train(optimizer, [1]))
