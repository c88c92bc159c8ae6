"""`quaver generate`: a reply to one prompt, or a chat."""

import argparse
import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from quaver._model.model import Model
from quaver._model.prompts import Prompt
from quaver.errors import ArgumentError

_Messages = list[dict[str, str]]
_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder")
    add("prompt", metavar="PROMPT", nargs="?", help="without one, each line of input is a turn")
    add("--max-new-tokens", type=int, default=512, metavar="N", help="of a reply (default 512)")
    add("--temperature", type=float, default=0, metavar="T", help="default 0: the likeliest token")
    add("--top-k", type=int, default=0, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, default=1, metavar="P", help="and the fewest that add up to P")
    add("--seed", type=int, default=0, metavar="N", help="of the draws (default 0)")
    manner = command.add_mutually_exclusive_group().add_argument
    manner("--system", metavar="TEXT", help="a system message to start the chat with")
    manner("--raw", action="store_true", help="continue PROMPT as text, without the chat template")
    add("--adapter", metavar="FOLDER", help="a LoRA adapter in PEFT's files, as finetune writes")
    add("--format", default="int8_rotated", help="int8_rotated (default), int8, nf4, fp4 or float")
    add("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")
    add("--revision", help="the branch, tag or commit of a Hub model")
    command.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.raw and options.prompt is None:
        raise ArgumentError("--raw needs a PROMPT to continue")
    for file, errors in (sys.stdout, "replace"), (sys.stdin, "surrogateescape"):
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors=errors)  # the terminal's encoding may lack some characters
    model = Model.load(options.model, options.format, options.device, revision=options.revision)
    if options.adapter is not None:
        model.load_adapter(options.adapter)
    model.generate([], **_sampling(options))  # refuses bad options before anything is typed
    opening = [] if options.system is None else [{"role": "system", "content": options.system}]
    if options.prompt is None:
        _chat(model, opening, options)
    elif opening or (model.has_chat_template and not options.raw):
        _reply(model, [*opening, {"role": "user", "content": options.prompt}], options, [])
    else:
        _reply(model, options.prompt, options, [])


def _sampling(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _SAMPLING}


def _reply(model: Model, prompt: Prompt, options: argparse.Namespace, pieces: list[str]) -> None:
    """Prints it as it is made. `pieces` keeps what was printed if that is interrupted."""
    stream = model.stream(prompt, **_sampling(options))
    try:
        for piece in stream:
            pieces.append(piece)
            print(piece, end="", flush=True)
    finally:
        stream.close()
        print(flush=True)


def _turns(is_typed: bool) -> Iterator[str]:
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() its editing keys)
        print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " * is_typed).removeprefix("\ufeff").strip():
                yield line


def _fitting(model: Model, opening: _Messages, turns: _Messages, room: int) -> _Messages:
    """The last turns, without as many of the oldest as it takes to leave `room` for a reply."""
    first = 0
    while first + 1 < len(turns) and (
        len(model.tokenize(opening + turns[first:])) + room > model.context_length
    ):
        first += 2
    if first:
        warnings.warn("the model's context is full, so it forgets the oldest turns", stacklevel=1)
    return turns[first:]


def _chat(model: Model, opening: _Messages, options: argparse.Namespace) -> None:
    if not model.has_chat_template:
        raise ArgumentError(f"{options.model} has no chat template; give a PROMPT to continue")
    is_typed = sys.stdin.isatty()
    room = min(options.max_new_tokens, model.context_length // 4)
    turns: _Messages = []
    for line in _turns(is_typed):
        pieces: list[str] = []
        try:
            asked = _fitting(model, opening, [*turns, {"role": "user", "content": line}], room)
            _reply(model, opening + asked, options, pieces)
        except (KeyboardInterrupt, ArgumentError) as error:
            if not is_typed:
                raise
            if isinstance(error, ArgumentError):
                print(f"quaver: error: {error}", file=sys.stderr)
            if not pieces:
                continue
        turns = [*asked, {"role": "assistant", "content": "".join(pieces)}]
