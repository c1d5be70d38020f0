"""Arrays of pixels, brought into the one form that the native module reads."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import Subject, converting, refused
from tallyboard._input import arrays

# Converts pixels of any other dtype to uint8 or float32. The two originals round differently.
Narrowing: TypeAlias = Callable[[NDArray[Any]], NDArray[Any]]
# About how many rows, and how many columns, of an image `warn_of_range` looks at.
_SAMPLED_SIDE = 16


def as_float32(pixels: NDArray[Any]) -> NDArray[Any]:
    """torch's way: converts to float32, which the native module then scales."""
    with converting, np.errstate(over="ignore"):
        return pixels.real.astype(np.float32)


def scaled_in_own_dtype(pixels: NDArray[Any]) -> NDArray[Any]:
    """tensorboardX's way: scales to uint8 in the precision that the pixels have."""
    with converting, np.errstate(over="ignore"):
        scaled = pixels.real * 255.0
    levels: NDArray[Any] = np.fmin(np.fmax(scaled, 0, out=scaled), 255, out=scaled).astype(np.uint8)
    return levels


def native(pixels: NDArray[Any], narrowing: Narrowing) -> NDArray[Any]:
    """The pixels as uint8 or float32, shared if they are either already."""
    return pixels if pixels.dtype in (np.uint8, np.float32) else narrowing(pixels)


def warn_of_range(subject: Subject, images: NDArray[Any]) -> None:
    """Warns if NHWC images are complex, or seem to run to 255 in a dtype that is read as 0 to 1."""
    if images.dtype.kind == "c":
        subject.warn("complex", "the imaginary parts were left out; log abs() to see both parts")
    if images.dtype.kind not in "fiu" or images.dtype == np.uint8:
        return
    # A pass over all pixels would take as long as encoding them.
    rows, columns = (max(size // _SAMPLED_SIDE, 1) for size in images.shape[1:3])
    if (images[:, ::rows, ::columns] >= 2).any():
        low, high = np.fmin.reduce(images, None), np.fmax.reduce(images, None)
        subject.warn(
            "range",
            f"the pixels run from {low:g} to {high:g}, but in {images.dtype} all from 1 up are "
            "white; scale them to [0, 1], or pass uint8",
        )


def of_pictures(values: Any, dataformats: str) -> tuple[Any, str]:
    """A PIL image, or a list of them, as an array with its axes. Other values are unchanged."""
    if (pillow := sys.modules.get("PIL.Image")) is None:
        return values, dataformats
    is_batch = isinstance(values, (list, tuple))
    pictures = values if is_batch else [values]
    if not (pictures and all(isinstance(picture, pillow.Image) for picture in pictures)):
        return values, dataformats
    mode = "RGBA" if any(picture.has_transparency_data for picture in pictures) else "RGB"
    with converting:
        return np.stack([_samples(picture, mode) for picture in pictures]), "NHWC"


def _samples(picture: Any, mode: str) -> NDArray[Any]:
    if picture.mode.startswith("I;16") or picture.mode == "F":  # Pillow would clip or round these.
        grey = np.asarray(picture, np.float32) / (1 if picture.mode == "F" else 65535)
        return np.stack([grey] * 3, axis=2)
    return np.asarray(picture.convert(mode))


def axis_order(shape: tuple[int, ...], dataformats: str, wanted: str) -> list[int]:
    """The transposition from `dataformats` to `wanted`, which has as many letters."""
    with converting:
        has_repeats = len(set(dataformats)) != len(dataformats)
    if has_repeats:
        raise refused(AssertionError(f"dataformats={dataformats!r} has a letter twice"))
    if not len(shape) == len(dataformats) == len(wanted):
        raise refused(
            AssertionError(f"dataformats={dataformats!r} does not fit shape {tuple(shape)}")
        )
    # As in the originals, the last axis may have any name.
    with converting:
        order = [dataformats.upper().find(letter) % len(wanted) for letter in wanted]
    if len(set(order)) != len(order):
        raise refused(ValueError(f"dataformats={dataformats!r} is not an order of {wanted}"))
    return order


def check_size(height: float, width: float) -> None:
    """Refuses an empty or oversized picture, before anything is allocated for it."""
    if not (height >= 1 and width >= 1):
        raise refused(ValueError(f"the image is empty: {height} by {width} pixels"))
    if height * width > _native.MAX_PIXELS:
        size = f"{height} by {width} pixels"
        raise refused(
            ValueError(f"an image of {size} is over the limit of {_native.MAX_PIXELS} pixels")
        )


def grid(values: Any, dataformats: str, most_columns: int) -> tuple[NDArray[Any], int, int]:
    """One image or a batch as an NHWC array, and the rows and columns that it fills."""
    values, dataformats = of_pictures(values, dataformats)
    values = arrays.shaped(values)
    with converting:
        wanted = {2: "HW", 3: "HWC"}.get(len(dataformats), "NHWC")
    order = axis_order(values.shape, dataformats, wanted)
    sizes = {letter: values.shape[axis] for letter, axis in zip(wanted, order, strict=True)}
    count, height, width, channels = (sizes.get(letter, 1) for letter in "NHWC")
    if "N" in sizes and channels not in (1, 3, 4):
        raise refused(AssertionError(f"a batch of images has 1, 3 or 4 channels, not {channels}"))
    if not 1 <= channels <= 4:
        shape = f"shape {tuple(values.shape)} as {dataformats}"
        raise refused(TypeError(f"an image has 1 to 4 channels, and {shape} has {channels}"))
    if not count:
        raise refused(ZeroDivisionError("the batch has no image"))
    columns = min(count, most_columns)
    rows = -(-count // columns)
    check_size(rows * height, columns * width)
    images = arrays.to_numpy(values).transpose(order)
    return images.reshape(count, height, width, channels), rows, columns


def tiled(images: NDArray[Any], rows: int, columns: int) -> NDArray[np.uint8]:
    """`native` NHWC images on a grid, as one HWC array."""
    samples, shape = _native.tile(images, rows, columns)
    return np.frombuffer(samples, np.uint8).reshape(shape)


def png(image: NDArray[np.uint8]) -> bytes:
    """An HWC array as a PNG file."""
    return _native.png(image[None], 1, 1)[0]
