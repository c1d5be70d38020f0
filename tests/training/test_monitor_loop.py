"""The Monitor's handling of steps, metrics, evaluations and files."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tallyboard import TallyboardWarning
from tallyboard.training import JsonWriter, Monitor, get_event_storage
from tallyboard.training._loop import speed

from support.events import event_files, read_file, read_scalars, read_values, run_directories
from support.server import tensorboard, wait_for
from support.stores import download


@pytest.mark.parametrize(
    ("steps", "due"),
    [
        (range(25), [0, 10, 20]),
        (range(1, 25), [1, 10, 20]),
        (range(1005, 1021), [1005, 1010, 1020]),
        (range(1, 40, 7), [1, 15, 22, 36]),
        ([step // 4 for step in range(50)], [0, 10]),
        ([0, 1, 2, 30, 31], [0, 30]),
        ([*range(12), *range(5, 12)], [0, 10, 5, 10]),
    ],
)
def test_due_steps(tmp_path, steps, due):
    with Monitor(tmp_path, summary_interval=10) as monitor:
        for step in steps:
            monitor.on_batch_end(step, {"loss": step})
        assert read_scalars(tmp_path / "train", "loss") == [(step, step) for step in due]
    assert run_directories(tmp_path) == ["train"]


def test_metrics_that_miss_the_due_report_are_logged_once_in_each_interval(tmp_path):
    with Monitor(tmp_path, summary_interval=10) as monitor:
        for step in range(30):
            monitor.on_batch_end(step, {"g": 1, **({"rare": 1} if step % 5 == 4 else {})})
            monitor.on_batch_end(step, {"d": 1})
    for tag, steps in {"g": [0, 10, 20], "d": [0, 10, 20], "rare": [4, 14, 24]}.items():
        assert read_scalars(tmp_path / "train", tag) == [(step, 1) for step in steps]


@pytest.mark.parametrize("ending", ["", "del monitor; import os; os._exit(0)"])
def test_the_last_evaluation_is_written_without_close(tmp_path, ending):
    code = f"""if True:
        from tallyboard.training import Monitor
        monitor = Monitor({str(tmp_path)!r})
        monitor.on_batch_end(3, {{"loss": 2}}, train=False)
        {ending}
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert read_scalars(tmp_path / "validation", "loss") == [(3, 2)]


def test_arguments_of_the_wrong_kind(tmp_path):
    with pytest.raises(TypeError, match="log_dir must be a path"):
        Monitor(torch.nn.Linear(1, 1))
    with Monitor(tmp_path) as monitor, pytest.raises(TypeError, match="metrics must map"):
        monitor.on_batch_end(0, 0.5)


def test_validation_is_averaged_and_overlays(tmp_path):
    with Monitor(tmp_path, summary_interval=1) as monitor:
        monitor.on_batch_end(5, {"loss": 9})
        monitor.on_batch_end(5, {"loss": 1, "rare": 7}, train=False, batch_size=3)
        monitor.on_batch_end(5, {"loss": torch.tensor(5)}, train=False, batch_size=1)
        monitor.on_batch_end(6, {"loss": 8})
        for index in range(3):
            monitor.on_batch_end(index, {"loss": index * 3}, train=False)
        monitor.on_epoch_end(0, {"score": 0.5})
        monitor.on_batch_end(7, {"loss": 4}, train=False)
    assert read_scalars(tmp_path / "validation", "rare") == [(5, 7)]
    assert read_scalars(tmp_path / "train", "epoch/score") == [(0, 0.5)]
    assert read_scalars(tmp_path / "train", "loss") == [(5, 9), (6, 8)]
    assert read_scalars(tmp_path / "validation", "loss") == [(5, 2), (6, 3), (7, 4)]


def test_tensorboard_shows_both_runs_while_training(tmp_path):
    with Monitor(tmp_path) as monitor:
        monitor.on_batch_end(0, {"loss": 1})
        monitor.on_batch_end(0, {"loss": 2}, train=False)
        monitor.on_batch_end(1, {"loss": 3})
        with tensorboard(tmp_path, True) as board:
            assert wait_for(lambda: board.scalars("loss", "train"), bool) == [(0, 1)]
            assert wait_for(lambda: board.scalars("loss", "validation"), bool) == [(0, 2)]


def test_values_put_from_within_a_step_get_its_number(tmp_path):
    with Monitor(tmp_path) as monitor:
        for step in (50, 51, 52, 60):
            if step != 51:
                get_event_storage().put_scalar("inner", step)
            monitor.on_batch_end(step, {})
        assert read_scalars(tmp_path / "train", "inner") == [(50, 50), (52, 52), (60, 60)]
    with pytest.raises(RuntimeError, match="no event storage"):
        get_event_storage()


def test_what_cannot_be_logged_is_skipped_with_one_warning(tmp_path):
    bad = {"text": "1.5", "none": None, "vector": torch.ones(2), "set": {1}, "\ud800": 1}
    with pytest.warns(TallyboardWarning) as caught, Monitor(tmp_path, summary_interval=2) as m:  # noqa: PT031
        for step in range(5):
            m.on_batch_end(step, {**bad, "loss": np.float32(1)})
            m.on_batch_end(step, bad, train=False)
    assert [str(w.message).partition(":")[0] for w in caught] == list(map(repr, bad))
    assert len(read_scalars(tmp_path / "train", "loss")) == 3
    assert not {value.tag for _, value in read_values(tmp_path / "train")} & set(bad)


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor])
def test_a_metric_that_diverges_between_due_steps(tmp_path, kind):
    def train(monitor):
        with monitor:
            for step in range(25):
                monitor.on_batch_end(step, {"ok": 1, "loss": kind(math.inf if step > 6 else 1.0)})

    with pytest.warns(TallyboardWarning) as caught:
        train(Monitor(tmp_path, summary_interval=10))
    [warning] = caught
    assert str(warning.message).startswith("divergence at step 7: 'loss' is inf. An update from")
    diverged = [(step, math.inf) for step in (7, 8, 10, 20)]
    assert read_scalars(tmp_path / "train", "loss") == [(0, 1), *diverged]
    with pytest.raises(FloatingPointError, match="step 7: 'loss'"):
        train(Monitor(tmp_path, on_divergence="raise"))


def test_a_validation_metric_that_diverges(tmp_path):
    with Monitor(tmp_path) as monitor, pytest.warns(TallyboardWarning, match="3: 'validation/a'"):
        monitor.on_batch_end(3, {"a": math.nan}, train=False)


def test_speed_leaves_out_validation(tmp_path, monkeypatch):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

    monkeypatch.setattr(speed, "time", clock := Clock())
    with Monitor(tmp_path, summary_interval=4) as monitor:
        for step in range(5):
            for _ in range(2):
                clock.now += 0.25
                monitor.on_batch_end(step, {}, batch_size=16)
            clock.now += 100
            monitor.on_batch_end(step, {}, train=False)
    assert read_scalars(tmp_path / "train", "speed/step_seconds")[-1] == (4, 0.5)
    assert read_scalars(tmp_path / "train", "speed/samples_per_second")[-1] == (4, 64)


def test_memory(tmp_path):
    with Monitor(tmp_path) as monitor:
        monitor.on_batch_end(0, {})
        resident = psutil.Process().memory_info().rss
    values = {value.tag: value.simple_value for _, value in read_values(tmp_path / "train")}
    assert values["memory/peak_resident_bytes"] > 0.9 * resident
    if psutil.LINUX:
        assert values["memory/resident_bytes"] == pytest.approx(resident, rel=0.1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_memory(tmp_path):
    held = torch.ones(1 << 20, device="cuda")
    with Monitor(tmp_path) as monitor:
        monitor.on_batch_end(0, {})
    [(_, allocated)] = read_scalars(tmp_path / "train", "memory/cuda_allocated_bytes")
    assert allocated >= held.nbytes


def test_each_finished_file_is_handed_over_once(tmp_path):
    uploads = {}

    def upload(path):
        assert path not in uploads
        uploads[path] = Path(path).read_bytes()

    options = {"summary_interval": 1, "on_file_finished": upload, "file_interval": 3}
    with Monitor(tmp_path, **options) as monitor:
        for step in range(5):
            monitor.on_batch_end(step, {"loss": 1})
        monitor.on_epoch_end(0)
        monitor.on_epoch_end(1)
        monitor.on_batch_end(4, {"loss": 1}, train=False)
        monitor.on_batch_end(5, {"loss": 1})
        assert len(uploads) == 4
        monitor.on_batch_end(6, {"loss": 1})
        monitor.on_batch_end(7, {"loss": 1})

    def steps(path):
        return sorted({event.step for event in read_file(path) if event.HasField("summary")})

    assert [(Path(path).parent.name, steps(path)) for path in uploads] == [
        ("train", [0, 1, 2, 3]),
        ("train", [4]),
        ("train", [5]),
        ("validation", [4]),
        ("train", [6]),
        ("train", [7]),
    ]
    assert uploads == {str(path): path.read_bytes() for path in tmp_path.rglob("*tfevents*")}


def test_without_a_callback_there_is_one_file(tmp_path):
    with Monitor(tmp_path, summary_interval=1, filename_suffix=".mine") as monitor:
        for step in range(3):
            monitor.on_batch_end(step, {"loss": 1})
            monitor.on_epoch_end(step)
    assert [path.suffix for path in event_files(tmp_path / "train")] == [".mine"]
    with pytest.raises(RuntimeError, match="closed"):
        monitor.on_batch_end(3, {})


def test_a_url_as_the_log_directory(tmp_path):
    url = f"memory://{tmp_path.name}/run/"
    with Monitor(url) as monitor:
        monitor.on_batch_end(0, {"loss": 1})
        monitor.on_batch_end(0, {"loss": 2}, train=False)
    copy = download(url, tmp_path / "copy")
    assert read_scalars(copy / "train", "loss") == [(0, 1)]
    assert read_scalars(copy / "validation", "loss") == [(0, 2)]
    with pytest.raises(ValueError, match="on_file_finished"):
        Monitor(url, on_file_finished=print)


def test_a_later_chdir_has_no_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Monitor("logs") as monitor:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        monitor.on_batch_end(0, {"loss": 1})
    assert run_directories(tmp_path) == ["logs/train"]


@pytest.mark.parametrize("all_ranks", [False, True])
def test_other_ranks_leave_no_files_unless_asked(tmp_path, monkeypatch, all_ranks):
    monkeypatch.setenv("RANK", "3")

    def extra(run):
        return [JsonWriter(tmp_path / f"{run}.json")]

    with Monitor(tmp_path / "logs", all_ranks=all_ranks, extra_writers=extra) as monitor:
        monitor.on_batch_end(0, {"loss": 1})
        monitor.on_batch_end(0, {"loss": 2}, train=False)
    if all_ranks:
        assert run_directories(tmp_path) == ["logs/rank3/train", "logs/rank3/validation"]
        assert json.loads((tmp_path / "validation.json").read_text())["value"] == 2
    else:
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("summary_interval", 0, ValueError),
        ("image_interval", 1.5, TypeError),
        ("skip", ["wieghts"], ValueError),
        ("bins", "auto", ValueError),
        ("on_divergence", "stop", ValueError),
        ("model", "resnet", TypeError),
        ("optimizer", "adam", TypeError),
        ("sumary_interval", 1, TypeError),
    ],
)
def test_bad_options_fail_at_once(tmp_path, option, value, error):
    with pytest.raises(error, match=option):
        Monitor(tmp_path, **{option: value})
    assert not list(tmp_path.iterdir())
