"""FSDP2 on a single rank, which is all that NCCL allows one GPU. two_ranks.py has real shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

import quaver.torch as qt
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
