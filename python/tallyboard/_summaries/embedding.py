"""Embeddings, which the projector reads from files of their own."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard._errors import converting, refused
from tallyboard._input import arrays, tensors
from tallyboard._log.names import escaped
from tallyboard._summaries import pixels, projector_config
from tallyboard._summaries.call import Call

_IN_A_NAME = str.maketrans({character: f"%{ord(character):02x}" for character in "%/\\\0"})
_IN_A_CELL = str.maketrans({"\t": "\\t", "\n": "\\n", "\r": "\\r"})
# How many numbers are turned into text at a time.
_PIECE = 1 << 15
# The projector cannot show a sprite with a longer side.
_SPRITE_SIDE = 8192


def write(call: Call, matrix: Any, labels: Any, header: Any, images: Any, step: Any) -> None:
    """Writes points, their labels and their pictures, and then lists them for the projector."""
    points = _points(matrix)
    step_name = _step_name(step)
    parts = [*step_name.split("/"), call.tag]
    folder = "/".join(_folder_name(part) for part in parts if part)
    listing: dict[str, Any] = {"tensor_name": f"{call.tag}:{step_name}"}
    files: dict[str, bytes | Iterator[bytes]] = {}
    if labels is not None:
        with converting:
            _check_count(len(labels), "labels", points)
        listing["metadata_path"] = f"{folder}/metadata.tsv"
        files[listing["metadata_path"]] = _label_table(labels, header)
    if images is not None:
        images, path = arrays.shaped(images), f"{folder}/sprite.png"
        with converting:
            _check_count(images.shape[0], "images", points)
        files[path], size = _sprite(call, images)
        listing["sprite"] = {"image_path": path, "single_image_dim": size}
    listing["tensor_path"] = f"{folder}/tensors.tsv"
    files[listing["tensor_path"]] = _point_table(points)
    call.log.ready().open()
    for path, contents in files.items():
        call.run.directory.write_file(path, contents)
    projector_config.add(call, listing)


def _points(matrix: Any) -> Any:
    """The checked matrix. A tensor stays where it is, and is copied a few rows at a time."""
    if tensors.is_tensor(matrix):
        points: Any = tensors.dense(tensors.unwrapped(matrix))
    else:
        points = arrays.to_numpy(matrix)
    if points.ndim != 2:
        raise refused(
            AssertionError(f"mat has a row for each point, not shape {tuple(points.shape)}")
        )
    if (dtype := arrays.to_numpy(points[:0]).dtype).kind not in "biuf":
        raise refused(TypeError(f"mat must hold real numbers, not {dtype}"))
    return points


def _step_name(step: Any) -> str:
    """The step as the originals name its folder. It need not be a whole number, or a number."""
    if tensors.is_tensor(step):
        step = arrays.to_numpy(step).squeeze()[()]
    return arrays.to_text(0 if step is None else step).zfill(5)


def _check_count(count: int, what: str, points: Any) -> None:
    if count != len(points):
        raise refused(AssertionError(f"{count} {what} do not match {len(points)} points"))


def _folder_name(text: str) -> str:
    name = escaped(text.translate(_IN_A_NAME))
    return name.replace(".", "%2e") if name in (".", "..") else name


def _point_table(points: Any) -> Iterator[bytes]:
    count = max(_PIECE // max(points.shape[1], 1), 1)
    for start in range(0, len(points), count):
        rows = arrays.to_numpy(points[start : start + count])
        rows = rows.astype(np.uint8) if rows.dtype.kind == "b" else rows
        yield "".join(["\t".join(map(str, row)) + "\n" for row in rows.tolist()]).encode()


def _label_table(labels: Any, header: Any) -> bytes:
    has_header = len(header) > 0 if _is_sized(header) else bool(header)
    if tensors.is_tensor(labels):
        labels = arrays.to_numpy(labels)  # In one transfer, if they are on a device.
    elif _is_data_frame(labels):
        header, has_header = header if has_header else labels.columns, True
        # By column, so that each keeps its type.
        labels = list(zip(*(_column(labels, name) for name in range(labels.shape[1])), strict=True))
    if has_header:
        rows = [list(row) if _is_row(row) else [row] for row in labels]
        with converting:
            columns = len(header)
        if any(len(row) != columns for row in rows):
            raise refused(AssertionError(f"each row of metadata must have {columns} columns"))
        # The projector takes a first line without a tab for a label.
        if columns > 1:
            rows.insert(0, header)
    else:
        rows = [[label] for label in labels]
    lines = ("\t".join(arrays.to_text(cell).translate(_IN_A_CELL) for cell in r) for r in rows)
    # The projector skips blank lines, which would shift every later label.
    text = "".join(f"{line if line.strip() else _quoted(line)}\n" for line in lines)
    return text.encode(errors="backslashreplace")


def _is_data_frame(labels: Any) -> bool:
    return hasattr(labels, "columns") and getattr(labels, "shape", (0, 0))[1] > 0


def _column(frame: Any, index: int) -> Any:
    # By position where that is possible, since pandas lets two columns have one name.
    return frame.iloc[:, index] if hasattr(frame, "iloc") else frame[frame.columns[index]]


def _is_sized(value: Any) -> bool:
    return bool(getattr(value, "ndim", hasattr(value, "__len__")))


def _is_row(label: Any) -> bool:
    return not isinstance(label, str) and _is_sized(label)


def _quoted(line: str) -> str:
    return "\t".join(f"'{cell}'" for cell in line.split("\t"))


def _sprite(call: Call, values: Any) -> tuple[bytes, tuple[int, int]]:
    """All pictures on one square PNG, and the width and the height of each."""
    pixels.axis_order(values.shape, "NCHW", "NHWC")
    side, longest = math.ceil(math.sqrt(len(values))), max(values.shape[2:])
    if side * longest > _SPRITE_SIDE:
        pixels.check_size(longest, longest)
        values = _shrunk(call, values, _SPRITE_SIDE // side, longest)
    images, rows, columns = pixels.grid(values, "NCHW", side)
    _, height, width, _ = images.shape
    sheet = pixels.tiled(_levels(call, images), rows, columns)
    blank_rows = max(columns * width - len(sheet), 0)
    return pixels.png(np.pad(sheet, [(0, blank_rows), (0, 0), (0, 0)])), (width, height)


def _levels(call: Call, images: NDArray[Any]) -> NDArray[Any]:
    if images.dtype == np.uint8:
        return images
    pixels.warn_of_range(call, images)
    # Both originals scale a sprite in float64.
    return np.stack([pixels.scaled_in_own_dtype(one.astype(np.float64)) for one in images])


def _shrunk(call: Call, values: Any, new_longest: int, longest: int) -> NDArray[np.uint8]:
    from PIL import Image

    height, width = (max(size * new_longest // longest, 1) for size in values.shape[2:])
    small = []
    for index in range(len(values)):
        image, _, _ = pixels.grid(values[index : index + 1], "NCHW", 1)
        picture = Image.fromarray(pixels.tiled(_levels(call, image), 1, 1))
        small.append(np.asarray(picture.resize((width, height), Image.Resampling.BOX)))
    limit = f"the projector's limit of {_SPRITE_SIDE} pixels a side"
    call.warn("shrunk", f"the images were shrunk to {height} by {width} pixels, to fit {limit}")
    return np.stack(small).transpose(0, 3, 1, 2)
