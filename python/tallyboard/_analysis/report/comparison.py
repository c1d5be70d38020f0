"""The result of `tallyboard diff`, as the page takes it."""

import math
from typing import Any

from tallyboard._analysis.diff import text
from tallyboard._analysis.diff.result import SCALARS, Comparison, Point
from tallyboard._reading.names import escaped, printable


def comparison_section(comparison: Comparison) -> dict[str, Any]:
    """The verdict in the terminal's words, and the points to draw."""
    headline, *lines = map(printable, text.lines(comparison))
    return {
        "verdict": comparison.verdict,
        "headline": headline,
        "hint": printable(comparison.hints[0]) if comparison.hints else "",
        "text": "\n".join(lines).strip("\n"),
        "points": [_described(point) for point in comparison.points],
        "name": escaped(comparison.name or ""),
        "index": comparison.index,
        "isCurve": comparison.kind == SCALARS,
    }


def _described(point: Point) -> dict[str, Any]:
    return {
        "step": point.step,
        "kind": point.kind,
        "label": escaped(point.label),
        "remark": printable(point.remark),
        "error": _number(point.error),
        "limit": _number(point.limit),
    }


def _number(value: float) -> float | str:
    return float(value) if math.isfinite(value) else "Infinity"
