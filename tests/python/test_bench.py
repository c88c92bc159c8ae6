"""The benchmark tool's judgement, and that its cases still run. Nothing here looks at a time."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from bench import report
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
