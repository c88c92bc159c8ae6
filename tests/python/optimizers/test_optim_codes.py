"""What 8-bit codes mean in each front end: uneven gradients, resets, and state from elsewhere."""

import copy
import pickle

import numpy as np
import pytest
import torch

import quaver
import quaver.compat.bitsandbytes as bnb
import quaver.compat.bitsandbytes.functional as F
from quaver.torch import functional as ops
from quaver.torch import optim
from reference import all_equal, error, parameters, set_gradients, train

SIZE = 4096
LOUD = torch.arange(SIZE) % 256 == 0


class OneByOne(bnb.optim.Adam8bit):
    def update_step(self, group, p, gindex, pindex):
        super().update_step(group, p, gindex, pindex)


ADAMS = [optim.Adam8bit, bnb.optim.Adam8bit, OneByOne]


def uneven_steps(optimizer, steps):
    """The quiet values' movement, beside one in each block whose gradients are 1e5 times theirs."""
    (param,) = optimizer.param_groups[0]["params"]
    before = param.detach().clone()
    for step in steps:
        set_gradients([param], step)
        param.grad.add_(2)[LOUD] *= 1e5
        optimizer.step()
    return (param.detach() - before).cpu()[~LOUD]


def second_by_formula(state):
    return ops.blockwise_dequantize(state["state2"], state["absmax2"], custom_book=state["qmap2"])


@pytest.mark.parametrize("kind", ADAMS)
def test_quiet_values_keep_their_step_size_through_every_checkpoint(device, kind):
    exact = torch.optim.Adam(parameters([(SIZE,)], device))
    ours, resumed, from_torch = (kind(parameters([(SIZE,)], device)) for _ in range(3))
    for optimizer in exact, ours:
        uneven_steps(optimizer, range(30))
    (wanted,), (state,) = exact.state.values(), ours.state.values()
    for second in second_by_formula(state), ours.torch_state_dict()["state"][0]["exp_avg_sq"]:
        assert (second / wanted["exp_avg_sq"]).mean().item() == pytest.approx(1, abs=0.15)

    resumed.param_groups[0]["params"][0].data.copy_(ours.param_groups[0]["params"][0])
    resumed.load_state_dict(ours.state_dict())
    from_torch.load_state_dict(exact.state_dict())
    pickled = pickle.loads(pickle.dumps(ours))
    wanted, moved, *same, converted = (
        uneven_steps(each, range(30, 40)) for each in (exact, ours, resumed, pickled, from_torch)
    )
    assert all_equal(same, [moved, moved])
    for each in moved, converted:
        assert (each.mean() / wanted.mean()).item() == pytest.approx(1, abs=0.15)


def test_bitsandbytes_reads_the_wide_book_and_gives_it_back(device):
    peer = pytest.importorskip("bitsandbytes")
    ours, back = (bnb.optim.Adam8bit(parameters([(SIZE,)], device)) for _ in range(2))
    uneven_steps(ours, range(30))
    theirs = peer.optim.Adam8bit(parameters([(SIZE,)], device))
    theirs.load_state_dict(ours.state_dict())
    assert error(uneven_steps(theirs, [30]), uneven_steps(ours, [30])) < 1e-3
    back.load_state_dict(theirs.state_dict())
    assert error(uneven_steps(back, [31]), uneven_steps(theirs, [31])) < 1e-3


@pytest.mark.parametrize("kind", ADAMS)
def test_state_by_the_unsigned_book_changes_its_qmap_with_its_first_step(device, kind):
    second, books = torch.rand(SIZE), {"qmap1": ops.code_book(), "qmap2": ops.code_book("unsigned")}
    state = {"step": 5, **books}
    state["state1"], state["absmax1"], *_ = ops.blockwise_quantize(torch.randn(SIZE))
    state["state2"], state["absmax2"], *_ = ops.blockwise_quantize(second, book="unsigned")
    stepped, idle = params = parameters([(SIZE,)] * 2, device)
    optimizer = kind(params)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state, 1: dict(state)}})
    stepped.grad = torch.zeros_like(stepped)
    for _ in range(2):
        for param in params:
            assert error(second_by_formula(optimizer.state[param]), second) < 0.04
        optimizer.step()
    assert (optimizer.state[stepped]["absmax2"] < 0).all()
    assert torch.equal(optimizer.state[idle]["qmap2"].cpu(), books["qmap2"])


def test_the_update_function_leaves_state_in_its_callers_book(device):
    (param,), books = parameters([(SIZE,)], device), ("signed", "unsigned")
    codes = [torch.zeros(SIZE, dtype=torch.uint8, device=device) for _ in books]
    scales = [torch.zeros(SIZE // 256, device=device) for _ in books]
    maps = [ops.code_book(book, device) for book in books]
    set_gradients([param], 0)
    numbers = 0.9, 0.999, 0.0, 0.0, 1e-8, 1, 1e-2
    F.optimizer_update_8bit_blockwise(
        "adam", param.grad, param.data, *codes, *numbers, *maps, *scales
    )
    for *held, book, wanted in zip(
        codes, scales, books, [param.grad / 10, param.grad**2 / 1000], strict=True
    ):
        assert error(ops.blockwise_dequantize(*held, book=book), wanted) < 0.03


@pytest.mark.parametrize("package", [optim, bnb.optim])
@pytest.mark.parametrize("name", ["SGD", "Lion", "LARS", "RMSprop", "Adam", "AdEMAMix"])
def test_partly_zeroed_state_moves_nothing(device, package, name):
    options = {"momentum": 0.9} if name in ("SGD", "LARS", "RMSprop") else {}
    optimizer = getattr(package, f"{name}8bit")(
        parameters([(SIZE,)], device), 0.1, weight_decay=0.0, **options
    )
    (param,) = train(optimizer, range(5))
    mask = torch.rand(SIZE, device=device) < 0.5
    for key in optimizer.state[param].keys() & {"state1", "state2"}:
        optimizer.state[param][key][..., mask] = 0
    if name == "SGD":
        momentum = optimizer.torch_state_dict()["state"][0]["momentum_buffer"]
        assert not momentum[mask].any() and momentum[~mask].abs().mean() > 1
    before, resumed = param.detach().clone(), copy.deepcopy(optimizer)
    resumed.load_state_dict(optimizer.state_dict())
    for each in optimizer, resumed:
        (param,) = each.param_groups[0]["params"]
        param.grad = torch.zeros_like(param)
        each.step()
        each.step()
        assert torch.equal(param[mask], before[mask]) and not torch.equal(param, before)


@pytest.mark.parametrize("package", [optim, bnb.optim])
def test_a_run_whose_every_state_tensor_was_zeroed_resumes(device, package):
    ours, resumed = (package.Adam8bit(parameters([(SIZE,)], device)) for _ in range(2))
    (param,) = train(ours, range(3))
    for tensor in ours.state[param].values():
        tensor.zero_()
    train(ours, range(3))
    resumed.param_groups[0]["params"][0].data.copy_(param)
    resumed.load_state_dict(ours.state_dict())
    copied = copy.deepcopy(ours)
    moved, *same = (uneven_steps(each, [3]) for each in (ours, resumed, copied))
    assert all_equal(same, [moved, moved])


@pytest.mark.parametrize("kind", ADAMS)
def test_moments_are_rewritten_by_their_own_qmaps(device, kind):
    edited, untouched = (kind(parameters([(SIZE,)], device)) for _ in range(2))
    for optimizer in edited, untouched:
        train(optimizer, range(5))
    (state,) = edited.state.values()
    for n, factor in (1, 2), (2, 16):
        codes, held = state[f"state{n}"], {"code": state[f"qmap{n}"], "blocksize": 256}
        values = F.dequantize_blockwise(codes, absmax=state[f"absmax{n}"], **held) * factor
        F.quantize_blockwise(values, absmax=state[f"absmax{n}"], out=codes, **held)
        nested = F.quantize_blockwise(values, nested=True, **held)
        assert error(F.dequantize_blockwise(*nested), values) < 0.03
    moves = []
    for optimizer in edited, untouched:
        (param,) = optimizer.param_groups[0]["params"]
        before, param.grad = param.detach().clone(), torch.zeros_like(param)
        optimizer.step()
        moves.append(param.detach() - before)
    assert error(moves[0], moves[1] / 2) < 0.03


def test_state_made_ahead_of_the_first_step_names_the_right_book(device):
    early, usual = (bnb.optim.Adam8bit(parameters([(SIZE,)], device)) for _ in range(2))
    (group,) = early.param_groups
    early.init_state(group, group["params"][0], 0, 0)
    first, second = (each.state[train(each, range(3))[0]] for each in (early, usual))
    assert torch.equal(second_by_formula(first), second_by_formula(second))


def test_a_run_goes_on_alike_on_the_other_device(device):
    on_host = optim.AdEMAMix8bit(parameters([(SIZE,)]))
    elsewhere = optim.AdEMAMix8bit(parameters([(SIZE,)], device))
    for step, (source, target) in enumerate([(on_host, elsewhere), (elsewhere, on_host)]):
        uneven_steps(source, range(5))
        target.load_state_dict(source.state_dict())
        assert error(uneven_steps(target, [step]), uneven_steps(source, [step])) < 1e-3


def test_arrays_reset_and_decode_their_moments():
    param, gradient = np.zeros(SIZE, "f"), np.where(LOUD, 1e5, 1).astype("f")
    optimizer = quaver.Optimizer([param], "rmsprop", beta1=0.9)
    optimizer.step([gradient])
    saved = optimizer.state_dict()
    second = quaver.decode_moment(saved["0.second"], saved["0.second_scales"], second=True).numpy()
    np.testing.assert_allclose(second, 0.01 * gradient**2, rtol=0.25)
    by_book = saved["wide_book"].numpy()[saved["0.second"].numpy()]
    assert np.array_equal(by_book * -saved["0.second_scales"].numpy().repeat(256), second)
    codes, scales = quaver.encode_moment(second, second=True)
    assert np.array_equal(codes.numpy(), saved["0.second"].numpy())
    assert np.array_equal(scales.numpy(), saved["0.second_scales"].numpy())

    saved["0.first"].numpy()[::2] = 0
    optimizer.load_state_dict(saved)
    before = param.copy()
    optimizer.step([0 * gradient])
    assert np.array_equal(param == before, np.arange(SIZE) % 2 == 0)


@pytest.mark.parametrize("package", [optim, bnb.optim])
def test_one_list_may_span_devices(device, package):
    """The facade's also limits its updates, which takes a second step on each device."""
    options = {"max_unorm": 0.1} if package is bnb.optim else {}
    mixed = [*parameters(device=device), *parameters()]
    mixed = [mixed[0], mixed[4], mixed[2]]
    train(package.LAMB8bit(mixed, 0.1, **options), range(3))
    train(package.SGD8bit(mixed, 0.1, momentum=0.9, **options), range(3))
    alone = train(package.LAMB8bit(parameters(), 0.1, **options), range(3))
    train(package.SGD8bit(alone, 0.1, momentum=0.9, **options), range(3))
    for start, param, wanted in zip(parameters(), mixed, alone, strict=True):
        assert error(param.cpu() - start, wanted - start) < 0.01
