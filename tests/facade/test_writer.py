"""The writer's life cycle, batches and whole-model logging."""

import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from tallyboard import SummaryWriter, TallyboardWarning, histc

from support.events import event_files, read_events, read_scalars, read_values, run_directories


def test_a_record_is_in_the_file_when_the_call_returns(writer, tmp_path):
    assert read_events(tmp_path)[0].file_version == "brain.Event:2"
    writer.add_scalar("x", 1.0, 1)
    assert read_scalars(tmp_path, "x") == [(1, 1.0)]


def test_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter(comment="_lr3", filename_suffix=".v2") as writer:
        host = re.escape(socket.gethostname())
        assert re.fullmatch(rf"runs/\w{{3}}\d\d_\d\d-\d\d-\d\d_{host}_lr3", writer.get_logdir())
        [path] = event_files(writer.log_dir)
        assert re.fullmatch(
            rf"events\.out\.tfevents\.\d{{10}}\.{host}\.\d+\.\d{{6}}\.0\.v2", path.name
        )
    assert SummaryWriter(logdir=Path("kept")).get_logdir() == Path("kept")


def test_logging_after_close_opens_a_new_file(writer, tmp_path):
    for step in range(12):
        writer.add_scalar("x", 1.0, step)
        writer.close()
        writer.close()
        writer.flush()
        assert writer.file_writer is writer.all_writers is None
    assert len(event_files(tmp_path)) == 12
    assert [step for step, _ in read_scalars(tmp_path, "x")] == list(range(12))


def test_purge_markers_are_written_twice_in_each_directory_and_only_once(tmp_path):
    with SummaryWriter(tmp_path, purge_step=2) as writer:
        for step in (2, 3):
            writer.add_scalar("x", 1.0, step)
            writer.add_scalars("m", {"a": 1.0}, step)
            writer.close()
    for directory in (tmp_path, tmp_path / "m_a"):
        markers = [e.step for e in read_events(directory) if e.HasField("session_log")]
        assert markers == [2, 2]


def test_write_to_disk_false_checks_and_writes_nothing(tmp_path):
    with SummaryWriter(tmp_path / "run", write_to_disk=False) as writer:
        writer.add_scalars("m", {"a": 1.0})
        with pytest.raises(ValueError, match="no element"):
            writer.add_histogram("x", [])
    assert list(tmp_path.iterdir()) == []


def test_add_scalars_writes_all_or_nothing_and_stays_inside_the_run(tmp_path):
    with SummaryWriter(tmp_path / "run") as writer:
        with pytest.raises(NotImplementedError, match="m/b"):
            writer.add_scalars("m", {"a": 1.0, "b": None})
        assert run_directories(tmp_path) == ["run"]
        writer.add_scalars("m", {"/../../out": 1.0})
    assert run_directories(tmp_path) == ["run", "run/m_/%2e%2e/%2e%2e/out"]


def test_a_batch_is_written_at_its_outermost_end(writer, tmp_path):
    with writer.batch():
        with writer.batch():
            writer.add_scalar("x", 1.0, 1)
        assert read_values(tmp_path) == []
    assert read_scalars(tmp_path, "x") == [(1, 1.0)]


def test_a_batch_is_bounded_and_flush_writes_it(writer, tmp_path):
    with writer.batch():
        for step in range(30):
            writer.add_text("x", "a" * 50_000, step)
            assert len(event_files(tmp_path)) == 1
            assert (step + 1) * 50_000 - event_files(tmp_path)[0].stat().st_size < 256 << 10
        writer.add_scalar("last", 1.0)
        writer.flush()
        assert len(read_values(tmp_path)) == 31


def test_a_batch_does_not_hold_back_another_thread(writer, tmp_path):
    with writer.batch():
        writer.add_scalar("x", 1.0, 1)
        other = threading.Thread(target=writer.add_scalar, args=("x", 2.0, 2))
        other.start()
        other.join()
        assert read_scalars(tmp_path, "x") == [(1, 1.0), (2, 2.0)]


@pytest.mark.parametrize("bins", ["tensorflow", 10, "sqrt"])
def test_add_histograms_equals_a_loop(tmp_path, bins):
    torch.manual_seed(0)
    model = {f"layer{i}": torch.randn(size) for i, size in enumerate([3, 10**6, *[40_000] * 30])}
    model |= {"list": [1, 2], "sparse": torch.eye(3).to_sparse(), "done": histc([1, 2])}
    with SummaryWriter(tmp_path / "all") as at_once, SummaryWriter(tmp_path / "loop") as loop:
        at_once.add_histograms(model, 5, bins)
        for tag, values in model.items():
            loop.add_histogram(tag, values, 5, bins)
    assert len(read_values(tmp_path / "all")) == len(model)
    assert read_values(tmp_path / "all") == read_values(tmp_path / "loop")


@pytest.mark.parametrize(
    ("tag", "values", "error"),
    [
        ("bad", object(), NotImplementedError),
        ("bad", np.ones(0), ValueError),
        ("bad", np.full(2, 1e30), ValueError),
        ("bad\ud800", [1], ValueError),
    ],
)
def test_add_histograms_writes_nothing_if_an_entry_is_bad(writer, tmp_path, tag, values, error):
    with pytest.raises(error, match="bad"):
        writer.add_histograms({"good": [1.0], tag: values}, bins=10)
    assert read_values(tmp_path) == []


def test_add_histograms_goes_on_past_a_diverged_or_missing_tensor(writer, tmp_path):
    with pytest.warns(TallyboardWarning, match="'diverged'"):
        writer.add_histograms({"diverged": np.full(3, np.nan), "frozen": None, "good": [1.0]})
    assert [value.tag for _, value in read_values(tmp_path)] == ["good"]


def test_the_main_job_imports_nothing_heavy(tmp_path):
    code = """if True:
        import sys, numpy
        loaded_by_numpy = set(sys.modules)
        import tallyboard
        with tallyboard.SummaryWriter(sys.argv[1]) as writer:
            writer.add_scalar("a", 1)
            writer.add_scalars("a", {"b": 1})
            writer.add_histogram("h", [1, 2])
            writer.add_text("t", "text")
        heavy = {"torch", "tensorboard", "google.protobuf", "PIL", "fsspec", "numpy.ma"}
        print(*heavy & set(sys.modules) - loaded_by_numpy)
    """
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).strip() == b""
    assert len(read_values(tmp_path)) == 3
