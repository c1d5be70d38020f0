"""What a program logged and warned of, as plain data, and how two such transcripts differ.

A transcript maps "run: tag" to that tag's points, each `[step, *fields]`, in the order of writing.
"""

import json
import math
import re
import warnings
import zlib
from itertools import groupby, zip_longest

import numpy as np
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tallyboard import TallyboardWarning

from support.events import read_events, run_directories
from support.originals import decoded

MESSAGES = "warnings and errors"
# The tensors are the same on every CPU, but a float32 sum over one of them is not.
TOLERANCE = 1e-5
_OF_THE_MACHINE = re.compile("^speed/|^memory/|runtime$|_per_second$")


def transcript(program, directory):
    """Runs the program, and reads all runs below its directory."""
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TallyboardWarning)
        try:
            program(directory)
        except FloatingPointError as error:
            errors.append(["error", str(error)])
    ours = (each for each in caught if issubclass(each.category, TallyboardWarning))
    found = {MESSAGES: [["warning", str(each.message)] for each in ours] + errors}
    for run in run_directories(directory):
        for event in read_events(directory / run):
            if event.HasField("session_log"):
                found.setdefault(f"{run}: purges", []).append([event.step])
            for value in event.summary.value:
                if not value.tag.startswith("_tallyboard/"):
                    point = [event.step, *map(_shortened, _fields(value))]
                    found.setdefault(f"{run}: {value.tag}", []).append(point)
    return found


def _fields(value):
    kind, plugin = value.WhichOneof("value"), value.metadata.plugin_data
    if kind == "simple_value":
        return [] if _OF_THE_MACHINE.search(value.tag) else [value.simple_value]
    if kind == "histo":
        histogram = value.histo
        # A plain sum may cancel, and leave nothing but its rounding error.
        above_min = histogram.sum - histogram.num * histogram.min
        sums = [above_min, histogram.sum_squares, sum(map(abs, histogram.bucket_limit))]
        counts = _checksum(repr(list(histogram.bucket)).encode())
        return [int(histogram.num), histogram.min, histogram.max, *sums, counts]
    if kind == "image":
        pixels = decoded(value.image.encoded_image_string)
        pinned = _cells(pixels) if "_overview/" in value.tag else pixels
        return ["x".join(map(str, pixels.shape)), _checksum(pinned.tobytes())]
    if plugin.plugin_name == "hparams":
        data = HParamsPluginData.FromString(plugin.content)
        given = sorted(data.session_start_info.hparams.items())
        return [data.WhichOneof("data"), *(f"{name} {str(v).strip()}" for name, v in given)]
    assert plugin.plugin_name == "text", value
    return [text.decode() for text in value.tensor.string_val]


def _cells(heat_map):
    """The colours of each row's cells in turn. Letters differ with the version of Pillow."""
    cells, top, line = [], 40, 14
    while (heat_map[top : top + line - 1, -3] == heat_map[top, -3]).all() and top < 180:
        if (heat_map[top, -3] == 255).all():
            break
        # A row of cells has the same colours at its top and at its bottom, and a label has not.
        row = heat_map[top][(heat_map[top] == heat_map[top + line - 2]).all(axis=1)]
        cells += [colour for colour, _ in groupby(map(tuple, row)) if len(set(colour)) > 1]
        top += line
    return np.array(cells, np.uint8)


def _checksum(data):
    return f"{zlib.crc32(data):08x}"


def _shortened(field):
    """JSON has no NaN, and digits far below the tolerance would only take room."""
    if not isinstance(field, float):
        return field
    return float(f"{field:.7g}") if math.isfinite(field) else str(field)


def as_text(found):
    """JSON with a line for each tag."""
    lines = (
        f"{json.dumps(k)}:{json.dumps(found[k], separators=(',', ':'))}" for k in sorted(found)
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def differences(released, current):
    """A short paragraph for each tag that differs."""
    found = []
    for key in sorted(released.keys() | current.keys()):
        old, new = released.get(key, []), current.get(key, [])
        steps = [[point[0] for point in points] for points in (old, new)]
        if key != MESSAGES and steps[0] != steps[1]:
            found.append(f"{key}\n  released at steps {steps[0]}\n  current  at steps {steps[1]}")
        elif unequal := [pair for pair in zip_longest(old, new, fillvalue=[]) if not _same(*pair)]:
            count = f"{len(unequal)} of {max(len(old), len(new))} differ, first"
            found.append(f"{key}: {count}\n  released {unequal[0][0]}\n  current  {unequal[0][1]}")
    return found


def _same(old, new):
    return len(old) == len(new) and all(
        math.isclose(a, b, rel_tol=TOLERANCE) if type(a) is type(b) is float else a == b
        for a, b in zip(old, new, strict=True)
    )
