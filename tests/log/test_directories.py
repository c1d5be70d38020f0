"""Directories that are shared, deleted, replaced or unusable, and writers that are copied."""

import copy
import itertools
import os
import pickle
import shutil
import threading
import time
import warnings

import pytest

from tallyboard import SummaryWriter, TallyboardWarning

from support.events import event_files, read_events
from support.processes import fork, isolated, join, run
from support.retries import retried
from support.steps import log_steps, read_steps


def log_until_warned(writer):
    """Returns the step of the call that found the file deleted."""
    deadline = time.monotonic() + 30
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TallyboardWarning)
        for step in itertools.count():
            log_steps(writer, [step])
            if caught or time.monotonic() > deadline:
                break
            time.sleep(0.01)
    [warning] = caught
    assert f"{writer.log_dir} was deleted" in str(warning.message)
    return step


def test_writers_made_within_a_second_keep_their_order(tmp_path):
    for step in range(120):
        log_steps(SummaryWriter(tmp_path), [step])
    assert len(event_files(tmp_path)) == 120
    assert read_steps(tmp_path) == list(range(120))


@isolated
def test_ranks_create_one_directory_at_once(tmp_path):
    directories, (wait, wake) = [tmp_path / str(n) / "a" / "b" for n in range(10)], os.pipe()

    def rank(number):
        os.read(wait, 1)
        for directory in directories:
            log_steps(SummaryWriter(directory), [number])

    ranks = [fork(rank, number) for number in range(8)]
    os.write(wake, bytes(8))
    for pid in ranks:
        join(pid)
    for directory in directories:
        assert len(event_files(directory)) == 8
        assert sorted(read_steps(directory)) == list(range(8))


@pytest.mark.parametrize("how", ["directory", "parent", "file", "move"])
def test_a_deleted_log_is_recreated_with_a_warning(tmp_path, how):
    with SummaryWriter(directory := tmp_path / "runs" / "run") as writer:
        {
            "directory": lambda: shutil.rmtree(directory),
            "parent": lambda: shutil.rmtree(directory.parent),
            "file": event_files(directory)[0].unlink,
            "move": lambda: directory.rename(tmp_path / "moved"),
        }[how]()
        step = log_until_warned(writer)
        log_steps(writer, [step + 1])
    assert read_events(directory)[0].file_version == "brain.Event:2"
    assert read_steps(tmp_path / "moved") + read_steps(directory) == list(range(step + 2))


@pytest.mark.parametrize("ending", ["flush", "close", "drop", "exit"])
def test_events_that_went_to_a_deleted_file_are_written_again(tmp_path, ending):
    run(log_into_a_deleted_file, tmp_path / "run", ending)
    assert read_steps(tmp_path / "run") == list(range(1, 10))


def log_into_a_deleted_file(directory, ending):
    warnings.simplefilter("ignore", TallyboardWarning)
    writers = [SummaryWriter(directory)]
    log_steps(writers[0], [0])
    writers[0].flush()
    shutil.rmtree(directory)
    log_steps(writers[0], range(1, 10))
    if ending == "exit":
        threading.Thread(target=lambda: (writers, threading.Event().wait()), daemon=True).start()
        return
    writers.clear() if ending == "drop" else getattr(writers[0], ending)()
    os._exit(0)


def test_a_run_that_is_deleted_after_its_last_event_stays_deleted(tmp_path):
    with SummaryWriter(directory := tmp_path / "run") as writer:
        log_steps(writer, range(10))
        time.sleep(0.02)  # File times advance in ticks.
        shutil.rmtree(directory)
    assert not directory.exists()


@isolated
def test_two_processes_list_their_embeddings_together(tmp_path):
    def add(tag):
        with SummaryWriter(tmp_path) as writer:
            for step in range(15):
                writer.add_embedding([[1.0]], global_step=step, tag=tag)

    for pid in [fork(add, tag) for tag in "ab"]:
        join(pid)
    assert (tmp_path / "projector_config.pbtxt").read_text().count("tensor_name") == 30


@isolated
def test_a_log_replaced_by_a_copy_goes_on_in_a_new_file(tmp_path):
    writer = SummaryWriter(directory := tmp_path / "run")
    log_steps(writer, [0], "before")
    shutil.copytree(directory, tmp_path / "backup")
    shutil.rmtree(directory)
    (tmp_path / "backup").rename(directory)
    assert list(range(log_until_warned(writer) + 1)) == read_steps(directory)
    assert read_steps(directory, "before") == [0]


@pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")
@retried  # The first event must come before the writer next looks for its file.
def test_a_directory_replaced_by_a_file_is_an_error_until_that_is_gone(tmp_path):
    with SummaryWriter(directory := tmp_path / "run") as writer:
        shutil.rmtree(directory)
        directory.touch()
        log_steps(writer, [0])
        for call in (writer.flush, lambda: log_steps(writer, [1])):
            with pytest.raises(FileExistsError, match="run"):
                call()
        directory.unlink()
        log_steps(writer, [2])
    assert read_steps(directory) == [0, 2]


@isolated
def test_a_deletion_in_the_middle_of_a_call_is_no_error(tmp_path):
    warnings.simplefilter("ignore", TallyboardWarning)
    writer = SummaryWriter(directory := tmp_path / "run")

    def delete():
        for _ in range(300):
            shutil.rmtree(directory, ignore_errors=True)
            time.sleep(0.001)

    cleaner = fork(delete)
    while os.waitpid(cleaner, os.WNOHANG) == (0, 0):
        log_steps(writer, [0], "during")
        writer.close()
    log_steps(writer, [1])
    assert read_steps(directory) == [1]


def test_uploads_that_drop_the_last_part_of_a_name_stay_apart_and_in_order(tmp_path):
    writer = SummaryWriter(tmp_path)
    for step in range(7):
        log_steps(writer, [step])
        writer.close()
    stems = [path.stem for path in event_files(tmp_path)]
    assert (len(stems), sorted(set(stems))) == (7, stems)


def test_chdir_has_no_effect(tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with SummaryWriter("run") as writer:
        monkeypatch.chdir(elsewhere)
        log_steps(writer, [0])
        writer.close()
        log_steps(writer, [1])
        log_steps(copy.deepcopy(writer), [2])
        writer.add_scalars("m", {"a": 0}, 0)
    assert read_steps(tmp_path / "run") == [0, 1, 2]
    assert read_steps(tmp_path / "run" / "m_a", "m") == [0]
    assert os.listdir(elsewhere) == []


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_copy_opens_its_own_file_on_first_use_and_does_not_purge(tmp_path, clone):
    with SummaryWriter(tmp_path, purge_step=0) as writer, writer.batch():
        log_steps(writer, [0])
        with clone(writer) as other:
            assert len(event_files(tmp_path)) == 1
            log_steps(other, [0], "copy")
        log_steps(writer, [1])
    assert len(event_files(tmp_path)) == 2
    assert (read_steps(tmp_path), read_steps(tmp_path, "copy")) == ([0, 1], [0])
    assert sum(event.HasField("session_log") for event in read_events(tmp_path)) == 2


@pytest.mark.parametrize(
    ("path", "error"), [("file", FileExistsError), ("file/run", NotADirectoryError)]
)
def test_a_path_that_is_a_file(tmp_path, path, error):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(error, match=path):
        SummaryWriter(tmp_path / path)
    assert (tmp_path / "file").read_text() == "kept"


@isolated
def test_a_directory_without_permission(tmp_path):
    tmp_path.chmod(0o555)
    if os.geteuid() == 0:
        os.seteuid(65534)
    with pytest.raises(PermissionError, match=tmp_path.name):
        SummaryWriter(tmp_path)


def test_a_directory_whose_name_is_not_unicode(tmp_path):
    with SummaryWriter(directory := tmp_path / os.fsdecode(b"caf\xe9")) as writer:
        log_steps(writer, [0])
    assert read_steps(directory.rename(tmp_path / "plain")) == [0]
