"""Images: plain, in a batch, and with boxes."""

from typing import Any

import numpy as np

from tallyboard import _native
from tallyboard._errors import converting, refused
from tallyboard._input import arrays
from tallyboard._summaries import pixels
from tallyboard._summaries.call import Call

_COLUMNS = 8


def write(call: Call, values: Any, dataformats: str, narrowing: pixels.Narrowing) -> None:
    """Logs one image, or a batch as one grid."""
    images, rows, columns = pixels.grid(values, dataformats, _COLUMNS)
    pixels.warn_of_range(call, images)
    call.write_image(*_native.png(pixels.native(images, narrowing), rows, columns))


def batch_formats(values: Any, dataformats: str) -> str:
    """The axes of a batch. For a list of images, `dataformats` may be those of one of them."""
    with converting:
        of_one = isinstance(values, list) and dataformats.upper() in ("CHW", "HWC")
    return "N" + dataformats if of_one else dataformats


def write_with_boxes(
    call: Call,
    values: Any,
    dataformats: str,
    narrowing: pixels.Narrowing,
    boxes: Any,
    labels: Any,
    rescale: float,
) -> None:
    """Logs an image with red, labelled rectangles on it, and then rescaled."""
    from PIL import Image

    images, rows, columns = pixels.grid(values, dataformats, _COLUMNS)
    corners = _corners(boxes)
    labels = [labels] if isinstance(labels, str) else labels
    with converting:
        count = len(corners if labels is None else labels)
    if count != len(corners):
        call.warn(
            "labels", f"{count} labels for {len(corners)} boxes were left out; give one for each"
        )
        labels = None
    with converting:
        height, width = (
            int(rows * images.shape[1] * rescale),
            int(columns * images.shape[2] * rescale),
        )
    pixels.check_size(height, width)
    pixels.warn_of_range(call, images)
    plain = pixels.tiled(pixels.native(images, narrowing), rows, columns)
    picture = Image.fromarray(plain)
    _draw(picture, _drawable(call, corners, labels))
    picture = picture.resize((width, height), Image.Resampling.LANCZOS)
    # The originals record the size before rescaling.
    call.write_image(pixels.png(np.asarray(picture)), list(plain.shape))


def _in_order(labels: Any) -> list[Any]:
    """The originals look labels up by number, which for a dict or a Series is a key."""
    try:
        return [labels[index] for index in range(len(labels))]
    except (KeyError, TypeError):
        return list(labels)


def _corners(boxes: Any) -> list[list[float]]:
    array = arrays.to_numpy(boxes)
    with converting:
        count = len(array)
    if count and (array.ndim != 2 or array.shape[1] < 4):
        raise refused(
            IndexError(f"boxes are rows of left, top, right and bottom, not shape {array.shape}")
        )
    return [row[:4] for row in array.real.tolist()]


def _drawable(call: Call, corners: list[list[float]], labels: Any) -> list[tuple[list[float], Any]]:
    """Each box that has no NaN, with its label."""
    labels = [None] * len(corners) if labels is None else _in_order(labels)
    with converting:
        boxes = [pair for pair in zip(corners, labels, strict=True) if not np.isnan(pair[0]).any()]
    if left_out := len(corners) - len(boxes):
        call.warn("NaN", f"{left_out} of {len(corners)} boxes were left out: a corner is NaN")
    return boxes


def _draw(picture: Any, boxes: list[tuple[list[float], Any]]) -> None:
    from PIL import ImageDraw, ImageFont

    pen, font = ImageDraw.Draw(picture), ImageFont.load_default()
    for box, label in boxes:
        # A diverged detector gives huge corners, which overflow Pillow's integers.
        left, top, right, bottom = (min(max(edge, -(2**20)), 2**20) for edge in box)
        outline = [(left, top), (left, bottom), (right, bottom), (right, top), (left, top)]
        pen.line(outline, fill="red", width=2)
        if text := "" if label is None else arrays.to_text(label):
            x0, y0, x1, y1 = font.getbbox(text)
            margin = -((y0 - y1) // 20)
            text_top = bottom - (y1 - y0) - margin
            pen.rectangle((left, text_top - margin, left + x1 - x0, bottom), fill="red")
            pen.text((left + margin, text_top), text, fill="black", font=font)
