"""Measures Quaver beside its peers. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import importlib
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from bench import chart, hardware, peers, report
from bench.case import Case, Row, Settings, UnavailableError

SUITES = (
    *("cpu-int8", "cpu-optim", "cpu-mlp", "cpu-growth", "cpu-decode", "cpu-model", "cpu-experts"),
    *("gpu-int8", "gpu-rotated", "gpu-model", "gpu-llama", "gpu-lora", "gpu-optim", "gpu-mlp"),
    *("cpu-fine-tune", "gpu-experts", "gpu-fused", "gpu-backward", "gpu-generations"),
    *("gpu-fourbit", "web", "quality"),
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"a suite ({', '.join(SUITES)}), `cpu`, `gpu`, or the start of a case's name, with * "
        "as a wildcard (default: everything)",
    )
    add("--list", action="store_true", help="name the chosen cases and run nothing")
    add("--quick", action="store_true", help="3 rounds in place of 9")
    add("--no-peers", action="store_true", help="compare with float PyTorch only")
    add("--without", action="append", default=[], choices=peers.NAMES, help="leave one peer out")
    add("--threads", type=int, help="CPU threads for every contender (default: PyTorch's)")
    add("--text", type=Path, metavar="FILE", help="for the quality suite")
    add("--smoke", action="store_true", help="check the benchmarks at tiny sizes, even without GPU")
    add("--save", type=Path, metavar="FILE", help="also write the report there, as JSON")
    add("--show", type=Path, metavar="FILE", help="print a saved report and run nothing")
    add("--omit", action="append", default=[], metavar="NAME", help="with --show: not these rows")
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", help="print JSON")
    style.add_argument("--markdown", action="store_true", help="print a Markdown table")
    style.add_argument("--chart", type=Path, metavar="FILE", help="with --show: draw speeds as SVG")
    return parser


def _matches(name: str, pattern: str) -> bool:
    """Patterns end at a separator, so that M=1 doesn't choose M=16."""
    return any(fnmatch.fnmatchcase(name, pattern.rstrip("/") + end) for end in ("", "[-/ ]*"))


def _skip_for_lack_of_gpu() -> list[Row]:
    raise UnavailableError("PyTorch finds no GPU")


def _suite_cases(suite: str, arguments: argparse.Namespace) -> Iterator[Case]:
    on_gpu = torch.cuda.is_available() and not suite.startswith(("cpu", "web"))
    settings = Settings(
        device=torch.device("cuda" if on_gpu else "cpu"),
        rounds=1 if arguments.smoke else 3 if arguments.quick else 9,
        without=frozenset(peers.NAMES if arguments.no_peers else arguments.without),
        smoke=arguments.smoke,
        text=arguments.text,
    )
    runnable = on_gpu or arguments.smoke or not suite.startswith("gpu")
    module = importlib.import_module(f"bench.suites.{suite.replace('-', '_')}")
    for case in module.cases(settings):
        yield Case(f"{suite}/{case.name}", case.run if runnable else _skip_for_lack_of_gpu)


def _run(case: Case) -> Iterator[Row]:
    """The case's rows. What goes wrong in one case is reported, and the others still run."""
    torch.manual_seed(0)
    try:
        for row in case.run():
            yield dataclasses.replace(row, name=f"{case.name} {row.name}".strip())
    except (UnavailableError, ModuleNotFoundError) as error:
        yield Row(case.name, note=str(error))
    except Exception as error:
        traceback.print_exc(limit=-3)
        yield Row(case.name, note=peers.first_line(error), failed=True)


def _measure(cases: Sequence[Case], smoke: bool) -> Iterator[Row]:
    for case in cases:
        for row in _run(case):
            # At tiny sizes a figure means nothing.
            yield dataclasses.replace(row, figure=None) if smoke else row


def _choose_saved(
    parser: argparse.ArgumentParser, saved: Sequence[Row], names: list[str], omitted: list[str]
) -> list[Row]:
    for pattern in (*names, *omitted):
        if not any(_matches(row.name, pattern) for row in saved):
            parser.error(f"no row of the report is named '{pattern}'")
    chosen = (row for row in saved if any(_matches(row.name, p) for p in names or ["*"]))
    return [row for row in chosen if not any(_matches(row.name, p) for p in omitted)]


def _draw(
    parser: argparse.ArgumentParser,
    path: Path,
    machine: dict[str, str],
    saved: Sequence[Row],
    chosen: Sequence[Row],
) -> None:
    rows = chart.speeds(chosen)
    if not rows:
        parser.error("none of these rows is a measured speed, so there is nothing to draw")
    try:
        path.write_text(chart.draw(machine, rows, len(chart.speeds(saved)) - len(rows)), "utf-8")
    except OSError as error:
        parser.error(f"can't write {path}: {error.strerror}")


def _replace(path: Path, text: str) -> None:
    """Whole or not at all, whenever the run is stopped."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


def main() -> int:
    """Returns 1 if a case failed or gave a wrong output."""
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.threads is not None:
        if arguments.threads < 1:
            parser.error(f"--threads is {arguments.threads}; it must be at least 1")
        torch.set_num_threads(arguments.threads)
    if not arguments.show and (arguments.chart or arguments.omit):
        parser.error("--chart and --omit work on a saved report, which --show names")

    pending: Iterable[Row]
    if arguments.show:
        try:
            machine, saved = report.from_json(arguments.show.read_text())
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"can't read a report from {arguments.show}: {peers.first_line(error)}")
        pending = _choose_saved(parser, saved, arguments.names, arguments.omit)
        if arguments.chart:
            _draw(parser, arguments.chart, machine, saved, pending)
            return int(any(row.failed for row in pending))
    else:
        patterns = arguments.names or ["*"]
        cases = [case for suite in SUITES for case in _suite_cases(suite, arguments)]
        for pattern in patterns:
            if not any(_matches(case.name, pattern) for case in cases):
                parser.error(f"no case is named '{pattern}'; --list shows them")
        cases = [case for case in cases if any(_matches(case.name, p) for p in patterns)]
        if arguments.list:
            print("\n".join(case.name for case in cases))
            return 0
        machine, pending = hardware.describe(), _measure(cases, arguments.smoke)

    rows: list[Row] = []
    if arguments.save:
        try:
            arguments.save.touch()
        except OSError as error:
            parser.error(f"can't write {arguments.save}: {error.strerror}")
        if not arguments.save.is_file():
            parser.error(f"can't write {arguments.save}: it isn't a regular file")
    if not arguments.json:
        print(report.heading(machine, arguments.markdown), flush=True)
    for row in pending:
        rows.append(row)
        if not arguments.json:
            print(report.table_row(row, arguments.markdown), flush=True)
        if arguments.save:  # after every row, so that a run that is cut short loses nothing
            _replace(arguments.save.resolve(), report.to_json(machine, rows))
    if arguments.json:
        print(report.to_json(machine, rows))
    return int(any(row.failed for row in rows))


if __name__ == "__main__":
    sys.exit(main())
