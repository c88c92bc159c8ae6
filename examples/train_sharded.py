"""Trains adapters on a frozen int8 network, with its weights and 8-bit LAMB state sharded by FSDP2.

    torchrun --nproc-per-node 2 examples/train_sharded.py --checkpoint run

Each rank takes a GPU if there are enough, and else all run on the CPU. Run it again with more
--steps, on any number of ranks, and it goes on from the checkpoint. The task is made up: to match
the network's outputs after a low-rank change to its weights.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh

import quaver.torch as qt

WIDTH, RANK, DEPTH, ROWS = 256, 16, 3, 64


class Block(nn.Module):
    """A frozen int8 MLP with a trained low-rank adapter beside it."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = qt.quantize_(qt.FusedMLP(WIDTH)).requires_grad_(False)
        self.down = nn.Linear(WIDTH, RANK, bias=False)
        self.up = nn.Linear(RANK, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Any:
        return x + self.mlp(x) + self.up(self.down(x))


def build(adapter_seed: int) -> nn.Sequential:
    """The same frozen weights on every call and every rank."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(DEPTH)))
    torch.manual_seed(adapter_seed)
    for param in model.parameters():
        if param.requires_grad:
            nn.init.normal_(param, std=0.05)
    return model


def start_ranks() -> torch.device:
    """Joins the other ranks, and returns this one's device."""
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def snapshot(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    """What a checkpoint holds, as this rank's shards."""
    weights, state = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": state, "step": step}


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Loads a checkpoint, and returns the number of steps that it has behind it."""
    saved = snapshot(model, optimizer, 0)
    load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    return int(saved["step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100, help="train until this step")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and save to")
    arguments = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")

    device = start_ranks()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,))
    teacher, model = build(adapter_seed=1).to(device), build(adapter_seed=2)
    for unit in *model, model:
        qt.fully_shard(unit, mesh=mesh)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = qt.optim.LAMB8bit(trained, lr=0.05, max_grad_norm=1.0)

    folder, first = arguments.checkpoint, 0
    if folder and (folder / ".metadata").exists():
        first = resume(model, optimizer, folder)
    for step in range(first, arguments.steps):
        generator = torch.Generator().manual_seed(step * ranks + rank)
        x = torch.randn(ROWS, WIDTH, generator=generator).to(device)
        with torch.no_grad():
            target = teacher(x)
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if folder and arguments.steps > first:
        save(snapshot(model, optimizer, arguments.steps), checkpoint_id=folder)
    dist.barrier()  # a collective that is still being cleaned up can abort the exit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
