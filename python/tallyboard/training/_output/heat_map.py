"""A picture of how far each layer is from its usual state, step by step."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from tallyboard.training._output import lettering

# The room in one of TensorBoard's cards. A larger picture would be shrunk, and its labels blurred.
_WIDTH, _HEIGHT = 300, 215
_MARGIN, _LINE, _TOP = 2, 14, 39
_SMALL, _LARGE = 12, 16
_MOST_LAYERS, _WIDEST_LABEL = 10, 200
MOST_STEPS = 64

# The picture is drawn in the indices of a palette. A pixel of text has one of `LEVELS` colours.
_SHADES = 8
_PAPER = _INK = 0
_RED_INK = lettering.LEVELS
_PALEST = 2 * lettering.LEVELS
_ALARM = _PALEST - 1
_WHITE = 255, 255, 255
_PALETTE = np.array(
    [
        *np.linspace(_WHITE, (0, 0, 0), lettering.LEVELS).round(),
        *np.linspace(_WHITE, (200, 20, 30), lettering.LEVELS).round(),
        # Blue, which no kind of colour blindness confuses with the red of an alarm.
        *np.linspace((226, 235, 245), (70, 130, 190), _SHADES).round(),
    ],
    np.uint8,
)
# For `bytes.translate`, which is several times as fast as numpy's `take`.
_CHANNEL_TABLES = [channel.tobytes().ljust(256) for channel in _PALETTE.T]

_LEGEND = {_PALEST: "usual", _PALEST + _SHADES - 1: "risen", _ALARM: "alarm"}


def picture(
    severities: Mapping[int, Mapping[str, float]], headline: tuple[str, str], blamed: str | None
) -> NDArray[np.uint8]:
    """An image of shape (3, H, W), with a row for each of the worst layers.

    `severities` is by step and then by layer. The `blamed` layer is always shown, in red.
    """
    steps = list(severities)
    layers = list(dict.fromkeys(chain.from_iterable(severities[step] for step in reversed(steps))))
    table = np.array([[*map(severities[step].get, layers, repeat(np.nan))] for step in steps]).T
    peaks = np.fmax.reduce(table, axis=1)
    is_other = [name != blamed for name in layers]
    rows = np.sort(np.lexsort((-np.minimum(peaks, 1), is_other))[:_MOST_LAYERS])

    labels = tuple((layers[row], _INK if is_other[row] else _RED_INK) for row in rows)
    background, left = _background(labels, len(layers), bool((peaks >= 1).any()))
    canvas, bottom, right = background.copy(), _TOP + _LINE * len(rows), _WIDTH - _MARGIN
    (title, detail), ink = headline, _INK if blamed is None else _RED_INK
    fits = lettering.line(title, _LARGE).shape[1] <= right - _MARGIN
    _write(canvas, lettering.fitted(title, _LARGE if fits else _SMALL, right - _MARGIN), 0, 0, ink)
    _write(canvas, lettering.line(detail, _SMALL), 0, _LARGE + 4, ink)
    lines = canvas[_TOP:bottom].reshape(len(rows), _LINE, _WIDTH)
    lines[:, 1:, left:right] = _colours(table[rows], right - left)[:, None]
    first = lettering.line(f"step {steps[0]}", _SMALL)
    last = lettering.line(str(steps[-1]) if len(steps) > 1 else "", _SMALL)
    last_left = right - _MARGIN - last.shape[1]
    _write(canvas, first, min(left - _MARGIN, last_left - first.shape[1] - _LINE), bottom + 1)
    _write(canvas, last, last_left, bottom + 1)
    indices = canvas.tobytes()
    planes = b"".join(indices.translate(channel) for channel in _CHANNEL_TABLES)
    return np.frombuffer(planes, np.uint8).reshape(3, _HEIGHT, _WIDTH)


@lru_cache(maxsize=4)
def _background(
    labels: tuple[tuple[str, int], ...], layers: int, has_alarm: bool
) -> tuple[NDArray[np.uint8], int]:
    """The rows' labels and the legend, which seldom change; and where the cells begin."""
    canvas, widest = np.full((_HEIGHT, _WIDTH), _PAPER, np.uint8), 0
    for row, (name, ink) in enumerate(labels):
        text = lettering.fitted(name, _SMALL, _WIDEST_LABEL)
        _write(canvas, text, 0, _TOP + row * _LINE, ink)
        widest = max(widest, text.shape[1])
    x, y = 0, _TOP + _LINE * (len(labels) + 1) + 4
    for colour, meaning in _LEGEND.items():
        if colour != _ALARM or has_alarm:  # A healthy run's picture has no red at all.
            canvas[y + 3 : y + 13, _MARGIN + x : _MARGIN + x + 10] = colour
            _write(canvas, text := lettering.line(meaning, _SMALL), x + 13, y)
            x += 22 + text.shape[1]
    if len(labels) < layers:
        text = lettering.line(f"{len(labels)} of {layers} layers", _SMALL)
        _write(canvas, text, _WIDTH - 2 * _MARGIN - text.shape[1], y)
    return canvas, widest + 3 * _MARGIN


def _write(
    canvas: NDArray[np.uint8], text: NDArray[np.uint8], x: int, y: int, ink: int = _INK
) -> None:
    left = _MARGIN + max(x, 0)
    text = text[:, : _WIDTH - left]
    np.copyto(canvas[y : y + len(text), left : left + text.shape[1]], text + ink, where=text > 0)


def _colours(table: NDArray[np.float64], width: int) -> NDArray[np.uint8]:
    """A row of pixels for each layer. Steps that share a pixel show their worst value."""
    starts = np.arange(width) * table.shape[1] // width
    if table.shape[1] > width:
        table, starts = np.fmax.reduceat(table, starts, axis=1), np.arange(width)
    colours = (_PALEST + (np.fmax(table, 0).clip(max=1) * (_SHADES - 1)).round()).astype(np.uint8)
    colours[table >= 1] = _ALARM
    colours[np.isnan(table)] = _PAPER
    pixels: NDArray[np.uint8] = colours[:, starts]
    return pixels
