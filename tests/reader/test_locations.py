"""Files, trees, links and URLs, and files that change while they are read."""

import builtins
import itertools
import os
import signal
import threading

import fsspec
import pyarrow as pa
import pytest

from tallyboard import SummaryWriter, TallyboardWarning, reader
from tallyboard._log.spooling import series
from tallyboard._reading import files, names

from support.records import NAME, framed, rows, scalar, write_run
from support.stores import BUCKET, clear_memory_store, empty_s3


def runs_of(path):
    return rows(reader.scalars(path), "run")


def test_a_file_of_any_name_a_tree_and_a_file_url(tmp_path):
    for run in ["", "b", "a/deep", ".hidden", "a tfevents directory"]:
        write_run(tmp_path / run, scalar("x", 0))
    other = write_run(tmp_path, scalar("x", 1), name="log.bin")
    os.mkfifo(tmp_path / "b" / "tfevents.pipe")
    (tmp_path / "b" / "tfevents.empty").touch()
    expected = [".", ".hidden", "a/deep", "a tfevents directory", "b"]
    assert runs_of(tmp_path) == runs_of(tmp_path.as_uri()) == runs_of(bytes(tmp_path)) == expected
    assert rows(reader.scalars(other), "run", "step") == [(".", 1)]


def test_a_missing_path_is_an_error_and_an_empty_one_is_not(tmp_path):
    assert runs_of(tmp_path) == []
    for path in [tmp_path / "missing", "memory://missing"]:
        with pytest.raises(FileNotFoundError, match="missing"):
            reader.scalars(path)
    with pytest.raises(OSError, match=r"cannot read unknown://me:\*\*\*@bucket"):
        reader.scalars("unknown://me:secret@bucket")


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_run(tmp_path / "logs" / "a", scalar("x", 0))
    write_run(tmp_path / "elsewhere", scalar("x", 0))
    links = {"a/up": "..", "a/above": "../..", "b": "../elsewhere", "b/back": "../logs", "c": "c"}
    for link, target in links.items():
        (tmp_path / "logs" / link).symlink_to(target)
    assert runs_of(tmp_path / "logs") == ["a", "b"]


def test_each_directory_is_one_run_under_its_real_name(tmp_path):
    names = [f"run{number}" for number in range(7)]
    for name in names:
        write_run(tmp_path / "logs" / name / "train", scalar("x", 0))
    for name, other in itertools.permutations(names, 2):
        (tmp_path / "logs" / name / other).symlink_to(f"../{other}")
    write_run(tmp_path / "outside", scalar("x", 0))
    for link, target in {"latest": "run6", "best": "../outside", "outside": "../outside"}.items():
        (tmp_path / "logs" / link).symlink_to(target)
    assert runs_of(tmp_path / "logs") == ["outside", *(f"{name}/train" for name in names)]
    assert rows(reader.scalars(tmp_path / "logs", runs="latest/t*"), "run") == ["run6/train"]


def test_what_cannot_be_opened_is_left_out_with_a_warning(tmp_path, monkeypatch):
    write_run(tmp_path / "a", scalar("x", 0))
    locked, usual = write_run(tmp_path / "b", scalar("x", 0)), builtins.open
    (tmp_path / "a" / "tfevents.dangling").symlink_to("nowhere")

    def refusing(path, mode):  # No permission stops root, who may be running the tests.
        if path == str(locked):
            raise PermissionError(13, "Permission denied", path)
        return usual(path, mode)

    monkeypatch.setattr(files, "open", refusing, raising=False)
    with pytest.warns(TallyboardWarning, match="left out") as caught:
        assert runs_of(tmp_path) == ["a"]
    assert [str(each.message).split(": ")[0] for each in caught] == [
        str(tmp_path / "a" / "tfevents.dangling"),
        str(locked),
    ]
    with pytest.raises(PermissionError):
        reader.scalars(locked)


def test_a_directory_whose_name_is_not_utf8(tmp_path):
    write_run(tmp_path / os.fsdecode(b"caf\xe9"), scalar("x", 0))
    assert pa.table(reader.scalars(tmp_path))["run"].to_pylist() == ["caf\\udce9"]


def test_urls(monkeypatch):
    monkeypatch.setattr(files._RemoteFile, "window", 100)
    clear_memory_store()
    with empty_s3():
        for url in [f"s3://{BUCKET}/logs", "memory://logs"]:
            for step in range(2):  # The second time, a cached listing would be stale.
                with SummaryWriter(url) as writer:
                    writer.add_scalars("pair", {"a": 1}, step)
                    writer.add_scalar("x" * 200, 1, step)
                expected = [(run, n) for run in (".", "pair_a") for n in range(step + 1)]
                assert rows(reader.scalars(url + "/"), "run", "step") == expected
            fsspec.url_to_fs(url)[0].pipe_file(f"{url}/one", framed(scalar("x", 5)))
            assert rows(reader.scalars(f"{url}/one"), "step") == [5]
            with pytest.raises(FileNotFoundError):
                reader.scalars(f"{url}/missing")


def test_the_pieces_that_a_writer_leaves_in_a_store_are_no_restarts(monkeypatch):
    monkeypatch.setattr(series, "LARGEST_OBJECT", 300)
    clear_memory_store()
    with SummaryWriter("memory://logs") as writer:
        for number in range(50):
            writer.add_scalar("no step", number)
        for step in [*range(30), 10]:
            writer.add_scalar("rolled back", step, step)
    assert len(fsspec.filesystem("memory").ls("logs")) > 5
    with pytest.warns(TallyboardWarning, match="left out 20 points"):
        assert rows(reader.scalars("memory://logs"), "value") == [*range(50), *range(11)]


def test_a_log_that_is_being_written_gives_a_prefix(tmp_path):
    writer = SummaryWriter(tmp_path)  # Before the thread, so that the first read finds a file.

    def log():
        with writer:
            for step in range(100_000):
                writer.add_scalar("x", step, step)

    (thread := threading.Thread(target=log)).start()
    while thread.is_alive():
        steps = rows(reader.scalars(tmp_path), "step")
        assert steps == list(range(len(steps)))
    assert len(reader.scalars(tmp_path)["step"]) == 100_000


def at_the_first_tag(monkeypatch, action):
    """Runs `action` from within the native reader."""
    monkeypatch.setattr(names.Selection, "__call__", lambda _, name: name == "." or not action())


def test_a_file_that_shrinks_while_it_is_read(tmp_path, monkeypatch):
    path = write_run(tmp_path, *[scalar("x", 1)] * 20_000, header=None)
    size = path.stat().st_size // 20_000
    at_the_first_tag(monkeypatch, lambda: os.truncate(path, 15_000 * size + 5))
    assert len(reader.scalars(tmp_path)["step"]) == 15_000


def test_ctrl_c_stops_a_read(tmp_path, monkeypatch):
    write_run(tmp_path, scalar("x", 1), name=NAME)
    at_the_first_tag(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        reader.scalars(tmp_path)
