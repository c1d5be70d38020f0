"""What TensorBoard's three readers demand of the files, and that they then serve every point."""

import os
import struct
import time

import crc32c
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event

from tallyboard import SummaryWriter

from support.events import event_files, read_events, read_file, read_values
from support.processes import fork, isolated, join
from support.scarcity import file_size_limit
from support.server import tensorboard, wait_for
from support.steps import log_steps, read_steps, try_steps


def assert_served(board, tag, expected, run="."):
    assert wait_for(lambda: board.scalars(tag, run), lambda got: got == expected, 60) == expected


def log_curves(writer, steps, value):
    for step in steps:
        writer.add_scalar("loss", value, step)
        writer.add_scalars("m", {"a": value}, step)


def crash_and_resume(directory, before_resuming=lambda: None):
    """Steps 0 to 4, then a resume at 2. Returns the curve that is right afterwards."""
    log_curves(SummaryWriter(directory), range(5), 1.0)
    before_resuming()
    log_curves(SummaryWriter(directory, purge_step=2), [2], 2.0)
    return [(0, 1.0), (1, 1.0), (2, 2.0)]


def live_through_every_trouble(directory):
    """Yields the steps that were logged so far, after each thing that can happen to a run."""
    writer = SummaryWriter(directory)
    log_steps(writer, steps := [0, 1])
    yield steps
    writer.close()
    log_steps(writer, [2])
    yield (steps := [*steps, 2])
    join(fork(lambda: (log_steps(writer, [3]), writer.close())))
    yield (steps := [*steps, 3])
    log_steps(writer, [4])
    with file_size_limit(event_files(directory)[-1].stat().st_size + 20):
        assert try_steps(writer, [5])[0] == []
    with file_size_limit(0):
        assert try_steps(writer, [6, 7])[0] == []
    yield (steps := [*steps, 4])
    log_steps(writer, [8, 9, 10])
    yield (steps := [*steps, 8, 9, 10])
    log_steps(SummaryWriter(directory, purge_step=9), [9])
    yield steps[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("load_fast", [True, False])
@isolated
def test_a_live_tensorboard_follows_a_run(tmp_path, load_fast):
    curves = [("loss", "."), ("m", "m_a")]
    resumed_curve = crash_and_resume(tmp_path / "earlier")
    with tensorboard(tmp_path, load_fast) as board:
        for steps in live_through_every_trouble(tmp_path / "live"):
            assert_served(board, "x", [(step, step) for step in steps], "live")

        def assert_curves(run, expected):
            for tag, below in curves:
                assert_served(board, tag, expected, os.path.normpath(f"{run}/{below}"))

        first_curve = [(step, 1.0) for step in range(5)]
        crash_and_resume(tmp_path / "watched", lambda: assert_curves("watched", first_curve))
        assert_curves("watched", resumed_curve)
        assert_curves("earlier", resumed_curve)


def test_event_accumulator_follows_a_purge(tmp_path):
    expected = crash_and_resume(tmp_path)
    for directory, tag in [(tmp_path, "loss"), (tmp_path / "m_a", "m")]:
        points = EventAccumulator(str(directory)).Reload().Scalars(tag)
        assert [(point.step, point.value) for point in points] == expected


@isolated
def test_files_only_grow_one_at_a_time_and_each_starts_with_the_version(tmp_path):
    before = {}
    for _ in live_through_every_trouble(tmp_path):
        now = {path: (path.stat().st_ino, path.read_bytes()) for path in event_files(tmp_path)}
        assert sorted(tmp_path.iterdir()) == list(now)
        assert list(now)[: len(before)] == list(before)
        for path, (inode, contents) in before.items():
            assert now[path][0] == inode
            assert now[path][1].startswith(contents)
            assert now[path][1] == contents or path == max(before)
        before = now
    assert len(before) == 4
    assert {read_file(path, True)[0].file_version for path in before} == {"brain.Event:2"}
    assert [e.step for e in read_events(tmp_path, True) if e.HasField("session_log")] == [9, 9]


@pytest.mark.parametrize("ahead", [0, 1000])
@pytest.mark.parametrize("rest", ["~host", "~host.99999.9", "{host}.99999999.0", "{host}.{pid}.9"])
def test_a_new_file_sorts_after_those_of_other_writers_and_clocks(tmp_path, ahead, rest):
    rest = rest.format(host=os.uname().nodename, pid=os.getpid())
    (theirs := tmp_path / f"events.out.tfevents.{int(time.time()) + ahead}.{rest}").touch()
    log_steps(SummaryWriter(tmp_path), [0])
    assert (event_files(tmp_path)[0], theirs.read_bytes()) == (theirs, b"")
    assert read_steps(tmp_path) == [0]


def test_a_series_named_like_an_event_file_does_not_stop_the_run_from_loading(writer, tmp_path):
    writer.add_scalars("size", {"tfevents": 1.0})
    log_steps(writer, [0])
    accumulator = EventAccumulator(str(tmp_path)).Reload()
    log_steps(writer, [1])
    assert [point.step for point in accumulator.Reload().Scalars("x")] == [0, 1]


def test_framing_against_another_checksum(writer, tmp_path):
    def masked(data):
        crc = crc32c.crc32c(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    for size in [*range(70), 5000, 100_000]:
        writer.add_text("é", "a" * size)
    rest, records = event_files(tmp_path)[0].read_bytes(), 0
    while rest:
        [length] = struct.unpack("<Q", rest[:8])
        data = rest[12 : 12 + length]
        assert rest.startswith(rest[:8] + masked(rest[:8]) + data + masked(data))
        assert Event.FromString(data).WhichOneof("what")
        rest, records = rest[16 + length :], records + 1
    assert records == 73


@pytest.mark.parametrize(
    "call",
    [
        lambda writer: writer.add_scalar("bad\udc80", 1.0),
        lambda writer: writer.add_scalar(b"bad\xff", 1.0),
        lambda writer: writer.add_scalars("bad\udc80", {"a": 1.0}),
        lambda writer: writer.add_text("bad", "\udc80"),
        lambda writer: writer.add_scalar("bad", 1.0, walltime=np.inf),
        lambda writer: writer.add_scalars("bad", {"a": 1.0}, walltime=np.nan),
        lambda writer: writer.add_histogram("bad", [1.0], walltime=np.nan),
        lambda writer: writer.add_histogram_raw("bad", 0, 1, 2, 1, 1, [1], [1, 1]),
    ],
)
def test_a_record_that_would_stop_a_reader_is_refused_even_in_a_batch(writer, tmp_path, call):
    with writer.batch():
        log_steps(writer, [0])
        with pytest.raises(ValueError, match="bad"):
            call(writer)
        log_steps(writer, [1])
    assert [step for step, _ in read_values(tmp_path)] == [0, 1]
    assert len(os.listdir(tmp_path)) == 1


def test_forms_that_every_reader_files_correctly(writer, tmp_path):
    for _ in range(2):
        with writer.batch():
            writer.add_scalar("zero", 0.0)
            writer.add_scalar("tensor", 0.0, new_style=True)
            writer.add_histograms({"a": [0.0], "b": [0.0]})
            writer.add_text("text", "")
        writer.close()
    assert len(event_files(tmp_path)) == 2
    for path in event_files(tmp_path):
        [zero], [tensor], [a], [b], [text] = (e.summary.value for e in read_file(path)[1:])
        assert [v.WhichOneof("value") for v in (zero, a, b)] == ["simple_value", "histo", "histo"]
        plugins = [value.metadata.plugin_data.plugin_name for value in (tensor, text)]
        assert plugins == ["scalars", "text"]
        assert (list(tensor.tensor.float_val), len(tensor.tensor.tensor_shape.dim)) == ([0.0], 0)
