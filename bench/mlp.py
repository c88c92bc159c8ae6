"""The two-layer MLP's forward and backward passes, on either device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.nn import functional

import quaver.torch as qt
from bench import peers
from bench.case import OURS, Result, Row, Settings, cost, worst
from bench.timing import Contender, relative_error, time_in_turns
from quaver import Activation

ACTIVATIONS: tuple[Activation, ...] = ("gelu_approx", "sqrelu")
EAGER = "eager"
GEMMS = "six GEMMs"

Forward = Callable[..., torch.Tensor]


def _unfused(activation: Activation, x: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
    z = functional.linear(x, *parameters[:2])
    hidden = z.relu().square() if activation == "sqrelu" else functional.gelu(z, approximate="tanh")
    return functional.linear(hidden, *parameters[2:])


def _both_passes(
    forward: Forward, leaves: Sequence[torch.Tensor], grad_y: torch.Tensor
) -> list[torch.Tensor]:
    y = forward(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, grad_y)]


class Problem:
    """An MLP with biases and hidden = 4d, its input and its output's gradient."""

    def __init__(
        self, settings: Settings, rows: int, width: int, activation: Activation, dtype: torch.dtype
    ) -> None:
        self._settings, self._activation = settings, activation
        rows, width = settings.size(rows), settings.size(width)
        self._x = torch.randn(rows, width, dtype=dtype, device=settings.device, requires_grad=True)
        self._grad_y = torch.randn_like(self._x)
        self._fused = self._module(checkpoint_lvl=0)

    def _module(self, checkpoint_lvl: int) -> qt.FusedMLP:
        width = self._x.shape[1]
        with self._x.device:
            module = qt.FusedMLP(
                width, 4 * width, width, activation=self._activation, checkpoint_lvl=checkpoint_lvl
            )
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter, std=0.02)
        return module.to(self._x.dtype)

    def _leaves(self, module: qt.FusedMLP) -> list[torch.Tensor]:
        return [self._x, module.fc1.weight, module.fc1.bias, module.fc2.weight, module.fc2.bias]

    def _six_gemms(self) -> None:
        x, first, _, second, _ = (leaf.detach() for leaf in self._leaves(self._fused))
        hidden = x @ first.t()
        torch.mm(hidden, second.t())
        grad_hidden = self._grad_y @ second
        torch.mm(self._grad_y.t(), hidden)
        torch.mm(grad_hidden, first)
        torch.mm(grad_hidden.t(), x)

    @functools.cached_property
    def _references(self) -> list[torch.Tensor]:
        wide = [leaf.detach().double().requires_grad_() for leaf in self._leaves(self._fused)]
        return _both_passes(partial(_unfused, self._activation), wide, self._grad_y.double())

    def _contender(self, forward: Forward) -> Contender:
        """Both passes; the error is the worst of the output's and the five gradients'."""
        call = partial(_both_passes, forward, self._leaves(self._fused), self._grad_y)
        return Contender(call, worst(map(relative_error, call(), self._references)))

    def fused(self) -> Contender:
        """Quaver's two passes."""
        return self._contender(lambda x, *_: self._fused(x))

    def operand_bytes(self) -> int:
        """The bytes of what the two passes read."""
        return sum(tensor.nbytes for tensor in (*self._leaves(self._fused), self._grad_y))

    def time(self, lineup: peers.Lineup | None, turn: float) -> dict[str, Result]:
        """Times Quaver, eager PyTorch, the bare GEMMs and, given a lineup, torch.compile."""

        def unfused(function: Forward) -> Contender:
            return self._contender(partial(function, self._activation))

        contenders = {OURS: self.fused(), EAGER: unfused(_unfused)}
        contenders[GEMMS] = Contender(self._six_gemms)
        if lineup is not None:
            lineup.add(contenders, peers.COMPILE, lambda: unfused(peers.compiled(_unfused)))
        return time_in_turns(self._settings, contenders, turn)

    def memory_rows(self) -> Iterator[Row]:
        """The bytes kept between the passes at each checkpoint level, the input included."""

        def kept(forward: Forward, leaves: Sequence[torch.Tensor]) -> int:
            sizes = {}

            def note(tensor: torch.Tensor) -> torch.Tensor:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor.detach()

            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                forward(self._x)
            parameters = {leaf.untyped_storage().data_ptr() for leaf in leaves[1:]}
            return sum(size for address, size in sizes.items() if address not in parameters)

        leaves = self._leaves(self._fused)
        eager = kept(lambda x: _unfused(self._activation, x, *leaves[1:]), leaves)
        for level in range(3):
            module = self._module(level)
            ours = Result(OURS, [kept(module, self._leaves(module))])
            yield cost(f"checkpoint_lvl={level}", ours, Result(EAGER, [eager]), unit="B")
