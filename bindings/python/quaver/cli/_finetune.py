"""`quaver finetune`: its options, its loop, and what it prints."""

import argparse
import contextlib
import dataclasses
import datetime
import json
import math
import os
import signal
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from quaver._model.model import Model
from quaver.cli._records import make_items, read_records
from quaver.cli._run import Run, Settings, claimed, saved_progress, stop_the_clock
from quaver.errors import ArgumentError

_LOG_SECONDS = 10  # between lines of progress, where they can't overwrite each other
_RECENT_STEPS = 10  # whose mean loss and speed are shown


def _number(kind: type, least: float, below: float = 2**31) -> Callable[[str], float]:
    def number(text: str) -> float:
        value: float = kind(text)
        if not least <= value < below:
            raise argparse.ArgumentTypeError(f"{text} must be at least {least} and below {below}")
        return value

    return number


def add_arguments(command: argparse.ArgumentParser) -> None:
    add, count, share = command.add_argument, _number(int, 1), _number(float, 0, 1)
    add("model", metavar="MODEL", help="a Hugging Face Hub name, or a folder")
    add("data", metavar="DATA", help='text, or JSON Lines with "text" or "messages"')
    add("out", metavar="OUT", help="a new or empty folder for the adapter, or a run to resume")
    length = command.add_mutually_exclusive_group().add_argument
    length("--epochs", type=count, default=1, metavar="N", help="passes over DATA (default 1)")
    length("--steps", type=count, metavar="N", help="a number of steps instead")
    add("--batch-size", type=count, default=8, metavar="N", help="records a step (default 8)")
    add("--lr", type=_number(float, 0), default=2e-4, help="the highest rate (default 2e-4)")
    add("--rank", type=count, default=8, metavar="R", help="of the adapter (default 8)")
    add("--alpha", type=_number(float, 0), help="scales it by ALPHA / R (default 2 R)")
    add("--dropout", type=share, default=0.0, metavar="P", help="of its input (default 0)")
    add(
        "--targets",
        type=lambda text: text.replace(",", " ").split(),
        metavar="NAMES",
        help="the layers to adapt, as q_proj,v_proj (default: all of the blocks')",
    )
    add(
        "--window",
        type=_number(int, 2),
        default=512,
        metavar="N",
        help="texts are cut into pieces of so many tokens (default 512); chats stay whole",
    )
    add("--held-out", type=share, default=0.05, metavar="SHARE", help="of DATA (default 0.05)")
    add(
        "--save-every",
        type=count,
        default=50,
        metavar="N",
        help="steps between checkpoints and held-out losses (default 50)",
    )
    add("--seed", type=_number(int, 0), default=0, metavar="N", help="default 0")
    add("--format", default="int8_rotated", help="of the frozen weights (default int8_rotated)")
    add(
        "--device", default="auto", help="cpu, cuda or cuda:N; auto (default) takes a GPU if it can"
    )
    add("--revision", help="the branch, tag or commit of a Hub model")
    add("--no-progress", dest="progress", action="store_false", help="print only the result")
    add("--json", action="store_true", help="print the result as JSON")
    command.set_defaults(run=run)


def _settings(options: argparse.Namespace) -> Settings:
    given = {field.name: getattr(options, field.name) for field in dataclasses.fields(Settings)}
    given["alpha"] = 2.0 * options.rank if options.alpha is None else options.alpha
    return Settings(**given)


class _Display:
    """Progress on stderr. Losing that, as when a terminal closes, doesn't end the run."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown, self._overwrites = is_shown, sys.stderr.isatty()
        self._recent: deque[tuple[float, int, float]] = deque(maxlen=_RECENT_STEPS)
        self._last_logged = -math.inf

    def say(self, text: str, end: str = "\n") -> None:
        if self._is_shown:
            with contextlib.suppress(OSError):
                print("\r\x1b[K" * self._overwrites + text, end=end, file=sys.stderr, flush=True)

    def show_step(self, step: int, steps: int, loss: float, ids: int, seconds: float) -> None:
        self._recent.append((loss, ids, seconds))
        loss, read, seconds = map(statistics.fmean, zip(*self._recent, strict=True))
        left = datetime.timedelta(seconds=round(seconds * (steps - step)))
        text = f"step {step}/{steps}  loss {loss:.4f}  {read / seconds:,.0f} tokens/s  {left} left"
        if self._overwrites:
            self.say(text, end="")
        elif step == steps or time.monotonic() >= self._last_logged + _LOG_SECONDS:
            self._last_logged = time.monotonic()
            self.say(text)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Lists the signals that ask to stop, so that a step is never cut in two. A second Ctrl-C
    doesn't wait for a checkpoint."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    stops = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    heeded = [each for each in stops if signal.getsignal(each) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, note) for number in heeded}
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _train(job: Run, steps: int, every: int, display: _Display, stops: list[int]) -> float | None:
    """Leaves a checkpoint of the last step taken, and gives its held-out loss."""

    def score() -> float | None:
        loss = job.held_out_loss(lambda: stops)
        if loss is not None:
            display.say(f"step {job.progress.step}/{steps}  held-out loss {loss:.4f}")
        return loss

    progress, loss = job.progress, None
    if progress.step == 0:
        job.save()  # finds out now whether OUT can be written
        progress.loss_before = score()
    elif progress.step >= steps:
        return score()
    while progress.step < steps and not stops:
        start = time.perf_counter()
        result = job.step(steps)
        display.show_step(progress.step, steps, *result, time.perf_counter() - start)
        if progress.step % every == 0 or progress.step == steps:
            job.save()
            loss = score()
    if stops:
        job.save()
    return loss


def _announce(job: Run, steps: int, device: str, display: _Display) -> None:
    done = job.progress.step
    display.say(
        f"{len(job.training):,} examples with {job.tokens:,} tokens to learn, and "
        f"{len(job.held_out):,} held out; {steps:,} steps on {device}"
        + (f", of which {done:,} are done" if done else "")
    )


def _print_result(job: Run, out: Path, loss: float | None, as_json: bool) -> None:
    step, before = job.progress.step, job.progress.loss_before
    if as_json:
        result = {"out": str(out.resolve()), "steps": step, "tokens": job.tokens}
        print(json.dumps({**result, "held_out_before": before, "held_out_after": loss}, indent=2))
        return
    print(f"Steps          {step:,}")
    if before is not None and loss is not None:
        print(f"Held-out loss  {before:.4f} -> {loss:.4f}")
    print(f"Saved          {out.resolve()}")


def run(options: argparse.Namespace) -> int:
    if not options.out:
        raise ArgumentError("OUT has no name")
    data, out = (Path(os.path.expanduser(each)) for each in (options.data, options.out))
    settings, display = _settings(options), _Display(options.progress)
    earlier = saved_progress(out, settings)  # refuses a folder before a download
    records = read_records(data)
    model = Model.load(options.model, options.format, options.device, revision=options.revision)
    if not model.generates:
        raise ArgumentError(f"{options.model} is an encoder; only language models are fine-tuned")
    stop_the_clock(model, earlier)
    items = make_items(model, data, records, options.window)
    del records
    with claimed(out), _deferred_signals() as stops:
        job = Run(model, items, out, settings, saved_progress(out, settings))
        steps = options.steps or options.epochs * job.steps_an_epoch
        _announce(job, steps, model.device, display)
        loss = _train(job, steps, options.save_every, display, stops)
    if stops:
        step = job.progress.step
        _Display(True).say(f"quaver: stopped and saved at step {step}; the same command resumes")
        return 128 + stops[0]
    _print_result(job, out, loss, options.json)
    return 0
