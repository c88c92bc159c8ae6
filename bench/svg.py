"""The few SVG elements that the plots are made of."""

from collections.abc import Iterable
from xml.sax.saxutils import escape

RED, GRID = "#b3261e", 'stroke="#ddd"'


def text(x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    attributes = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}'
    return f"<text {attributes.strip()}>{escape(words)}</text>"


def line(points: list[tuple[float, float]], style: str) -> str:
    joined = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{joined}" fill="none" {style}/>'


def box(x: float, y: float, width: float, height: float, style: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {style}/>'


def document(width: int, height: int, parts: Iterable[str]) -> str:
    """It brings its own white ground, so that it reads the same on a dark page."""
    size = f'width="{width}" height="{height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
    ]
    return "\n".join([*head, *parts, "</svg>\n"])
