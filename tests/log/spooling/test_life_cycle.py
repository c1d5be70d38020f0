"""When uploads happen, what an outage does, and what becomes of the spool."""

import copy
import os
import pickle
import shutil
import stat
import subprocess
import threading
import time
from pathlib import Path

import pytest

from tallyboard import FileWriter, SummaryWriter, TallyboardWarning
from tallyboard._log.directory import open_directory
from tallyboard._log.spooling import carrier, waiting

from support.events import read_file, read_scalars, read_values
from support.processes import fork, join, run
from support.scarcity import on_a_small_disk
from support.server import wait_for
from support.stores import CountingStore, download


def test_flush_flush_secs_and_close_each_upload_off_the_calling_thread(store, eager, spools):
    with SummaryWriter(store.url, flush_secs=float("inf")) as writer:
        for step in (0, 1):
            writer.add_scalar("x", 1.0, step)
            writer.flush()
            assert wait_for(lambda step=step: step in store.steps())
        writer.add_scalar("x", 1.0, 2)
    assert store.steps() == [0, 1, 2]
    with SummaryWriter(store.url, flush_secs=0.01) as writer:
        for step in (3, 4):
            writer.add_scalar("x", 1.0, step)
            assert wait_for(lambda step=step: step in store.steps())
    assert threading.current_thread() not in store.threads
    assert not any(spools.iterdir())


def test_series_share_one_thread_and_one_spool(tmp_path, spools):
    before = set(threading.enumerate())
    with SummaryWriter("memory://logs/run/") as writer:
        writer.add_scalars("m", {f"k{key}": key for key in range(100)}, 7)
        assert len(set(threading.enumerate()) - before) == 1
        [spool] = spools.iterdir()
        assert stat.S_IMODE(spool.stat().st_mode) == 0o700
        assert "memory://logs/run/m_k0" in writer.all_writers
    copied = download("memory://logs/run", tmp_path / "copy")
    assert [read_scalars(copied / f"m_k{key}", "m") for key in range(100)] == [
        [(7, key)] for key in range(100)
    ]


def test_closing_one_file_writer_leaves_the_others_working(store):
    with SummaryWriter(store.url) as writer:
        writer.add_scalars("m", {"a": 1.0}, 0)
        writer.file_writer.close()
        assert store.steps("m", "m_a") == [0]
        writer.add_scalars("m", {"a": 1.0}, 1)
    assert store.steps("m", "m_a") == [0, 1]


def test_the_file_that_frameworks_upload_is_local_and_whole(store, eager):
    with SummaryWriter(store.url) as writer:
        for step in range(2):
            writer.add_scalar("x", 1.0, step)
            writer.flush()
            assert wait_for(lambda step=step: step in store.steps())
        events = read_file(writer.file_writer.event_writer._file_name)
    assert [event.step for event in events[1:]] == [0, 1]


def spooled_bytes(spools):
    return sum(path.stat().st_size for path in spools.rglob("*") if path.is_file())


def test_what_is_stored_leaves_the_spool_but_for_a_file_that_was_named(store, unhurried, spools):
    with SummaryWriter(store.url) as writer:
        for step in range(80):
            writer.add_text("t", "x" * 50_000, step)
        writer.flush()
        assert spooled_bytes(spools) < 1500 << 10
        name = writer.file_writer.event_writer._file_name
        for step in range(80, 100):
            writer.add_text("t", "x" * 50_000, step)
        writer.flush()
        assert [event.step for event in read_file(name)[-20:]] == list(range(80, 100))
    assert [step for step, _ in read_values(store.mirror)] == list(range(100))


@on_a_small_disk
def test_a_spool_on_a_small_disk_takes_many_times_its_size(tmp_path):
    subprocess.check_call(["mount", "-o", "remount,size=4m", tmp_path])
    os.environ["TALLYBOARD_SPOOL"] = str(tmp_path)
    store, sizes = CountingStore(tmp_path / "unused"), {}
    store._store = lambda name, contents: (sizes.update({name: len(contents)}), time.sleep(0.01))
    with SummaryWriter(store.url) as writer:
        for step in range(1000):
            writer.add_text("t", "x" * 40_000, step)
    assert 40_000_000 < sum(sizes.values()) < 40_100_000


def test_a_forked_child_leaves_its_uploads_to_its_parent(store):
    run(flush_in_a_child, store.mirror)


def flush_in_a_child(mirror):
    waiting.FIRST_CREDIT = waiting.LONGEST_WAIT  # As the fixture `unhurried` does.
    store, writer = CountingStore(mirror), SummaryWriter(CountingStore.url)

    def child():
        store.down = True  # For this process alone.
        with writer:
            writer.add_scalar("x", 1.0, 0)
            writer.flush()
            assert store.steps() == [0]
            writer.add_scalar("x", 1.0, 1)
        assert store.steps() == [0, 1]

    join(fork(child))


def test_an_outage_warns_once_and_is_caught_up(store, eager, spools):
    attempts = []

    def refuse(name):
        attempts.append(name)
        raise ConnectionError("refused")

    with SummaryWriter(store.url) as writer:
        store.before_put = refuse
        with pytest.warns(TallyboardWarning, match="refused") as caught:  # noqa: PT031
            for step in range(100):
                writer.add_scalar("x", 1.0, step)
                writer.flush()
            assert wait_for(lambda: len(attempts) > 3)
            store.before_put = lambda name: None
            assert wait_for(lambda: store.steps() == list(range(100)))
    [warning] = caught
    assert str(spools) in str(warning.message)


@pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")
def test_a_store_that_hangs_stalls_only_close_and_not_for_ever(store, eager, spools, monkeypatch):
    entered, answer = threading.Event(), threading.Event()
    store.before_put = lambda name: (entered.set(), answer.wait())
    writer = SummaryWriter(store.url)
    monkeypatch.setattr(waiting, "LONGEST_WAIT", 0.05)
    writer.flush()
    assert entered.wait(60)
    monkeypatch.setattr(carrier, "PATIENCE", 0.05)
    threads = threading.active_count()
    for step in range(3):
        writer.add_scalar("x", 1.0, step)
        writer.flush()
        with pytest.raises(OSError, match="no answer") as caught:
            writer.close()
    assert threading.active_count() <= threads
    [spool] = spools.iterdir()
    assert f"The data is in {spool}" in str(caught.value)
    assert [step for step, _ in read_scalars(spool / "events", "x")] == [0, 1, 2]
    answer.set()
    assert wait_for(lambda: not spool.exists())
    assert store.steps() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")
def test_a_name_that_the_store_refuses_does_not_hold_up_the_others(store, eager):
    def refuse_a(name):
        if name.startswith("m_a/"):
            raise ValueError("bad key")

    store.before_put = refuse_a
    with SummaryWriter(store.url) as writer:
        for step in range(2):
            writer.add_scalars("m", dict.fromkeys("abcdefgh", 1.0), step)
            writer.flush()
        assert wait_for(lambda: all(store.steps("m", f"m_{key}") == [0, 1] for key in "bcdefgh"))
        store.before_put = lambda name: None
        assert wait_for(lambda: store.steps("m", "m_a") == [0, 1])


def test_a_dropped_writer_is_uploaded_and_leaves_nothing(store, spools):
    descriptors = len(os.listdir("/dev/fd"))
    SummaryWriter(store.url).add_scalars("m", {"a": 1.0}, 3)
    assert wait_for(lambda: not any(spools.iterdir()))
    assert store.steps("m", "m_a") == [3]
    assert wait_for(lambda: len(os.listdir("/dev/fd")) <= descriptors)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_has_a_spool_of_its_own_from_its_first_use(store, spools, clone):
    with SummaryWriter(store.url) as writer:
        writer.add_scalar("x", 1.0, 0)
        twin = clone(writer)
        assert len(list(spools.iterdir())) == 1
    with twin:
        twin.add_scalar("x", 1.0, 1)
    assert store.steps() == [0, 1]


@pytest.mark.filterwarnings("ignore:the event file .* was deleted")
def test_threads_log_while_another_closes(store, eager, spools):
    writer = SummaryWriter(store.url)

    def log(tag):
        for step in range(200):
            writer.add_scalar(tag, 1.0, step)
            if step % 20 == 0:
                writer.close()

    threads = [threading.Thread(target=log, args=(tag,)) for tag in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    writer.close()
    assert [store.steps(tag) for tag in "abcd"] == [list(range(200))] * 4
    assert not any(spools.iterdir())


def test_logging_goes_on_when_the_spool_is_deleted(store, spools):
    with SummaryWriter(store.url) as writer:
        writer.add_scalar("x", 1.0, 0)
        # Closing one series waits for the upload, and leaves the main log open.
        writer.add_scalars("m", {"a": 1.0}, 0)
        writer.all_writers[f"{store.url}/m_a"].close()
        [spool] = spools.iterdir()
        shutil.rmtree(spool)
        with pytest.warns(TallyboardWarning, match="deleted"):
            writer.add_scalar("x", 1.0, 1)
    assert store.steps() == [0, 1]


def test_close_uploads_by_itself_where_no_thread_can_be_started(store, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with SummaryWriter(store.url) as writer:
        writer.add_scalar("x", 1.0, 0)
    assert store.steps() == [0]


def test_other_files_arrive_in_order_and_are_read_back(store):
    directory = open_directory(store.url, flush_secs=120)
    assert directory.read_file("index") is None
    for part in ("a", "b"):
        directory.child(part).write_file("data", part.encode())
        directory.write_file("index", (directory.read_file("index") or b"") + part.encode())
    directory.close()
    names = [name for name, _ in store.puts]
    assert (names[0], names[-2:]) == ("a/data", ["b/data", "index"])
    assert open_directory(store.url, flush_secs=120).read_file("index") == b"ab"


def test_in_an_outage_a_file_is_never_taken_for_missing(store):
    store.mirror.mkdir()
    for name in ("seen", "unseen"):
        (store.mirror / name).write_bytes(b"earlier")
    directory = open_directory(store.url, flush_secs=120)
    directory.read_file("seen")
    store.down = True
    assert (directory.read_file("seen"), directory.read_file("new")) == (b"earlier", None)
    with pytest.raises(OSError, match="cannot read from counting://run"):
        directory.read_file("unseen")


def test_a_file_writer_takes_a_url(store):
    FileWriter(store.url).close()
    [(name, _)] = store.puts
    assert read_file(Path(store.mirror, name))[0].file_version == "brain.Event:2"
