"""matplotlib figures."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def render(figures: Any, close: bool) -> tuple[NDArray[np.uint8], str]:
    """The RGB pixels of a figure or a list of them, and their `dataformats`."""
    if isinstance(figures, list):
        return np.stack([_render_one(figure, close) for figure in figures]), "NCHW"
    return _render_one(figures, close), "CHW"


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
