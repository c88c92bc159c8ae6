"""The half of Model that fine-tunes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from quaver import _native
from quaver._context import context_for
from quaver._file import File
from quaver._model import checkpoint
from quaver._model.examples import Example, Marks, batch_examples
from quaver._model.prompts import Prompt, pack_lists, real_number, whole_number
from quaver._model.text import Tokenizer
from quaver._names import choice_index
from quaver._optimizer import Optimizer
from quaver._tensor import Array, Tensor, asarray, zeros
from quaver._writer import Writer, _add_optimizer, check_path
from quaver.errors import ArgumentError, CheckpointError, DTypeError

Batch = Prompt | Sequence[Prompt]
Counted = Marks | Sequence[Marks | None] | None
Folder = str | os.PathLike[str]


def _path(folder: Folder) -> Path:
    check_path(folder)
    if not os.fspath(folder):
        raise ArgumentError('the adapter\'s folder has no name; the current one is "."')
    return Path(os.path.expanduser(os.fsdecode(folder)))


def _divisor(divisor: int | None) -> int:
    """As C takes it, with 0 for the default."""
    if divisor is not None and whole_number("divisor", divisor, 63) < 1:
        raise ArgumentError(f"divisor is {divisor}; it must be at least 1")
    return int(divisor or 0)


class Training:
    device: str
    _handle: object
    _source: str  # by which PEFT finds the model
    _tokenizer: Tokenizer
    _parameters: dict[str, Tensor]

    def tokenize(self, prompt: Prompt) -> list[int]:
        raise NotImplementedError

    def add_adapter(
        self,
        rank: int = 8,
        alpha: float = 16,
        *,
        dropout: float = 0,
        targets: str | Iterable[str] | None = None,
        seed: int = 0,
        base_model: str | None = None,
    ) -> None:
        """Adds a LoRA adapter, which every call then applies. It changes no output until trained.

        Args:
            alpha: its output is multiplied by alpha / rank.
            dropout: of its input, in `loss_with_grad`.
            targets: ends of layers' names, as "q_proj"; by default all the blocks' linear ones.
            seed: of its first values, and of dropout.
            base_model: the name by which PEFT finds the model; by default its Hub name or path.
        """
        names = (targets,) if isinstance(targets, str) else tuple(targets or ())
        if targets is not None and not (names and all(isinstance(each, str) for each in names)):
            raise ArgumentError(f"targets is {targets!r}; expected layers' names, or None for all")
        numbers = (
            whole_number("rank", rank, 31),
            real_number("alpha", alpha),
            real_number("dropout", dropout),
            whole_number("seed", seed, 64),
        )
        if not isinstance(base_model, str | None):
            raise DTypeError(f"base_model is {base_model!r}; expected a str")
        source = self._source if base_model is None else base_model
        self._change(_native.model_add_adapter, *numbers, names, source)

    def parameters(self) -> list[Tensor]:
        """The adapter's f32 matrices, for an `Optimizer`. They share the model's memory."""
        return list(self._parameters.values())

    def named_parameters(self) -> dict[str, Tensor]:
        """The same by their names in PEFT's weights file."""
        return dict(self._parameters)

    def loss(self, batch: Batch, *, counted: Counted = None, divisor: int | None = None) -> float:
        """The mean of -log p(token) over the tokens that count, without dropout or gradients.

        Args:
            batch: texts, chats or id lists, of any lengths. Of a chat only the replies count.
            counted: for each item, None or a mark for each of its ids: whether it counts.
            divisor: of the summed loss, in place of the number of tokens that count.
        """
        return self._loss(self._examples(batch, counted), _divisor(divisor))

    def loss_with_grad(
        self,
        batch: Batch,
        *,
        counted: Counted = None,
        divisor: int | None = None,
        add_to: Sequence[Array] | None = None,
        recompute: bool | None = None,
    ) -> tuple[float, list[Tensor]]:
        """`loss` with dropout, and its gradient for each of `parameters()`.

        Args:
            divisor: of the summed loss. For one step of several batches, their `count_tokens`.
            add_to: an earlier batch's gradients, which get this one's added and are returned.
            recompute: whether the backward pass runs each block again, to the same bits, in place
                of keeping its activations. By default it does where they would take much memory.
        """
        if not self._parameters:
            raise ArgumentError("the model has no adapter; call add_adapter or load_adapter first")
        divisor = _divisor(divisor)
        choice = choice_index("recompute", recompute, (None, False, True))
        examples = self._examples(batch, counted)
        if add_to is None:
            gradients = [zeros(each.shape, each.dtype, self.device) for each in self.parameters()]
        else:
            gradients = [asarray(each) for each in add_to]
        loss = self._loss(examples, divisor, add_to is not None, choice, tuple(gradients))
        for gradient in gradients:
            gradient._context = context_for(self.device)
        return loss, gradients

    def count_tokens(self, batch: Batch, *, counted: Counted = None) -> int:
        """How many of a batch's tokens count in its loss."""
        return sum(example.tokens for example in self._examples(batch, counted))

    def save_adapter(self, folder: Folder, *, optimizer: Optimizer | None = None) -> None:
        """Writes PEFT's files, and the optimizer's state beside them, all or none.

        They replace an earlier save's, its optimizer's included. Other files stay.
        """
        self._save_adapter(_path(folder), optimizer, {})

    def load_adapter(self, folder: Folder, *, optimizer: Optimizer | bool = False) -> Any:
        """Loads a folder of PEFT's. A failure changes nothing.

        If the model has an adapter of the same layers and ranks, the values go into its tensors.

        Args:
            optimizer: True returns the saved `Optimizer`. One that is given takes the saved state
                and options, and is returned.
        """
        path = _path(folder)
        if not isinstance(optimizer, Optimizer | bool | None):
            raise DTypeError(f"optimizer is {optimizer!r}; expected an Optimizer, True or False")
        with checkpoint.reading(path):
            if not optimizer:
                self._change(_native.model_load_adapter, os.fsencode(path))
                return None
            if not (path / checkpoint.OPTIMIZER).exists():
                raise CheckpointError(f"{path} was saved without an optimizer; make a new one")
            with File(path / checkpoint.OPTIMIZER) as file:
                if optimizer is True:
                    return self._load_with_optimizer(path, file, None)
                saved = self._load_with_optimizer(path, file, self._names_of(optimizer))
        vars(optimizer).update(vars(saved))
        return optimizer

    def merge_adapter(self) -> None:
        """Adds the adapter to the weights, in their own format, and removes it."""
        self._change(_native.model_merge_adapter)

    def remove_adapter(self) -> None:
        """Drops the adapter, if there is one."""
        self._change(lambda _, handle: _native.model_remove_adapter(handle))

    def _change(self, change: Any, *arguments: object) -> None:
        context = context_for(self.device)
        try:
            change(context, self._handle, *arguments)
        finally:  # Ctrl-C may come right after the change
            handles = _native.model_parameters(self._handle)
            kept = self._parameters
            if not handles:
                for each in kept.values():
                    each._is_dropped = True
            # An adapter that is loaded over another goes into the same tensors.
            self._parameters = {
                key: kept[key] if key in kept else Tensor._adopt(each, context)
                for key, each in handles.items()
            }

    def _examples(self, batch: Batch, counted: Counted) -> list[Example]:
        return batch_examples(batch, counted, self._tokenizer, self.tokenize)

    def _loss(
        self,
        examples: Sequence[Example],
        divisor: int = 0,
        accumulate: bool = False,
        recompute: int = 0,
        gradients: tuple[Tensor, ...] | None = None,
    ) -> float:
        ids = pack_lists([example.ids for example in examples])
        counted = b"".join(example.counted for example in examples)
        options = counted, divisor, accumulate, recompute
        return _native.model_loss(context_for(self.device), self._handle, ids, *options, gradients)

    def _names_of(self, optimizer: Optimizer) -> list[str]:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"optimizer is a {type(optimizer).__name__}, not a quaver.Optimizer")
        names = {tensor._address: name for name, tensor in self._parameters.items()}
        for position, param in enumerate(optimizer.params):
            if param._address not in names:
                raise ArgumentError(
                    f"the optimizer's parameter {position} isn't one of the adapter's; make the "
                    "optimizer from parameters() after adding or loading the adapter"
                )
        return [names[param._address] for param in optimizer.params]

    def _save_adapter(
        self, folder: Path, optimizer: Optimizer | None, metadata: Mapping[str, str]
    ) -> None:
        if not self._parameters:
            raise ArgumentError("the model has no adapter to save")
        if (folder / "config.json").exists():  # C only sees the hidden folder that it writes to
            raise ArgumentError(
                f"{folder} holds a model, which would then load only with the adapter; choose a "
                "folder of the adapter's own"
            )
        names = [] if optimizer is None else self._names_of(optimizer)
        with checkpoint.writing(folder) as new:
            _native.model_save_adapter(context_for(self.device), self._handle, os.fsencode(new))
            if optimizer is not None:
                with Writer(metadata) as writer:
                    _add_optimizer(writer, optimizer, names)
                    writer.begin(new / checkpoint.OPTIMIZER)
                    writer.finish()

    def _load_with_optimizer(self, folder: Path, file: File, names: list[str] | None) -> Optimizer:
        def read_optimizer() -> Optimizer:
            saved = set(file.optimized)
            chosen = names or [name for name in self._parameters if name in saved]
            if misfits := sorted(saved ^ set(chosen)):
                raise CheckpointError(
                    f"{folder / checkpoint.OPTIMIZER} is for other parameters: see {misfits[0]}"
                )
            return file.load_optimizer({name: self._parameters[name] for name in chosen})

        # Reading the optimizer changes nothing, but needs the parameters.
        optimizer = read_optimizer() if self._parameters else None
        self._change(_native.model_load_adapter, os.fsencode(folder))
        try:
            return optimizer or read_optimizer()
        except BaseException:
            self.remove_adapter()
            raise
