"""What users store, in each form: stored.py FOLDER writes a format version's samples.

The samples are written once, by the release that brought the version. test_stored.py opens
them and expects the results in expected.safetensors, which that release computed from them.
"""

import contextlib
import os
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import quaver
import quaver.compat.bitsandbytes as bnb
import quaver.torch as qt
from quaver.compat import fused_dense

# Settings other than the defaults, which loading has to bring back.
OPTIMIZERS = {
    "Adam8bit": dict(betas=(0.8, 0.9), weight_decay=0.1, maximize=True),
    "AdamW8bit": dict(eps=1e-3, weight_decay=0.3, max_grad_norm=2.0, block_size=64),
    "SGD8bit": dict(momentum=0.8, nesterov=True, percentile_clipping=99),
    "RMSprop8bit": dict(alpha=0.9, momentum=0.5),
    "Adagrad8bit": dict(lr_decay=0.1, initial_accumulator_value=0.5),
    "Lion8bit": dict(betas=(0.8, 0.9), weight_decay=0.2),
    "AdEMAMix8bit": dict(alpha=3.0, t_alpha=10, t_beta3=10),
    "LAMB8bit": dict(weight_decay=0.1, max_trust_ratio=0.5),
    "LARS8bit": dict(momentum=0.8, trust_coefficient=0.5),
    "CPULAMB8Bit": dict(clamp_value=0.5, bias_correction=True),
}
SMALLEST_8BIT = 100
LAYER_OPTIONS = dict(threshold=2.5, mode="llm_int8", backward="int8")
# Quantizing a computed input could round differently on another CPU.
TRAINABLE_OPTIONS = dict(threshold=1.5, mode="weight_only", backward="int8")
GROUP_RATES = [0.1, 0.2, 0.3]
ARRAY_OVERRIDES = {1: {"lr": 0.1, "max_trust_ratio": 0.5}}  # that lr equals the shared one


def wave(shape, phase):
    """Values that don't depend on any random generator's version."""
    index = torch.arange(int(np.prod(shape)), dtype=torch.float64)
    return (3 * torch.sin(index * index * 0.37 + phase)).float().reshape(shape)


X = wave((3, 16), 0.0)


def new_model(with_options=False):
    model = nn.Sequential(
        qt.Int8Linear(16, 24, activation="gelu", **(LAYER_OPTIONS if with_options else {})),
        qt.Int8Linear(24, 16, trainable=True, **(TRAINABLE_OPTIONS if with_options else {})),
        qt.FusedDense(16, 16, activation="silu"),
        qt.quantize_(qt.FusedMLP(16, 8, 16, activation="swiglu"), mode="weight_only"),
        qt.FusedMLP(16, 8, 16, checkpoint_lvl=1),
        qt.FusedDense(16, 16),
        nn.BatchNorm1d(16, affine=False).eval(),  # whose version isn't 1
    )
    model[5].weight = model[2].weight
    return model


def new_facade_model():
    layer = bnb.nn.Linear8bitLt(16, 16, has_fp16_weights=False, threshold=2.5).to("cpu")
    return nn.Sequential(layer, fused_dense.FusedDense(16, 8), fused_dense.FusedMLP(8, 8))


def new_head(optimizer_name):
    """Its weight gets 8-bit state and its bias doesn't."""
    return nn.Linear(410 if optimizer_name == "CPULAMB8Bit" else 30, 10)


def step(optimizer, phase=9.0):
    """Takes a step on fixed gradients, and returns how all the parameters moved."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    before = [param.detach().clone() for param in params]
    for param in params:
        param.grad = wave(param.shape, phase)
        if hasattr(param, "placements"):
            param.grad = distribute_tensor(param.grad, param.device_mesh, param.placements)
    optimizer.step()
    optimizer.zero_grad()
    moves = [param.detach() - old for param, old in zip(params, before, strict=True)]
    return torch.cat([getattr(move, "full_tensor", move.clone)().flatten() for move in moves])


def trained(optimizer):
    for phase in range(3):
        step(optimizer, phase)
    return optimizer


@contextlib.contextmanager
def one_rank():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield dist.init_device_mesh("cpu", (1,))
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def sharded_parameter(values):
    with one_rank() as mesh:
        yield nn.Parameter(distribute_tensor(values, mesh, [Shard(0)]))


def write_models(folder):
    model, facade = new_model(with_options=True), new_facade_model()
    qt.save(folder / "model.safetensors", model, metadata={"note": "première"})
    torch.save({"model": model.state_dict(), "facade": facade.state_dict()}, folder / "models.pt")
    torch.save({"model": model, "facade": facade}, folder / "models.pickle")
    return {"model": model(X), "facade": facade(X), "first layer": model[0](X)}


def write_optimizers(folder):
    heads = {name: new_head(name) for name in [*OPTIMIZERS, "facade"]}
    optimizers = {}
    for name, options in OPTIMIZERS.items():
        kind, head = getattr(qt.optim, name), heads[name]
        optimizers[name] = kind(head.parameters(), lr=0.1, min_8bit_size=SMALLEST_8BIT, **options)
        qt.save(folder / f"{name}.safetensors", head, trained(optimizers[name]))
    optimizers["facade"] = trained(
        bnb.optim.Adam8bit(heads["facade"].parameters(), lr=0.1, min_8bit_size=SMALLEST_8BIT)
    )
    states = {name: (heads[name].state_dict(), optimizers[name].state_dict()) for name in heads}
    torch.save(states, folder / "optimizers.pt")
    pickled = {name: optimizers[name] for name in ("AdamW8bit", "facade")}
    torch.save(pickled, folder / "optimizers.pickle")
    return {f"step of {name}": step(optimizer) for name, optimizer in optimizers.items()}


def write_sharded_state(folder):
    """As torch.distributed.checkpoint holds it, with a scale for each cell of a row."""
    with sharded_parameter(wave((10, 24), 5.0)) as param:
        optimizer = trained(qt.optim.AdamW8bit([param], lr=0.1, min_8bit_size=0, block_size=64))
        saved = optimizer.state_dict()
        saved["state"] = {
            0: {
                key: value.full_tensor() if hasattr(value, "full_tensor") else value
                for key, value in saved["state"][0].items()
            }
        }
        torch.save((param.detach().full_tensor(), saved), folder / "sharded.pt")
        return {"step of sharded": step(optimizer)}


def new_array_optimizer(param):
    return quaver.Optimizer([param], "lamb", min_8bit_size=0, lr=0.1, clip_percentile=90)


def step_array(optimizer, phase=9.0):
    before = np.concatenate(optimizer.params)
    optimizer.step([wave(param.shape, phase).numpy() for param in optimizer.params])
    return torch.from_numpy(np.concatenate(optimizer.params) - before)


def write_arrays(folder):
    param = wave((300,), 5.0).numpy()
    optimizer = new_array_optimizer(param)
    for phase in range(3):
        step_array(optimizer, phase)
    halves = {"f16": X.half(), "bf16": X.bfloat16()}
    quaver.save(folder / "arrays.safetensors", {"param": param, **halves}, optimizer=optimizer)
    np.savez(folder / "arrays.npz", param=param, **optimizer.state_dict())
    return {"step of arrays": step_array(optimizer)}


def write_overrides(folder):
    params = {"param": wave((20,), 5.0).numpy(), "bias": wave((10,), 6.0).numpy()}
    optimizer = quaver.Optimizer(
        params.values(),
        "lamb",
        overrides=ARRAY_OVERRIDES,
        step_options={"max_grad_norm": 2.0},
        lr=0.1,
        max_trust_ratio=float("inf"),
    )
    step_array(optimizer, 0)
    quaver.save(folder / "overrides.safetensors", params, optimizer=optimizer)
    return {"step of overrides": step_array(optimizer)}


def write_loss_scale(folder):
    params = {"param": wave((20,), 5.0).numpy()}
    scaling = {"loss_scale": np.full(1, 512, "f"), "overflow": np.zeros(1, "f")}
    optimizer = quaver.Optimizer(
        params.values(),
        "sgd",
        lr=64.0,
        beta1=0.9,
        step_options={**scaling, "detect_overflow": True},
    )
    step_array(optimizer, 0)
    quaver.save(folder / "loss_scale.safetensors", params, optimizer=optimizer)
    return {"step of loss scale": step_array(optimizer)}


def new_grouped(head, rates):
    """The last group has no parameter."""
    members = [head.weight], [head.bias], []
    groups = [{"params": each, "lr": lr} for each, lr in zip(members, rates, strict=True)]
    return qt.optim.AdamW8bit(groups, min_8bit_size=SMALLEST_8BIT)


def write_groups(folder):
    head = new_head("AdamW8bit")
    optimizer = new_grouped(head, GROUP_RATES)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    qt.save(folder / "groups.safetensors", head, trained(optimizer))
    return {"step of groups": step(optimizer)}


def write_wide_book(folder):
    """Its second moments span eight decades within a block, and some momentum has been reset."""
    head = new_head("AdamW8bit")
    optimizer = qt.optim.AdamW8bit(head.parameters(), lr=0.1, min_8bit_size=SMALLEST_8BIT)
    head.weight.grad = 1e4 * wave(head.weight.shape, 1.0) * torch.logspace(-4, 0, 30)
    optimizer.step()
    trained(optimizer).state[head.weight]["state1"][0] = 0
    qt.save(folder / "wide_book.safetensors", head, optimizer)
    torch.save((head.state_dict(), optimizer.state_dict()), folder / "wide_book.pt")
    return {"step of wide book": step(optimizer)}


def run_rotated(layer):
    """Its bits are the same on every device, if the input's are."""
    x = (np.arange(3 * 70, dtype=np.float32).reshape(3, 70) * 37 % 101 - 50) / 8
    return torch.from_numpy(quaver.int8_linear(x, *layer[:2], **layer.options).numpy())


def write_rotated(folder):
    weight = quaver.Int8Weight.quantize(wave((6, 70), 1.0), "int8_rotated")
    layer = quaver.Int8Layer(weight, wave((6,), 2.0), {"activation": "relu"}, "int8")
    quaver.save(folder / "rotated.safetensors", {"fc": layer})
    return {"output of rotated": run_rotated(layer)}


# What each format version added.
WRITERS = {
    "v1": (write_models, write_optimizers, write_sharded_state, write_arrays, write_overrides),
    "v2": (write_loss_scale, write_rotated, write_overrides, write_groups, write_wide_book),
}

if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir()
    torch.manual_seed(0)
    expected = {}
    for write in WRITERS[destination.name]:
        expected |= {name: value.detach() for name, value in write(destination).items()}
    safetensors.torch.save_file(expected, destination / "expected.safetensors")
