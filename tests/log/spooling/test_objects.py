"""What is uploaded: the bounds on traffic and objects, and the order of names."""

import queue
import random
import time
import tracemalloc
from pathlib import Path

import pytest

from tallyboard import SummaryWriter
from tallyboard._log.spooling import carrier, series

from support.events import event_files, read_events, read_file, read_values
from support.server import wait_for

KIB = 1 << 10


def assert_within_bounds(store):
    """The bounds of docs/reference/storage.md."""
    files = event_files(store.mirror)
    size = sum(path.stat().st_size for path in files)
    assert store.bytes_sent <= 4 * size + 64 * KIB * len(store.puts)
    assert len(files) <= 1 + size / (64 * KIB)
    assert all(read_file(path)[0].file_version == "brain.Event:2" for path in files)
    return size, len(files)


def text_steps(store):
    return [step for step, _ in read_values(store.mirror)]


@pytest.mark.parametrize("characters", [10, 3 * KIB, 12 * KIB])
@pytest.mark.parametrize("ending", ["flush", "close"])
def test_an_upload_after_every_step_stays_within_the_bounds(store, eager, ending, characters):
    uploads = queue.SimpleQueue()
    store.after_put = uploads.put
    with SummaryWriter(store.url) as writer:
        writer.flush()
        uploads.get(timeout=60)
        for step in range(80):
            writer.add_text("t", "x" * characters, step)
            getattr(writer, ending)()
            uploads.get(timeout=60)
    assert len(store.puts) == 81
    size, _ = assert_within_bounds(store)
    assert store.bytes_read <= store.bytes_sent
    assert size > 80 * characters
    assert text_steps(store) == list(range(80))


def test_flushes_in_a_row_soon_stop_causing_uploads(store):
    started = time.monotonic()
    with SummaryWriter(store.url) as writer:
        for step in range(5000):
            writer.add_scalar("x", 1.0, step)
            if step % 10 == 9:
                writer.flush()
    # What the first credit pays for, and then two a second that wait and two that do not.
    assert len(store.puts) <= 38 + 4 * (time.monotonic() - started)
    assert_within_bounds(store)
    assert store.steps() == list(range(5000))


def test_a_day_of_flushing_uploads_every_ten_seconds():
    age, uploads = 0.0, 0
    while age < 86_400:
        uploads += 1
        assert uploads <= 45 + age / 10
        pause = carrier.pause_between_flushes(age)
        assert pause <= 10
        age += pause


@pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")
@pytest.mark.parametrize("seed", range(4))
def test_each_event_arrives_once_whatever_fails(store, eager, monkeypatch, spools, seed):
    monkeypatch.setattr(series, "LARGEST_OBJECT", 8 * KIB)
    monkeypatch.setattr(series, "UPLOAD_ALLOWANCE", KIB)
    calls, faults = random.Random(seed), random.Random(seed)

    def fail_sometimes(name):
        if faults.random() < 0.15:
            raise ConnectionError("reset")

    # An upload may be reported as failed when it has succeeded.
    store.before_put = store.after_put = fail_sometimes
    writer = SummaryWriter(store.url)
    for step in range(150):
        writer.add_text("t", "x" * int(10 ** calls.uniform(0, 4.2)), step)
        try:
            calls.choice([writer.flush, writer.flush, writer.close, lambda: None])()
        except OSError:
            assert any(spools.iterdir())
    store.before_put = store.after_put = lambda name: None
    wait_for(lambda: text_steps(store)[-1:] == [149] or writer.flush())
    writer.close()
    assert text_steps(store) == list(range(150))
    assert not any(spools.iterdir())


def test_a_long_backlog_is_sent_in_bounded_memory(store):
    text = "x" * (1 << 20)
    store._store = lambda name, contents: store.puts.append((name, len(contents)))
    writer = SummaryWriter(store.url)
    tracemalloc.start()
    try:
        for step in range(100):
            writer.add_text("t", text, step)
        writer.close()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(dict(store.puts).values()) > 100 << 20
    assert max(size for _, size in store.puts) <= (8 << 20) + KIB
    assert peak < 20 << 20


@pytest.mark.parametrize("tail", [b"\x40\0\0", b"\x40\0\0\0\0\0\0\0abcdhalf", bytes(64)])
def test_a_torn_tail_is_left_out(store, tail):
    with SummaryWriter(store.url) as writer:
        writer.add_scalar("x", 1.0, 0)
        with Path(writer.file_writer.event_writer._file_name).open("ab") as file:
            file.write(tail)
        writer.file_writer.event_writer.log.finish_file()
        writer.add_scalar("x", 1.0, 1)
    assert store.steps() == [0, 1]


def test_names_sort_after_those_of_a_host_whose_clock_is_ahead(store):
    store.mirror.mkdir()
    foreign = store.mirror / f"events.out.tfevents.{int(time.time()) + 3600}.zeta.1.0"
    foreign.touch()
    with SummaryWriter(store.url, filename_suffix=".v2") as writer:
        writer.add_scalar("x", 1.0, 0)
    first, second = event_files(store.mirror)
    assert first == foreign
    assert second.name.endswith(".v2")


def test_writers_that_take_turns_never_go_back_to_an_older_object(store):
    writers = [SummaryWriter(store.url) for _ in range(2)]
    for writer in writers:
        writer.close()
    for step in range(6):
        with writers[step % 2] as writer:
            writer.add_scalar("x", 1.0, step)
    assert store.steps() == list(range(6))


def test_purge_markers_are_uploaded_once(store, monkeypatch):
    monkeypatch.setattr(series, "LARGEST_OBJECT", KIB)
    with SummaryWriter(store.url, purge_step=2) as writer:
        for step in range(100):
            writer.add_scalar("x", 1.0, step)
    assert len(event_files(store.mirror)) > 3
    assert [e.step for e in read_events(store.mirror) if e.HasField("session_log")] == [2, 2]
