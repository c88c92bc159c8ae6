"""FSDP2 on a single rank, which is all that NCCL allows one GPU. two_ranks.py has real shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import quaver.torch as qt
from quaver import errors
from reference import error
from two_ranks import Adapted, load, save, shard, trained


@pytest.fixture
def mesh(device, monkeypatch):
    for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(variable, "lo")
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh(device, (1,))
    dist.destroy_process_group()


def plain_layer(dtype):
    return nn.Linear(64, 129, bias=False, dtype=dtype)


def weights(model):
    local = (getattr(each, "_local_tensor", each) for each in trained(model))
    return torch.cat([each.detach().cpu().float().flatten() for each in local])


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize(
    ("block", "precision"), [(plain_layer, torch.float32), (Adapted, torch.float16)]
)
def test_a_resumed_run_follows_an_unsharded_one(device, mesh, tmp_path, block, precision, offload):
    policy = fsdp.CPUOffloadPolicy(device == "cuda") if offload else fsdp.OffloadPolicy()

    def started(sharded):
        torch.manual_seed(0)
        model = nn.Sequential(block(precision))
        model = shard(model, mesh, offload_policy=policy) if sharded else model.to(device)
        return model, qt.optim.AdamW8bit(trained(model), lr=0.01)

    def fit(model, optimizer, steps):
        for step in steps:
            x = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            model(x.to(device, precision)).float().square().mean().backward()
            optimizer.step()

    single, optimizer = started(sharded=False)
    start = weights(single)
    fit(single, optimizer, range(4))

    model, optimizer = started(sharded=True)
    fit(model, optimizer, range(2))
    save(model, optimizer, tmp_path)
    model, optimizer = started(sharded=True)
    fit(model, load(model, optimizer, tmp_path), range(2, 4))
    assert torch.uint8 in {state["state1"].dtype for state in optimizer.state.values()}
    assert error(weights(model) - start, weights(single) - start) < 0.05


class Reader(nn.Sequential):
    def forward(self, x):
        return self[0](x) + x @ self[0].weight.float().T


@pytest.mark.parametrize("format", ["int8", "int8_rotated"])
@torch.no_grad()
def test_sharded_codes_arent_taken_for_weights(device, mesh, format):
    model = Reader(qt.Int8Linear(64, 32, device=device, format=format))
    x = torch.randn(3, 64, device=device)
    expected, values = model(x), model[0].dequantize()
    qt.fully_shard(model, mesh=mesh, reshard_after_forward=True)
    for _ in range(2):
        weight = next(model.parameters())
        for misuse in torch.Tensor.float, lambda w: w.data.mul_(2), lambda w: w.detach() * 0.5:
            with pytest.raises(errors.UnsupportedError, match=r'layer "0".*full_tensor'):
                misuse(weight)
        assert torch.equal(weight.full_tensor().float(), values)
        assert torch.equal(model(x), expected)
    assert type(model.state_dict()["0.weight"]) is DTensor


@pytest.mark.parametrize("format", [None, "int8_rotated", "nf4"])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)  # two_ranks.py has the CPU
def test_fused_blocks_run_under_ddp_and_fsdp(device, mesh, format):
    import fused_models  # transformers takes seconds to import
    from quaver.hf import fuse_

    def made():
        return fused_models.adapted(fused_models.base(format=format)).train().to(device)

    def sharded(model):
        for block in model.model.model.layers:
            qt.fully_shard(block, mesh=mesh)
        return qt.fully_shard(model, mesh=mesh)

    expected = fused_models.step(fuse_(made()))
    recomputing = sharded(fuse_(made()))
    recomputing.gradient_checkpointing_enable()
    replicated = nn.parallel.DistributedDataParallel(fuse_(made()))
    for model in replicated, fuse_(sharded(made())), recomputing:
        for _ in range(2):
            fused_models.assert_close(fused_models.step(model), expected)
        fused_models.assert_fused(model)
