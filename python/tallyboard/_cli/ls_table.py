"""The table of `tallyboard ls`, fitted to a terminal's width and encoding."""

import math
import unicodedata
from typing import NamedTuple

from tallyboard._cli.console import in_bytes
from tallyboard._reading.names import escaped

_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
_LONGEST_CURVE, _SHORTEST_CURVE, _SHORTEST_TAG = 24, 8, 20
_GAP = "  "
_LEFT_ALIGNED = ("tag", "kind", "curve")
# A terminal that is too narrow loses these columns, in this order.
_EXPENDABLE = ("kind", "size", "count", "curve")


class Line(NamedTuple):
    """What a run holds for one tag and kind."""

    tag: str
    kind: str
    values: int
    last_step: int
    last_value: float | None
    size: int
    curve: list[float]


def rows(lines: list[Line], width: int, encoding: str) -> list[str]:
    """The lines by tag, below a heading, and indented."""
    if not lines:
        return []
    lines = sorted(lines, key=lambda line: line[:2])
    columns = {
        "tag": [_encodable(escaped(line.tag), encoding) for line in lines],
        "kind": [line.kind for line in lines],
        "count": [f"{line.values:,}" for line in lines],
        "step": [str(line.last_step) for line in lines],
        "value": ["" if line.last_value is None else f"{line.last_value:.5g}" for line in lines],
        "size": [in_bytes(line.size) for line in lines],
    }
    widths = {name: max(map(_width, [name, *cells])) for name, cells in columns.items()}
    longest_tag = widths["tag"]
    widths |= {"tag": min(longest_tag, _SHORTEST_TAG), "curve": _SHORTEST_CURVE}

    def spare() -> int:
        return width - sum(len(_GAP) + each for each in widths.values())

    for name in _EXPENDABLE:
        if spare() < 0:
            del widths[name]
    widths["tag"] = max(min(longest_tag, widths["tag"] + spare()), len("tag"))
    if "curve" in widths:
        widths["curve"] = min(widths["curve"] + spare(), _LONGEST_CURVE)
        blocks = _BLOCKS if _encodable(_BLOCKS, encoding) == _BLOCKS else _ASCII_BLOCKS
        columns["curve"] = [_sparkline(line.curve, widths["curve"], blocks) for line in lines]
    cells = [
        [_fitted(cell, room, name in _LEFT_ALIGNED) for cell in [name, *columns[name]]]
        for name, room in widths.items()
    ]
    return [_GAP.join(["", *row]).rstrip() for row in zip(*cells, strict=True)]


def _sparkline(curve: list[float], width: int, blocks: str) -> str:
    """A character for each stretch of the curve. One with no finite value is a "!"."""
    width, means = min(width, len(curve)), []
    for place in range(width):
        stretch = curve[place * len(curve) // width : (place + 1) * len(curve) // width]
        finite = [value for value in stretch if math.isfinite(value)]
        # Halved, so that no difference overflows.
        means.append(sum(value / 2 / len(finite) for value in finite) if finite else None)
    known = [mean for mean in means if mean is not None]
    low, high = min(known, default=0), max(known, default=0)
    # A constant's means differ by rounding.
    span = high - low if high - low > 1e-12 * max(abs(low), abs(high)) else math.inf
    top = len(blocks) - 1
    return "".join("!" if m is None else blocks[round((m - low) / span * top)] for m in means)


def _fitted(text: str, room: int, left_aligned: bool) -> str:
    """Pads `text`, or cuts out its middle: a tag's two ends tell the most."""
    keep = min(len(text), room)
    shortened = text
    while _width(shortened) > room:
        keep -= 1
        shortened = f"{text[: keep // 2]}~{text[len(text) - (keep + 1) // 2 :]}"
    padding = " " * (room - _width(shortened))
    return shortened + padding if left_aligned else padding + shortened


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)


def _encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)
