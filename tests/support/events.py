"""Reads event files back with TensorBoard's own code, which checks both checksums."""

from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New


def event_files(directory):
    """The event files of one directory, in the order in which TensorBoard reads them."""
    return sorted(path for path in Path(directory).glob("*tfevents*") if path.is_file())


def read_file(path, torn_tail=False):
    """Every event of a file. Damage is an error, except for an unfinished end with `torn_tail`."""
    size = Path(path).stat().st_size  # An upload may replace the file with a longer one meanwhile.
    reader, events, whole = PyRecordReader_New(str(path)), [], 0
    while True:
        try:
            reader.GetNext()
        except errors.OutOfRangeError:
            break
        except errors.DataLossError as error:
            if torn_tail and "truncated" in str(error):
                break
            raise
        events.append(Event.FromString(reader.record()))
        whole += len(reader.record()) + 16
    assert torn_tail or whole >= size
    return events


def read_events(directory, torn_tail=False):
    return [event for path in event_files(directory) for event in read_file(path, torn_tail)]


def read_values(directory, torn_tail=False):
    """(step, Summary.Value) for each value in the directory."""
    events = read_events(directory, torn_tail)
    return [(event.step, value) for event in events for value in event.summary.value]


def read_scalars(directory, tag, torn_tail=False):
    values = read_values(directory, torn_tail)
    return [(step, value.simple_value) for step, value in values if value.tag == tag]


def only_value(directory):
    [(_, value)] = read_values(directory)
    return value


def run_directories(root):
    """The directories with event files, relative to `root`."""
    return sorted({str(path.parent.relative_to(root)) for path in Path(root).rglob("*tfevents*")})


def assert_same_histogram(ours, theirs):
    """Equal HistogramProtos, but for the rounding of the two sums."""
    assert (ours.min, ours.max, ours.num) == (theirs.min, theirs.max, theirs.num)
    assert list(ours.bucket_limit) == list(theirs.bucket_limit)
    assert list(ours.bucket) == list(theirs.bucket)
    scale = theirs.num * max(abs(theirs.min), abs(theirs.max))
    assert ours.sum == pytest.approx(theirs.sum, rel=0, abs=1e-13 * scale)
    assert ours.sum_squares == pytest.approx(theirs.sum_squares, rel=1e-11, abs=0)
