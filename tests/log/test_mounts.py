"""Network mounts and mounted buckets: quick, slow, stalled, and publishing only on close."""

import errno
import os
import re
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from tallyboard import SummaryWriter, TallyboardWarning
from tallyboard._log.spooling import mount as mount_destination

from support.events import event_files, read_events, read_file
from support.processes import fork, isolated, join, run
from support.retries import retried
from support.server import wait_for
from support.steps import log_steps, read_steps

GCSFUSE, MOUNTPOINT = {"kind": "fuse.gcsfuse"}, {"kind": "fuse.mount-s3"}
UNKNOWN = {"kind": "fuse"}


@pytest.fixture(autouse=True)
def _no_pause_between_writes(monkeypatch):
    monkeypatch.setattr(mount_destination, "BUCKET_REWRITE_SECONDS", 0)


def is_spooled(writer):
    return writer.file_writer.event_writer.log.native.is_spooled()


def arrives(directory, steps, tag="x"):
    return wait_for(lambda: read_steps(directory, tag, torn_tail=True) == list(steps), seconds=30)


def test_a_local_disk_gets_no_thread_and_no_spool(tmp_path, spools):
    before = threading.active_count()
    with SummaryWriter(tmp_path / "run") as writer:
        log_steps(writer, range(100))
        writer.flush()
        assert (threading.active_count(), list(spools.iterdir())) == (before, [])


@retried
def test_a_quick_mount_is_appended_to_directly_and_published_by_flush(mounts, unhurried, spools):
    mount = mounts("cached")
    with SummaryWriter(mount.path) as writer:
        for start in (0, 100):
            log_steps(writer, range(start, start + 100))
            writer.flush()
            assert read_steps(mount.backing) == list(range(start + 100))
        assert not is_spooled(writer)
        assert not any(spools.iterdir())
    assert len(event_files(mount.backing)) == 1


def test_a_slow_mount_moves_to_the_spool_and_gets_each_event_once(mounts, spools):
    mount = mounts(delay=0.002)
    with SummaryWriter(mount.path / "run", purge_step=0) as writer:
        for step in range(50):
            with writer.batch():
                log_steps(writer, [step])
            writer.add_scalars("m", {"a": step, "late" if step > 20 else "early": step}, step)
        assert is_spooled(writer)
        assert arrives(mount.backing / "run", range(50))
        log_steps(writer, [50])
        assert arrives(mount.backing / "run", range(51))
    for name, steps in {"a": range(50), "early": range(21), "late": range(21, 50)}.items():
        assert read_steps(directory := mount.backing / f"run/m_{name}", "m") == list(steps)
        assert sum(event.HasField("session_log") for event in read_events(directory)) == 2
    assert len(event_files(mount.backing / "run")) == 2
    assert not any(spools.iterdir())


@retried
def test_once_it_is_seen_to_be_slow_nothing_waits_for_a_stalled_mount(mounts):
    mount = mounts()
    with SummaryWriter(mount.path / "run") as writer:
        writer.add_scalars("m", {"old": 0}, 0)
        mount.delay(0.3)
        log_steps(writer, [0])
        mount.delay(0)
        # Any call that touched the mount would meet the outage.
        mount.fail_requests(errno.EIO)
        with pytest.warns(TallyboardWarning, match="Input/output error"):  # noqa: PT031
            log_steps(writer, range(1, 100))
            writer.add_scalars("m", {"old": 1, **dict.fromkeys(map(str, range(20)), 1)}, 1)
            writer.add_hparams({"a": 1}, {"b": 2}, run_name="sub")
            assert wait_for(
                lambda: writer.file_writer.event_writer.log.directory.carrier.is_failing
            )
        mount.fail_requests(0)
        with pytest.raises(OSError, match="Input/output"):  # From closing the direct files.
            writer.close()
    assert read_steps(mount.backing / "run") == list(range(100))
    assert read_steps(mount.backing / "run/m_old", "m") == [0, 1]
    assert read_steps(mount.backing / "run/m_19", "m") == [1]


def test_a_mount_that_is_known_to_be_slow_starts_spooled(mounts):
    mount = mounts(delay=0.002)
    with SummaryWriter(mount.path / "first") as writer:
        log_steps(writer, range(5))
    with SummaryWriter(mount.path / "second") as writer:
        assert is_spooled(writer)
    (mount.backing / "file").touch()
    with pytest.raises(NotADirectoryError):
        SummaryWriter(mount.path / "file" / "run")


def test_a_slow_mount_stays_direct_if_there_can_be_no_spool(mounts, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TALLYBOARD_SPOOL", str(tmp_path / "file"))
    mount = mounts(delay=0.002)
    with SummaryWriter(mount.path) as writer:
        with pytest.warns(TallyboardWarning, match="written directly.*TALLYBOARD_SPOOL"):
            log_steps(writer, range(10))
        assert read_steps(mount.backing) == list(range(10))


@pytest.mark.parametrize("forced", ["direct", "spooled"])
@pytest.mark.parametrize("slow", [False, True])
def test_the_variable_forces_either_way(mounts, unhurried, monkeypatch, tmp_path, forced, slow):
    monkeypatch.setenv("TALLYBOARD_WRITES", forced)
    directory = mounts(delay=0.002).path if slow else tmp_path / "run"
    with SummaryWriter(directory) as writer:
        log_steps(writer, range(10))
        assert is_spooled(writer) == (forced == "spooled")
        writer.flush()
        assert read_steps(directory) == list(range(10))
    monkeypatch.setenv("TALLYBOARD_WRITES", "quick")
    with pytest.raises(ValueError, match="TALLYBOARD_WRITES must be"):
        SummaryWriter(directory)


def test_forks_follow_the_move_to_the_spool(mounts):
    run(forks_follow, mount := mounts(delay=0.002))
    for tag in ("x", "child", "late"):
        assert read_steps(mount.backing, tag) == list(range(10))
    assert len(event_files(mount.backing)) == 2


def forks_follow(mount):
    writer, (wait, wake) = SummaryWriter(mount.path), os.pipe()

    def late():
        os.read(wait, 1)
        log_steps(writer, [0], "late")
        assert is_spooled(writer)
        log_steps(writer, range(1, 10), "late")

    waiting = fork(late)
    join(fork(log_steps, writer, range(10), "child"))
    log_steps(writer, range(10))
    os.write(wake, b".")
    join(waiting)


def log_and_die(directory, steps):
    log_steps(SummaryWriter(directory), steps)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("forced", ["direct", "spooled"])
def test_the_next_writer_recovers_the_spool_of_a_killed_one(mounts, monkeypatch, spools, forced):
    mount = mounts(delay=0.002)
    run(log_and_die, mount.path, range(100), status=-signal.SIGKILL)
    assert any(spools.iterdir())
    monkeypatch.setenv("TALLYBOARD_WRITES", forced)
    with SummaryWriter(mount.path) as writer:
        log_steps(writer, [100])
    assert read_steps(mount.backing) == list(range(101))
    assert not any(spools.iterdir())


BUCKETS = pytest.mark.parametrize(
    ("options", "settings", "forced"),
    [
        (["publish_on_close"], GCSFUSE, ""),
        (["publish_on_close", "no_reopening"], MOUNTPOINT, ""),
        (["publish_on_close", "cached"], UNKNOWN, ""),
        (["publish_on_close", "no_reopening"], {}, ""),
        (["publish_on_close", "no_reopening"], {}, "direct"),
    ],
    ids=["gcsfuse", "mountpoint-s3", "unknown", "a share without reopening", "forced direct"],
)


@BUCKETS
def test_a_bucket_is_published_by_flush_and_while_the_job_is_quiet(
    mounts, unhurried, monkeypatch, options, settings, forced
):
    monkeypatch.setenv("TALLYBOARD_WRITES", forced)
    mount = mounts(*options, **settings)
    with SummaryWriter(mount.path / "run", flush_secs=0.5) as writer:
        for step in range(3):
            log_steps(writer, [step])
            writer.flush()
            assert read_steps(mount.backing / "run") == list(range(step + 1))
        for step in (3, 4):
            log_steps(writer, [step])
            assert arrives(mount.backing / "run", range(step + 1))
        writer.add_embedding(np.eye(2), global_step=0)
    assert all(read_file(path)[0].file_version for path in event_files(mount.backing / "run"))
    assert (mount.backing / "run" / "projector_config.pbtxt").exists()


def listed_embeddings(directory):
    return re.findall(r'tensor_name: "(.*)"', (directory / "projector_config.pbtxt").read_text())


@BUCKETS
@pytest.mark.filterwarnings("ignore:.*has replaced an earlier one")
def test_a_bucket_takes_one_embedding_after_another(mounts, monkeypatch, options, settings, forced):
    monkeypatch.setenv("TALLYBOARD_WRITES", forced)
    mount = mounts(*options, **settings)
    for steps in ([0, 1], [2, 1]):
        with SummaryWriter(mount.path) as writer:
            for step in steps:
                writer.add_embedding(np.array([steps]), global_step=step)
    assert listed_embeddings(mount.backing) == [f"default:0000{step}" for step in range(3)]
    assert (mount.backing / "00001/default/tensors.tsv").read_text() == "2\t1\n"
    assert not any(mount.backing.rglob(".*"))


def test_a_failure_between_deleting_the_index_and_creating_it_loses_no_entry(mounts, monkeypatch):
    mount, unlink = mounts("publish_on_close", "no_reopening", **MOUNTPOINT), Path.unlink

    def unlink_and_fail(path, **options):
        unlink(path, **options)
        if path.name == "projector_config.pbtxt":
            mount.fail_closes(errno.EIO)

    with SummaryWriter(mount.path) as writer:
        writer.add_embedding(np.eye(2), global_step=0)
        writer.close()
        monkeypatch.setattr(Path, "unlink", unlink_and_fail)
        with pytest.raises(OSError, match="Input/output"):
            writer.add_embedding(np.eye(2), global_step=1)
        monkeypatch.setattr(Path, "unlink", unlink)
        mount.fail_closes(0)
    with SummaryWriter(mount.path) as writer:
        writer.add_embedding(np.eye(2), global_step=2)
    assert listed_embeddings(mount.backing) == [f"default:0000{step}" for step in range(3)]


def test_a_mount_that_cannot_delete_either_keeps_its_first_embedding(mounts):
    mount = mounts("publish_on_close", "no_reopening", "no_deleting", **MOUNTPOINT)
    with SummaryWriter(mount.path) as writer:
        writer.add_embedding(np.eye(2), global_step=0)
        for step in (1, 2):
            with pytest.raises(PermissionError, match=r"neither overwriting nor deleting.*pbtxt"):
                writer.add_embedding(np.eye(2), global_step=step)
    assert listed_embeddings(mount.backing) == ["default:00000"]


@pytest.mark.parametrize(("settings", "forced"), [(GCSFUSE, ""), (UNKNOWN, "direct")])
def test_files_that_are_sent_again_stay_short(mounts, monkeypatch, unhurried, settings, forced):
    monkeypatch.setenv("TALLYBOARD_WRITES", forced)
    mount = mounts("publish_on_close", **settings)
    with SummaryWriter(mount.path) as writer:
        for step in range(60):
            writer.add_text("t", "x" * 40_000, step)
            writer.flush()
    logged = sum(path.stat().st_size for path in event_files(mount.backing))
    assert 60 * 40_000 < logged < mount.bytes_published <= 4 * logged + 60 * (64 << 10)


def test_an_error_from_closing_a_direct_file_is_raised_and_logging_goes_on(mounts, monkeypatch):
    monkeypatch.setenv("TALLYBOARD_WRITES", "direct")
    mount = mounts("publish_on_close")
    writer = SummaryWriter(mount.path)
    for step, ending in enumerate([writer.flush, writer.close]):
        log_steps(writer, [step], "lost")
        mount.fail_closes(errno.EDQUOT)
        with pytest.raises(OSError, match=r"quota.*tfevents"):
            ending()
        mount.fail_closes(0)
    with writer:
        log_steps(writer, [2])
    assert read_steps(mount.backing) == [2]


def test_such_an_error_is_a_warning_while_the_job_is_quiet(mounts, monkeypatch, recwarn):
    monkeypatch.setenv("TALLYBOARD_WRITES", "direct")
    mount = mounts("publish_on_close")
    mount.fail_closes(errno.EIO)
    writer = SummaryWriter(mount.path)
    assert wait_for(lambda: any("may be lost" in str(warning.message) for warning in recwarn))
    with pytest.raises(OSError, match="Input/output"):
        writer.close()


@pytest.mark.parametrize("options", [[], ["no_reopening"]], ids=["gcsfuse", "mountpoint-s3"])
def test_with_a_spool_an_error_from_closing_loses_nothing(mounts, unhurried, eager, options):
    mount = mounts("publish_on_close", *options, **GCSFUSE)
    with SummaryWriter(mount.path) as writer:
        log_steps(writer, [0])
        writer.flush()
        mount.fail_closes(errno.EIO)
        log_steps(writer, [1])
        with pytest.warns(TallyboardWarning, match="Input/output.*will catch up"):
            writer.flush()
        mount.fail_closes(0)
        assert arrives(mount.backing, range(2))


@pytest.mark.parametrize("torn_at", [0, 5, 39, 60, 10_000])
def test_an_append_that_was_cut_short_is_completed(
    tmp_path, unhurried, monkeypatch, eager, torn_at
):
    monkeypatch.setenv("TALLYBOARD_WRITES", "spooled")
    write = os.write

    def cut_short(descriptor, data):
        monkeypatch.setattr(os, "write", write)
        write(descriptor, data[:torn_at])
        raise OSError(errno.ETIMEDOUT, "the server is gone")

    with SummaryWriter(tmp_path / "run") as writer:
        writer.flush()
        monkeypatch.setattr(os, "write", cut_short)
        log_steps(writer, range(5))
        with pytest.warns(TallyboardWarning, match="server is gone"):
            writer.flush()
    assert read_steps(tmp_path / "run") == list(range(5))


def test_the_file_that_frameworks_upload_is_on_the_mount_and_complete(mounts, tmp_path):
    mount, copies = mounts("publish_on_close", **GCSFUSE), tmp_path / "copies"
    copies.mkdir()
    writer = SummaryWriter(mount.path)
    for step in range(3):
        log_steps(writer, [step])
        path = Path(writer.file_writer.event_writer._file_name)
        (copies / path.stem).write_bytes(path.read_bytes())  # Composer drops the last part.
        writer.close()
        assert path.read_bytes() == (copies / path.stem).read_bytes()
    assert read_steps(copies) == [0, 1, 2]


@isolated
def test_descriptors_go_to_the_files_in_use(tmp_path):
    def open_directories():
        return {Path(file.path).parent.name for file in psutil.Process().open_files()}

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    idle = [SummaryWriter(tmp_path / str(number)) for number in range(64)]
    writer = SummaryWriter(tmp_path / "late")
    assert {"late", "63"} <= open_directories() - {"0"}
    log_steps(idle[0], range(2))
    assert "0" in open_directories()
    for step in range(3):
        writer.add_scalars("m", dict.fromkeys(map(str, range(60)), step), step)
    assert {f"m_{key}" for key in range(60)} <= open_directories()
    assert read_steps(tmp_path / "0") == [0, 1]
