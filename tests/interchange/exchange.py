"""PyTorch's end of an exchange of one model and its optimizer with other languages.

    exchange.py write FOLDER            trains a little, and saves FOLDER/start.safetensors
    exchange.py check START RESULT...   loads each leg's result, and compares it with PyTorch's own

A leg, such as leg.c, loads START and runs the int8 layer "body" and the dense "head" on "x". It
takes STEPS steps of the head's saved optimizer on the mean cross-entropy against "targets". It
saves the model, the optimizer and, as "logits", its output from before those steps.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import quaver.torch as qt

STEPS = 5
ROWS, INPUTS, HIDDEN, CLASSES = 32, 64, 256, 20
CONTRACT = 1e-5  # for an f32 layer
# Between back ends a few codes of a moment may be one step off, which moves their updates a little.
TRAINING_BOUND = 2e-3


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = qt.Int8Linear(INPUTS, HIDDEN, activation="gelu")
        self.body.bias.requires_grad_(False)
        self.head = qt.FusedDense(HIDDEN, CLASSES)
        self.register_buffer("x", torch.randn(ROWS, INPUTS))
        self.register_buffer("targets", torch.randint(CLASSES, (ROWS,), dtype=torch.int32))
        self.register_buffer("logits", torch.zeros(ROWS, CLASSES))

    def forward(self) -> torch.Tensor:
        return self.head(self.body(self.x))

    def loss(self) -> torch.Tensor:
        return nn.functional.cross_entropy(self(), self.targets.long())


def train(model: Model, optimizer: torch.optim.Optimizer) -> None:
    for _ in range(STEPS):
        optimizer.zero_grad()
        model.loss().backward()
        optimizer.step()


def write(folder: Path) -> None:
    torch.manual_seed(0)
    model = Model()
    model.x[:, 3] *= 20  # an outlier column
    model.body.mode, model.body.threshold = "llm_int8", 5.0
    optimizer = qt.optim.AdamW8bit(
        model.head.parameters(), lr=4e-3, betas=(0.8, 0.99), weight_decay=0.1, max_grad_norm=0.5
    )
    train(model, optimizer)
    model.logits = model().detach()
    folder.mkdir(parents=True, exist_ok=True)
    qt.save(folder / "start.safetensors", model, optimizer)


def resume(*paths: Path) -> tuple[Model, torch.optim.Optimizer]:
    """The last file's model and optimizer. A result lacks the batch, which comes from the start."""
    model = Model()
    optimizer = qt.optim.AdamW8bit(model.head.parameters())
    qt.load(paths[0], model, optimizer)
    for path in paths[1:]:
        model.body = qt.Int8Linear(INPUTS, HIDDEN, activation="gelu")
        optimizer = qt.optim.AdamW8bit(model.head.parameters())
        loaded = qt.load(path, model, optimizer, strict=False)
        assert set(loaded.missing_keys) <= {"x", "targets"}, loaded
    return model, optimizer


def distance(result: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((result.double() - wanted.double()).norm() / wanted.double().norm()).item()


def check(start: Path, result: Path) -> None:
    before, _ = resume(start)
    ours, our_optimizer = resume(start)
    theirs, their_optimizer = resume(start, result)
    output_error = distance(theirs.logits, before.logits)
    assert output_error <= CONTRACT, f"the outputs differ by {output_error:.1e}"
    assert torch.equal(theirs.body(theirs.x), before.body(before.x)), "the int8 layer changed"
    assert their_optimizer.state[theirs.head.weight]["state1"].dtype == torch.uint8
    assert [int(state["step"]) for state in their_optimizer.state.values()] == [2 * STEPS] * 2

    errors = []
    train(ours, our_optimizer)
    assert theirs.loss() < 0.9 * before.loss(), "the leg didn't learn"
    for _ in "after the leg's steps", "after more steps from its state":
        for name, origin in before.head.named_parameters():
            moved = [model.head.get_parameter(name) - origin for model in (theirs, ours)]
            errors.append(distance(*moved))
        train(ours, our_optimizer)
        train(theirs, their_optimizer)
    assert max(errors) <= TRAINING_BOUND, f"the updates differ by {max(errors):.1e}"
    print(f"{result.name}: outputs within {output_error:.1e}, updates within {max(errors):.1e}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder]:
            write(Path(folder))
        case ["check", start, *results] if results:
            for result in results:
                check(Path(start), Path(result))
        case _:
            sys.exit(__doc__)
