"""matplotlib figures."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._errors import converting, refused


def render(figures: Any, close: bool) -> tuple[NDArray[np.uint8], str]:
    """The RGB pixels of a figure or a list of them, and their `dataformats`."""
    with converting:
        close = bool(close)
    if not isinstance(figures, list):
        return _render_one(_whole_figure(figures), close), "CHW"
    pictures = [_render_one(figure, close) for figure in [*map(_whole_figure, figures)]]
    if len(sizes := {picture.shape[1:] for picture in pictures}) != 1:
        raise refused(ValueError(f"a list has figures of one size, not of {sorted(sizes)} pixels"))
    return np.stack(pictures), "NCHW"


def _whole_figure(drawing: Any) -> Any:
    """A figure itself, or the one that holds an Axes, a subfigure or one of seaborn's grids."""
    from matplotlib.figure import SubFigure

    is_axes_array = isinstance(drawing, np.ndarray) and drawing.dtype == object
    if is_axes_array and len(figures := set(map(_whole_figure, drawing.flat))) == 1:
        return figures.pop()
    figure = drawing if hasattr(drawing, "set_canvas") else getattr(drawing, "figure", None)
    while isinstance(figure, SubFigure):
        figure = figure.figure
    if not hasattr(figure, "set_canvas"):
        kind = type(drawing).__name__
        raise refused(AttributeError(f"a matplotlib figure or Axes is expected, not {kind}"))
    return figure


def _render_one(figure: Any, close: bool) -> NDArray[np.uint8]:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own_canvas = figure.canvas
    try:
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
    finally:
        figure.set_canvas(own_canvas)
    # Only pyplot holds on to figures, and importing it would start a GUI toolkit.
    if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
        pyplot.close(figure)
    return np.asarray(canvas.buffer_rgba())[:, :, :3].transpose(2, 0, 1)
