"""A picture of how severe each layer's worst score is, step by step."""

from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from tallyboard.training._output import font

# The room in one of TensorBoard's cards. A larger picture is shrunk, and its labels break up.
_WIDTH, _HEIGHT = 300, 215
_MARGIN, _LINE = 2, font.HEIGHT + 1
_TOP = 3 * _LINE + 2 * _MARGIN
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
)
# For `bytes.translate`, which is several times as fast as numpy's `take`.
_CHANNEL_TABLES = [channel.tobytes().ljust(256) for channel in _PALETTE.T]

_LEGEND = {_PALEST: "usual", _PALEST + _SHADES - 1: "unusual", _ALARM: "alarm"}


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
    labels = [_shortened(layers[row], _LONGEST_LABEL) for row in rows]

    left = 2 * _MARGIN + font.WIDTH * max(map(len, labels))
    bottom, right = _TOP + _LINE * len(rows), _WIDTH - _MARGIN
    colours = (_INK if is_other[row] else _ALARM for row in rows)
    canvas = _background(tuple(zip(labels, colours, strict=True)), len(layers)).copy()
    write = partial(_write, canvas)
    title, detail = (_shortened(text, _WIDTH // font.WIDTH - 1) for text in headline)
    colour, zoom = _INK if blamed is None else _ALARM, 1 + (2 * len(title) * font.WIDTH < _WIDTH)
    write(title, _MARGIN, _MARGIN, colour, zoom)
    write(detail, _MARGIN, _MARGIN + 2 * _LINE - 1, colour)
    lines = canvas[_TOP - 1 : bottom - 1].reshape(len(rows), _LINE, _WIDTH)
    lines[:, :-1, left:right] = _colours(table[rows], right - left)[:, None]
    first, last = str(steps[0]), str(steps[-1])
    write(f"step {first}", left, bottom + 1)
    if len(steps) > 1:
        write(last, max(right - font.WIDTH * len(last), 0), bottom + 1)
    indices = canvas.tobytes()
    planes = b"".join(indices.translate(channel) for channel in _CHANNEL_TABLES)
    return np.frombuffer(planes, np.uint8).reshape(3, _HEIGHT, _WIDTH)


@lru_cache(maxsize=4)
def _background(labels: tuple[tuple[str, int], ...], layers: int) -> NDArray[np.uint8]:
    """The rows' labels in their colours, and the legend. They seldom change between steps."""
    canvas = np.full((_HEIGHT, _WIDTH), _PAPER, np.uint8)
    write = partial(_write, canvas)
    for line, (label, colour) in enumerate(labels):
        write(label, _MARGIN, _TOP + line * _LINE, colour)
    y, x = _TOP + _LINE * (len(labels) + 1) + _MARGIN, _MARGIN
    for colour, meaning in _LEGEND.items():
        canvas[y : y + 7, x : x + 9] = colour
        write(meaning, x + 12, y)
        x += 18 + font.WIDTH * len(meaning)
    if len(labels) < layers:
        write(f"{len(labels)} of {layers} layers", x + font.WIDTH, y)
    return canvas


def _write(
    canvas: NDArray[np.uint8], text: str, x: int, y: int, colour: int = _INK, zoom: int = 1
) -> None:
    ink = _ink(text, zoom)[:, : _WIDTH - x]
    canvas[y : y + len(ink), x : x + ink.shape[1]][ink] = colour


@lru_cache(maxsize=256)
def _ink(text: str, zoom: int) -> NDArray[np.bool_]:
    return font.pixels(text).repeat(zoom, 0).repeat(zoom, 1)


def _colours(table: NDArray[np.float64], width: int) -> NDArray[np.uint8]:
    """A row of pixels for each layer. Steps that share a pixel show their worst value."""
    starts = np.arange(width) * table.shape[1] // width
    if table.shape[1] > width:
        table, starts = np.fmax.reduceat(table, starts, axis=1), np.arange(width)
    colours = (_PALEST + (np.fmax(table, 0).clip(max=1) * (_SHADES - 1)).round()).astype(np.uint8)
    colours[table >= 1] = _ALARM
    colours[np.isnan(table)] = _ABSENT
    pixels: NDArray[np.uint8] = colours[:, starts]
    return pixels


def _shortened(text: str, most: int) -> str:
    """Without the start of a long name, which is what most layers share."""
    return text if len(text) <= most else "~" + text[1 - most :]
