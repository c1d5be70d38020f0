"""Videos, which TensorBoard shows as animated GIFs."""

import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._errors import converting, refused
from tallyboard._input import arrays
from tallyboard._summaries import pixels
from tallyboard._summaries.call import Call

# Pillow holds every frame, at a byte a pixel, until the last is encoded.
MAX_PIXELS = 1 << 32
# A GIF has 16 bits for a side, and for a frame's hundredths of a second.
_GIF_MOST = 65_535
# Browsers slow anything shorter down to a tenth of a second.
_SHORTEST_FRAME = 2


def write(
    call: Call, values: Any, dataformats: str, narrowing: pixels.Narrowing, fps: float
) -> None:
    """Logs a batch of clips, side by side in one GIF."""
    with converting:
        is_positive = bool(fps > 0)
    if not is_positive:
        raise refused(ValueError(f"fps must be positive, not {fps}"))
    values = arrays.shaped(values)
    order = pixels.axis_order(values.shape, dataformats, "TNHWC")
    length, count, height, width, channels = (values.shape[axis] for axis in order)
    if not (length and count and 1 <= channels <= 4):
        shape = f"shape {tuple(values.shape)} as {dataformats}"
        raise refused(
            ValueError(f"a video has a clip, a frame and 1 to 4 channels, unlike {shape}")
        )
    # The originals' grid: a power of two of cells, at least as wide as it is high.
    rows = 1 << (count.bit_length() - 1) // 2
    columns = (1 << (count - 1).bit_length()) // rows
    height, width = rows * height, columns * width
    _check_size(length, height, width)
    moments = arrays.to_numpy(values).transpose(order)
    pixels.warn_of_range(call, moments[length // 2])
    frames = (
        _with_palette(pixels.tiled(pixels.native(images, narrowing), rows, columns))
        for images in moments
    )
    with converting:
        hundredths = round(min(max(100 / float(fps), _SHORTEST_FRAME), _GIF_MOST))
    call.write_image(_gif(frames, hundredths), [height, width, channels])


def _gif(frames: Iterator[Any], hundredths: int) -> bytes:
    # Pillow would join equal frames too, and fail once their time overflows.
    stills, durations = [], []
    for _, equal in itertools.groupby(frames, lambda frame: frame.convert("RGB").tobytes()):
        still, *repeats = equal
        stills.append(still)
        durations.append(10 * min((1 + len(repeats)) * hundredths, _GIF_MOST))
    file, (first, *rest) = io.BytesIO(), stills
    duration = durations if rest else durations[0]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return file.getvalue()


def _check_size(length: int, height: int, width: int) -> None:
    pixels.check_size(height, width)
    if max(height, width) > _GIF_MOST or length * height * width > MAX_PIXELS:
        raise refused(
            ValueError(
                f"{length} frames of {height} by {width} pixels are over the limit of "
                f"{_GIF_MOST} pixels a side and {MAX_PIXELS} in all"
            )
        )


def _with_palette(frame: NDArray[np.uint8]) -> Any:
    from PIL import Image

    picture = Image.fromarray(frame).convert("RGB")
    # Median cut is exact when the colours fit, and slow when they do not.
    fits = picture.getcolors(256) is not None
    return picture.quantize(method=Image.Quantize.MEDIANCUT if fits else Image.Quantize.FASTOCTREE)
