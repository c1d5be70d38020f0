"""Lines of text as pixels, in the font that comes with Pillow.

Pillow needs a tenth of a millisecond for a word, so words are kept, and numbers are made of digits.
"""

import math
import re
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._reading.names import printable

# A pixel's ink runs from 0 to one less than this.
LEVELS = 16
_PIECE = re.compile(r"\d|\D+")
# No line of more characters fits in a picture.
_LONGEST = 120


@lru_cache(maxsize=512)
def fitted(text: str, size: int, width: int) -> NDArray[np.uint8]:
    """Like `line`, but without the start of a long name, which is what most layers share."""
    if (whole := line(text[-_LONGEST:], size)).shape[1] <= width:
        return whole
    dots = line("...", size)
    ends = (line(text[-count:], size) for count in _lengths_to_try(text, whole.shape[1], width))
    end = next(each for each in ends if dots.shape[1] + each.shape[1] <= width)
    return np.hstack([dots, end])


def line(text: str, size: int) -> NDArray[np.uint8]:
    """The ink of each pixel, for a font of `size` pixels."""
    return np.hstack([_piece(each, size) for each in _PIECE.findall(printable(text)) or [""]])


def _lengths_to_try(text: str, whole_width: int, width: int) -> range:
    return range(max(min(len(text), _LONGEST) * width // whole_width, 1), 0, -1)


@lru_cache(maxsize=1024)
def _piece(text: str, size: int) -> NDArray[np.uint8]:
    from PIL import Image, ImageDraw  # `import tallyboard` does without it.

    font = _font(size)
    image = Image.new("L", (math.ceil(font.getlength(text)), size + size // 4))
    ImageDraw.Draw(image).text((0, 0), text, 255, font)
    return np.asarray(np.asarray(image) // (256 // LEVELS), np.uint8)


@lru_cache
def _font(size: int) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(size)
