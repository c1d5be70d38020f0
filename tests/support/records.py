"""Builds event files record by record, and decodes them with protobuf and TensorBoard's code."""

import struct
import warnings
from pathlib import Path

import numpy as np
from crc32c import crc32c
from tensorboard import data_compat
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray

from tallyboard import Histogram, TallyboardWarning, reader

from support.events import read_events

NAME = "events.out.tfevents.0000000001.test"
HEADER = Event(wall_time=1, file_version="brain.Event:2")


def checksum(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def length_field(size):
    return (length := struct.pack("<Q", size)) + checksum(length)


def framed(*events):
    """The records of events, or of any bytes."""
    encoded = [e if isinstance(e, bytes) else e.SerializeToString() for e in events]
    return b"".join(length_field(len(data)) + data + checksum(data) for data in encoded)


def event(tag, step=0, time=1.0, plugin=None, **fields):
    if plugin:
        fields["metadata"] = {"plugin_data": {"plugin_name": plugin}}
    return Event(wall_time=time, step=step, summary={"value": [{"tag": tag, **fields}]})


def scalar(tag, step, value=None, time=1.0):
    return event(tag, step, time, simple_value=step if value is None else value)


def header(time):
    return Event(wall_time=time, file_version="brain.Event:2")


def marker(step, time=1.0):
    return Event(wall_time=time, step=step, session_log={"status": "START"})


def write_run(directory, *events, name=NAME, header=HEADER):
    """A file of these events. Returns its path."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    (path := Path(directory, name)).write_bytes(framed(*filter(None, [header]), *events))
    return path


def rows(columns, *names):
    """The given columns as a list of tuples, or a single one as a list."""
    lists = [columns[name].tolist() for name in names]
    return lists[0] if len(names) == 1 else list(zip(*lists, strict=True))


def with_warnings(read, *arguments, **options):
    """The result of a reader's function, and the text of each warning that it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TallyboardWarning)
        return read(*arguments, **options), [str(each.message) for each in caught]


def assert_agrees_with_protobuf(directory):
    """Every point of one run is what protobuf decodes. Returns how many there are."""
    expected = {name: [] for name in ("scalars", "histograms", "images", "text", "hparams")}
    plugins = {}
    for each in read_events(directory, torn_tail=True):
        for value in each.summary.value:
            migrated = data_compat.migrate_value(value)
            plugin = plugins.setdefault(value.tag, migrated.metadata.plugin_data.plugin_name)
            for tag, point in _points(plugin, value, migrated) if plugin in expected else ():
                expected[plugin].append((tag, each.step, each.wall_time, point))
    for plugin, points in expected.items():
        read = getattr(reader, "texts" if plugin == "text" else plugin)
        found = rows(
            read(directory, runs=".", superseded=True), "tag", "step", "wall_time", "value"
        )
        assert [row[:3] for row in found] == [row[:3] for row in points], found
        for (*_, ours), (*_, theirs) in zip(found, points, strict=True):
            compare = _assert_same_histogram if plugin == "histograms" else np.testing.assert_equal
            compare(ours, theirs)
    return sum(map(len, expected.values()))


def _points(plugin, value, migrated):
    if plugin == "hparams":
        data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
        items = sorted(data.session_start_info.hparams.items())
        return [(name, getattr(item, item.WhichOneof("kind"))) for name, item in items]
    if value.HasField("histo"):
        return [(value.tag, value.histo)]
    array = make_ndarray(migrated.tensor)
    if plugin == "histograms":
        return [(value.tag, array)]
    items = array.ravel().tolist()[2 if plugin == "images" else 0 :]
    return [(value.tag, item.decode() if plugin == "text" else item) for item in items]


def _assert_same_histogram(ours, theirs):
    assert isinstance(ours, Histogram)
    if isinstance(theirs, np.ndarray):
        buckets, totals = theirs[:, 1:].tolist(), {"num": theirs[:, 2].sum()}
    else:
        buckets = zip(theirs.bucket_limit, theirs.bucket, strict=True)
        totals = {
            name: getattr(theirs, name) for name in ["min", "max", "num", "sum", "sum_squares"]
        }
    assert {name: getattr(ours, name) for name in totals} == totals
    found = zip(ours.bucket_limits, ours.bucket_counts, strict=True)
    assert [pair for pair in found if pair[1]] == [tuple(pair) for pair in buckets if pair[1]]
