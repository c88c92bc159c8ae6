"""Turns the JSON of bench/convergence.c into a plot of AdamW and LAMB, and prints its table."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from bench.svg import GRID, RED, document, line, text

PLOTTED = {"adamw": "AdamW", "lamb": "LAMB"}
PANEL_WIDTH, HEIGHT = 380, 280
LEFT, RIGHT, TOP, BOTTOM = 55, 365, 35, 235
LOSS_TICK, STEP_TICKS = 0.25, 5
CURVES = {
    "32-bit state": ("curve_32bit", 'stroke="#9db7d5" stroke-width="5"'),
    "8-bit state": ("curve_8bit", f'stroke="{RED}" stroke-width="1.5"'),
}


def panel(method: dict[str, Any], steps: int, ticks: range) -> list[str]:
    def x_of(step: float) -> float:
        return LEFT + (RIGHT - LEFT) * step / steps

    def y_of(loss: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (loss / LOSS_TICK - ticks[0]) / (ticks[-1] - ticks[0])

    middle = (LEFT + RIGHT) / 2
    parts = [
        text(middle, TOP - 14, f"{PLOTTED[method['name']]}: held-out loss, nats a byte"),
        text(middle, BOTTOM + 36, "step"),
    ]
    for loss in (tick * LOSS_TICK for tick in ticks):
        parts.append(line([(LEFT, y_of(loss)), (RIGHT, y_of(loss))], GRID))
        parts.append(text(LEFT - 8, y_of(loss) + 4, f"{loss:.2f}", "end"))
    for step in (steps * i // STEP_TICKS for i in range(STEP_TICKS + 1)):
        parts.append(text(x_of(step), BOTTOM + 18, str(step)))
    for row, (label, (key, style)) in enumerate(CURVES.items()):
        curve = zip(method["curve_steps"], method[key], strict=True)
        parts.append(line([(x_of(step), y_of(loss)) for step, loss in curve], style))
        y = TOP + 12 + 16 * row
        parts.append(line([(RIGHT - 115, y), (RIGHT - 90, y)], style))
        parts.append(text(RIGHT - 82, y + 4, label, "start"))
    return parts


def plot(results: dict[str, Any]) -> str:
    methods = [method for method in results["methods"] if method["name"] in PLOTTED]
    losses = [loss for method in methods for key, _ in CURVES.values() for loss in method[key]]
    ticks = range(math.floor(min(losses) / LOSS_TICK), math.ceil(max(losses) / LOSS_TICK) + 1)
    parts = []
    for column, method in enumerate(methods):
        parts.append(f'<g transform="translate({column * PANEL_WIDTH})">')
        parts += [*panel(method, results["steps"], ticks), "</g>"]
    return document(PANEL_WIDTH * len(methods), HEIGHT, parts)


def table(results: dict[str, Any]) -> str:
    rows = [
        f"| {m['name']} | {m['lr']:g} | {m['loss_32bit']:.4f} | {m['loss_8bit']:.4f} "
        f"| {m['excess']:+.2%} |"
        for m in results["methods"]
    ]
    header = "| Method | Peak rate | 32-bit | 8-bit | Difference |"
    return "\n".join([header, "|---|--:|--:|--:|--:|", *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON of a run with every method")
    parser.add_argument("svg", type=Path, help="where the plot goes")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    if not PLOTTED.keys() <= {method["name"] for method in results["methods"]}:
        parser.error(f"{arguments.results} must hold {' and '.join(PLOTTED)}")
    arguments.svg.write_text(plot(results))
    print(table(results))


if __name__ == "__main__":
    main()
