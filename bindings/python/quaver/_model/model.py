"""The Model class."""

import enum
import os
import threading
import warnings
from array import array
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, Never, Self

import numpy as np
from numpy.typing import NDArray

from quaver import _native
from quaver._context import Context, context_for
from quaver._model.prompts import (
    Ids,
    Prompt,
    as_batch,
    checked_options,
    is_chat,
    pack_ids,
    pack_lists,
    plain,
)
from quaver._model.source import load_weights, open_source
from quaver._model.text import TEXT_FILES, TextStream, Tokenizer
from quaver._model.training import Training
from quaver._names import DTYPES, device_name, parse_device
from quaver._tensor import zeros
from quaver.errors import ArgumentError, DTypeError

_Token = tuple[int, int, int]  # the prompt's index, the id, and an _Ending


class _Ending(enum.IntEnum):
    NONE, STOP, LENGTH, CONTEXT = range(4)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.idle: list[object] = []  # the inference, with its cache, that its last job left


class Model(Training):
    """A whole model: a decoder, which gives logits and generates, or an encoder, which embeds.

    Threads may share it. Each keeps the key-value cache of its last prompts, so a chat's earlier
    turns aren't read again. A decoder can be fine-tuned: see `add_adapter`.
    """

    architecture: str  # the config's model_type
    format: str
    device: str
    dtype: str  # of the activations
    generates: bool  # a decoder
    vocabulary: int
    width: int
    context_length: int
    stop: list[int]  # its own end tokens
    nbytes: int  # of the weights
    cache_bytes_per_token: int
    _files: list[Path]  # that it was loaded from
    _threads: _ThreadState
    _max_batch: int
    _text_length: int
    _lower_case: bool

    def __init__(self, *arguments: Never) -> None:
        raise DTypeError("make a Model with quaver.Model.load")

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str],
        format: str = "int8_rotated",
        device: str = "auto",
        *,
        revision: str | None = None,
        max_batch: int = 32,
    ) -> Self:
        """Loads a Hugging Face folder or Hub model, and quantizes its weights as they are read.

        Args:
            format: any of Quaver's, or "float". A quantized checkpoint stays as it is.
            revision: the branch, tag or commit of a Hub model.
            max_batch: how many of a list's prompts are in progress at once.
        """
        context = context_for(device)
        if str(device) != "auto" and parse_device(device) != parse_device(context.device):
            context = Context(device)
        folder = open_source(os.fspath(source), revision)
        self = object.__new__(cls)
        self._handle = load_weights(folder, format, context)
        self._source, self._files = folder.name(), folder.loaded
        found = {name: folder.find(name) for name in TEXT_FILES}
        self._tokenizer = Tokenizer(
            {name: path.read_bytes() for name, path in found.items() if path}
        )
        self._threads, self._max_batch, self._parameters = _ThreadState(), max_batch, {}
        self._threads.idle.append(_native.inference_create(self._handle, max_batch))

        info = _native.model_describe(self._handle)
        self.architecture, self.format = info["architecture"], info["format"]
        self.device, self.dtype = device_name(info["device"]), DTYPES[info["dtype"]]
        self.generates, self.stop = info["generates"], array("i", info["stop"]).tolist()
        self.vocabulary, self.width = info["vocabulary"], info["width"]
        self.context_length, self.nbytes = info["context_length"], info["weight_bytes"]
        self.cache_bytes_per_token = info["cache_bytes_per_token"]
        self._text_length, self._lower_case = info["text_length"], info["lower_case"]
        return self

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder, tokenizer included, that loads to the same bits.

        It replaces an earlier save, and refuses a folder that holds any other checkpoint.
        """
        folder = os.path.expanduser(folder)
        _native.model_save(context_for(self.device), self._handle, os.fsencode(folder))
        files = self._tokenizer.files
        for name in TEXT_FILES if files else ():
            Path(folder, name).unlink(missing_ok=True)  # it may be stale, or a link into a cache
            if name in files:
                Path(folder, name).write_bytes(files[name])

    @property
    def has_chat_template(self) -> bool:
        """Whether a prompt may be a chat."""
        return self._tokenizer.template_text is not None

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids of a text, or of a chat up to the start of the model's reply."""
        given = plain(prompt)
        if isinstance(given, str):
            return self._tokenizer.encode(given.lower() if self._lower_case else given)
        if is_chat(given):
            return self._tokenizer.encode_chat(given)
        return array("i", pack_ids(given)).tolist()

    def detokenize(self, ids: Ids) -> str:
        """The text of these ids, without special tokens."""
        checked = array("i", pack_ids(plain(ids))).tolist()
        for index, each in enumerate(checked):
            if not 0 <= each < self.vocabulary:
                raise ArgumentError(f"the id {each} at index {index} is outside the vocabulary")
        return self._tokenizer.decode(checked)

    def logits(self, ids: Prompt) -> NDArray[np.float32]:
        """[len(ids), vocabulary]: row i scores the token that follows id i."""
        tokens = self.tokenize(ids)
        packed = pack_ids(tokens)
        # A prompt that C will refuse gets no memory.
        rows = len(tokens) if len(tokens) <= self.context_length else 0
        logits = zeros((rows, self.vocabulary), device="cpu")
        self._finish(self._start(_native.inference_start_logits, packed, logits))
        return logits.numpy()

    def embed(self, texts: str | Ids | Sequence[str | Ids]) -> NDArray[np.float32]:
        """[len(texts), width], pooled as the model's files say; [width] for a single text.

        A text is cut to the length that those files give, with a warning.
        """
        prompts, is_list = as_batch(texts)
        cut = []
        for index, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                text = prompt.lower() if self._lower_case else prompt
                prompts[index], was_cut = self._tokenizer.encode_cut(text, self._text_length)
                cut += [index] * was_cut
        embeddings = zeros((len(prompts), self.width), device="cpu")
        self._finish(self._start(_native.inference_start_embed, pack_lists(prompts), embeddings))
        if cut:
            which = f"text {cut[0]}" + (f" and {len(cut) - 1} more" if cut[1:] else "")
            warnings.warn(
                f"only the first {self._text_length} tokens of {which} count", stacklevel=2
            )
        rows: NDArray[np.float32] = embeddings.numpy()
        return rows if is_list else rows[0]

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 0,
        stop: Iterable[int | str] | None = None,
    ) -> Any:
        """Continues text or a chat (giving text), ids (giving the new ids), or a list of those.

        Args:
            temperature: 0 takes the likeliest token.
            top_k, top_p: draw from the k likeliest (0: all), and the fewest that add up to p.
            seed: the same seed gives the same draws.
            stop: ids, or special tokens' text, that end a reply; None means the model's own. The
                one that was met is the last of the new ids, and no part of the text.
        """
        prompts, is_list = as_batch(prompt)
        pieces: list[list[Any]] = [[] for _ in prompts]
        options = checked_options(max_new_tokens, temperature, top_k, top_p, seed)
        for index, piece in self._pieces(prompts, options, stop):
            pieces[index].append(piece)
        results = [
            "".join(made) if _gives_text(each) else made
            for each, made in zip(prompts, pieces, strict=True)
        ]
        return results if is_list else results[0]

    def stream(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 0,
        stop: Iterable[int | str] | None = None,
    ) -> Generator[Any, None, None]:
        """`generate`, piece by piece: text in whole characters, or one id at a time.

        A list of prompts gives pairs of a prompt's index and a piece. To cancel, stop reading.
        """
        prompts, is_list = as_batch(prompt)
        options = checked_options(max_new_tokens, temperature, top_k, top_p, seed)
        pieces = self._pieces(prompts, options, stop)
        return pieces if is_list else (piece for _, piece in pieces)

    def __repr__(self) -> str:
        return (
            f"quaver.Model({self.architecture!r}, format={self.format!r}, device={self.device!r}, "
            f"{self.nbytes / 1e6:,.1f} MB)"
        )

    def _pieces(
        self, prompts: list[Any], options: tuple[Any, ...], stop: Iterable[int | str] | None
    ) -> Generator[tuple[int, Any], None, None]:
        """Checks everything at once, and then generates as the result is read."""
        ids = pack_lists([self.tokenize(prompt) for prompt in prompts])
        streams = [
            TextStream(self._tokenizer, follows_text=isinstance(prompt, str))
            if _gives_text(prompt)
            else None
            for prompt in prompts
        ]
        tokens = self._start(_native.inference_start_generate, ids, *options, self._pack_stop(stop))
        return _as_pieces(tokens, streams, self.context_length)

    def _pack_stop(self, stop: Iterable[int | str] | None) -> bytes | None:
        if stop is None:
            return None
        tokens = stop if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        return pack_ids(
            self._tokenizer.special_id(token) if isinstance(token, str) else token
            for token in tokens
        )

    def _start(self, start: Callable[..., None], *arguments: Any) -> Generator[_Token, None, None]:
        """Starts a job. One that starts while another is being read gets its own inference."""
        idle = self._threads.idle
        inference = idle.pop() if idle else _native.inference_create(self._handle, self._max_batch)
        try:
            start(inference, *arguments)
        except BaseException:
            idle[:] = [inference]
            raise
        return _steps(context_for(self.device), inference, idle)

    @staticmethod
    def _finish(steps: Iterable[_Token]) -> None:
        for _ in steps:
            pass


def _gives_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or is_chat(prompt)


def _steps(
    context: Context, inference: object, idle: list[object]
) -> Generator[_Token, None, None]:
    try:
        done = False
        while not done:
            done, tokens, _ = _native.inference_step(context, inference)
            yield from tokens
    finally:
        idle[:] = [inference]


def _as_pieces(
    tokens: Generator[_Token, None, None], streams: list[TextStream | None], context_length: int
) -> Generator[tuple[int, Any], None, None]:
    try:
        for index, token, ending in tokens:
            stream = streams[index]
            if stream is None:
                yield index, token
            elif text := stream.add([token] * (ending != _Ending.STOP), is_last=bool(ending)):
                yield index, text
            if ending == _Ending.CONTEXT:
                message = (
                    f"a reply was cut short: the model's context holds {context_length} tokens"
                )
                warnings.warn(message, stacklevel=3)
    finally:
        tokens.close()
