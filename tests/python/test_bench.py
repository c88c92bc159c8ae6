"""The benchmark tool's judgement, and that its cases still run. Nothing here looks at a time."""

import dataclasses
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from bench import chart, report
from bench.case import Goal, Result, Row, across_shapes, cost, speedup


def run_bench(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "bench", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.mark.parametrize(
    ("ours", "as_speedup", "as_cost"),
    [
        (0.25, "aim met", "aim met"),
        (0.5, "met", "aim met"),
        (2, "MISSED", "met"),
        (3, "MISSED", "MISSED"),
    ],
)
def test_a_figure_is_judged_in_its_goals_direction(ours, as_speedup, as_cost):
    pair = Result("ours", [ours]), Result("peer", [1.0])
    assert speedup("", *pair, Goal(1.5, 3)).verdict == as_speedup
    assert cost("", *pair, Goal(2.5, 1.5)).verdict == as_cost


def test_shapes_combine_by_their_geometric_mean():
    assert speedup("", Result("ours", [1, 1]), Result("peer", [2, 8])).figure == pytest.approx(4)


@pytest.mark.parametrize("error", [0.5, math.nan])
def test_a_wrong_output_on_one_shape_fails_a_fast_row(error):
    ours = across_shapes([Result("ours", [1.0], each) for each in (0.01, error, 0.01)])
    row = speedup("case", ours, Result("peer", [9.0] * 3), Goal(1)).checked(0.1)
    assert row.verdict == "FAILED"

    rows = [row, Row("absent", note="no GPU")]
    text = report.to_json({"CPU": "any"}, rows)
    json.loads(text, parse_constant=pytest.fail)
    _, loaded = report.from_json(text)
    assert [report.table_row(r, True) for r in loaded] == [report.table_row(r, True) for r in rows]


def test_cases_run_at_tiny_sizes_with_right_outputs():
    names = "cpu-int8/M=1", "cpu-int8/gradient", "cpu-optim", "cpu-mlp", "gpu-int8/bf16/backward"
    run = run_bench("--smoke", "--no-peers", "--json", *names)
    assert run.returncode == 0, run.stdout + run.stderr
    errors = {row["name"]: row["ours"]["error"] for row in json.loads(run.stdout)["rows"]}
    assert 0 < errors["cpu-int8/M=1"] < 0.02
    assert "cpu-int8/M=16" not in errors


def test_an_unknown_case_is_named():
    run = run_bench("cpu-int9")
    assert run.returncode == 2
    assert "no case is named 'cpu-int9'" in run.stderr


def timed(name, figure, must=None, peer="torch"):
    return speedup(name, Result("ours", [1.0]), Result(peer, [figure]), Goal(must))


def drawn_rows(drawing):
    """Each row's words, the ends and colour of its bar, and where its must is marked."""
    for group in ElementTree.fromstring(drawing).iterfind("{*}g"):
        bar, must = group.find("{*}rect"), group.find("{*}polyline")
        left = None if bar is None else float(bar.get("x"))
        yield SimpleNamespace(
            words=[each.text for each in group.iterfind("{*}text")],
            ends=left and (left, left + float(bar.get("width"))),
            colour=left and bar.get("fill"),
            must=None if must is None else float(must.get("points").split(",")[0]),
        )


def test_a_chart_draws_wins_losses_and_missed_musts_apart_and_to_scale():
    rows = [
        timed("cpu/wins", 4, must=2),
        timed("cpu/loses over <a & b>", 0.5, peer="<a & b>"),
        timed("cpu/misses", 2, must=4),
        dataclasses.replace(timed("cpu/wrong", 9), failed=True),
    ]
    wins, loses, misses, wrong = drawn_rows(chart.draw({}, rows))
    one, two = misses.ends
    assert one < two
    assert wins.ends == pytest.approx((one, one + 2 * (two - one)), abs=0.3)
    assert loses.ends == pytest.approx((one - (two - one), one), abs=0.3)
    assert (wins.must, misses.must) == pytest.approx((two, wins.ends[1]), abs=0.3)
    assert len({wins.colour, loses.colour, misses.colour}) == 3

    assert wins.words == ["wins", "torch", "4.00", "2"]
    assert (loses.words, loses.must) == (["loses", "<a & b>", "0.500"], None)
    assert misses.words == ["misses", "torch", "2.00", "4, missed"]
    assert (wrong.words, wrong.ends) == (["wrong", "torch", "FAILED"], None)


def test_a_saved_reports_chart_has_its_speeds_and_says_what_is_left_out(tmp_path):
    pair = Result("ours", [1.0]), Result("peer", [2.0])
    rows = [
        timed("cpu/M=1", 3),
        timed("cpu/M=16", 2),
        cost("cpu/memory", *pair, unit="B"),
        cost("cpu/time over GEMMs", *pair),
        Row("cpu/gain", *pair, 0.99, Goal(0.95), "nats"),
        Row("cpu/absent", note="no peer"),
    ]
    saved, drawing = tmp_path / "report.json", tmp_path / "chart.svg"
    saved.write_text(report.to_json({"CPU": "Some Processor", "GPU": "an idle one"}, rows))
    run = run_bench("--show", saved, "--omit", "cpu/M=1", "--chart", drawing)
    assert run.returncode == 0, run.stderr
    text = drawing.read_text()
    assert [row.words for row in drawn_rows(text)] == [["M=16", "torch", "2.00"]]
    assert "CPU: Some Processor" in text and "idle" not in text
    assert "not drawn: 1 of the report's 2 speeds" in text
