"""A picture of how severe each layer's worst score is, step by step."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tallyboard.training._output import font

# The room in one of TensorBoard's cards. A larger picture is shrunk, and its labels break up.
_WIDTH, _HEIGHT = 300, 215
_MARGIN, _LINE = 2, font.HEIGHT + 1
_MOST_LAYERS, _LONGEST_LABEL = 15, 30
MOST_STEPS = 64

_SHADES = 8
_PAPER, _INK, _ABSENT, _ALARM, _PALEST = range(5)
_PALETTE = np.array(
    [
        *[(255, 255, 255), (30, 30, 30), (255, 255, 255), (200, 20, 30)],
        # Blue, which no kind of colour blindness confuses with the red of an alarm.
        *np.linspace((235, 241, 248), (70, 130, 190), _SHADES).round(),
    ],
    np.uint8,
).T

_LEGEND = {_PALEST: "usual", _PALEST + _SHADES - 1: "unusual", _ALARM: "alarm"}

_ink_of = lru_cache(maxsize=256)(font.pixels)


def picture(
    severities: Mapping[int, Mapping[str, float]], headline: tuple[str, str], blamed: str | None
) -> NDArray[np.uint8]:
    """An image of shape (3, H, W), with a row for each of the worst layers.

    `severities` is by step and then by layer. The `blamed` layer is always shown, in red.
    """
    steps = list(severities)
    layers = list(dict.fromkeys(name for step in reversed(steps) for name in severities[step]))
    table = np.array([[severities[s].get(name, np.nan) for s in steps] for name in layers])
    peaks = np.fmax.reduce(table, axis=1)
    is_other = [name != blamed for name in layers]
    rows = np.sort(np.lexsort((-np.minimum(peaks, 1), is_other))[:_MOST_LAYERS])
    labels = [_shortened(layers[row], _LONGEST_LABEL) for row in rows]

    top = 3 * _LINE + 2 * _MARGIN
    left = 2 * _MARGIN + font.WIDTH * max(map(len, labels))
    bottom, right = top + _LINE * len(rows), _WIDTH - _MARGIN
    canvas = np.full((_HEIGHT, _WIDTH), _PAPER, np.uint8)

    def write(text: str, x: int, y: int, colour: int = _INK, zoom: int = 1) -> None:
        ink = _ink_of(text).repeat(zoom, 0).repeat(zoom, 1)[:, : _WIDTH - x]
        canvas[y : y + len(ink), x : x + ink.shape[1]][ink] = colour

    title, detail = (_shortened(text, _WIDTH // font.WIDTH - 1) for text in headline)
    colour, zoom = _INK if blamed is None else _ALARM, 1 + (2 * len(title) * font.WIDTH < _WIDTH)
    write(title, _MARGIN, _MARGIN, colour, zoom)
    write(detail, _MARGIN, _MARGIN + 2 * _LINE - 1, colour)
    cells = _colours(table[rows], right - left)
    for line, (row, label) in enumerate(zip(rows, labels, strict=True)):
        y = top + line * _LINE
        write(label, _MARGIN, y, _INK if is_other[row] else _ALARM)
        canvas[y - 1 : y + _LINE - 2, left:right] = cells[line]
    first, last = str(steps[0]), str(steps[-1])
    write(f"step {first}", left, bottom + 1)
    if len(steps) > 1:
        write(last, max(right - font.WIDTH * len(last), 0), bottom + 1)
    y, x = bottom + _LINE + _MARGIN, _MARGIN
    for colour, meaning in _LEGEND.items():
        canvas[y : y + 7, x : x + 9] = colour
        write(meaning, x + 12, y)
        x += 18 + font.WIDTH * len(meaning)
    if len(rows) < len(layers):
        write(f"{len(rows)} of {len(layers)} layers", x + font.WIDTH, y)
    image: NDArray[np.uint8] = _PALETTE.take(canvas, axis=1)
    image.flags.writeable = False
    return image


def _colours(table: NDArray[np.float64], width: int) -> NDArray[np.uint8]:
    """A row of pixels for each layer. Steps that share a pixel show their worst value."""
    starts = np.arange(width) * table.shape[1] // width
    table = np.fmax.reduceat(table, starts, axis=1)
    shades = _PALEST + (np.nan_to_num(table).clip(0, 1) * (_SHADES - 1)).round()
    return np.select([np.isnan(table), table >= 1], [_ABSENT, _ALARM], shades).astype(np.uint8)


def _shortened(text: str, most: int) -> str:
    """Without the start of a long name, which is what most layers share."""
    return text if len(text) <= most else "~" + text[1 - most :]
