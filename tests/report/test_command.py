"""What `tallyboard report` writes, for usual and for odd logs."""

import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tallyboard import SummaryWriter, reader
from tallyboard._analysis.report import layers
from tallyboard._cli import console
from tallyboard.training import Monitor

from support.commands import tallyboard
from support.records import scalar, with_warnings, write_run
from support.reports import Report, report_of, unpacked

OTHERS = [Path(__file__).parents[1] / "reader" / "samples", os.getenv("TALLYBOARD_EVENT_FILES")]
FILES = [file for top in OTHERS if top for file in sorted(Path(top).rglob("*tfevents*"))]


@pytest.fixture
def log(tmp_path):
    write_run(tmp_path / "log", *(scalar(tag, step) for step in range(5) for tag in ("loss", "lr")))
    return tmp_path / "log"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.parent.name)
def test_other_writers(file, tmp_path):
    points, _ = with_warnings(reader.scalars, file)
    curves = report_of(file, out=tmp_path / "report.html").curves()
    assert {tag for _, tag in curves} == set(points["tag"])
    for (_, tag), curve in curves.items():
        np.testing.assert_array_equal(curve.values, points["value"][points["tag"] == tag])
        np.testing.assert_array_equal(curve.steps, points["step"][points["tag"] == tag])


@pytest.mark.filterwarnings("ignore:.*double_precision")
def test_values_and_steps_are_exact(tmp_path):
    values = [1e-320, -1.7e308, 1 + 2**-50, math.nan, math.inf, -math.inf]
    steps = [-(2**62), -1, 0, 7, 2**53, 2**62]
    with SummaryWriter(tmp_path / "log") as writer:
        for number, (step, value) in enumerate(zip(steps, values, strict=True)):
            time = 1e9 + number / 4
            writer.add_scalar("x", value, step, time, new_style=True, double_precision=True)
    [curve] = report_of(tmp_path / "log").curves().values()
    np.testing.assert_array_equal(curve.values, values)
    assert (list(curve.steps), list(curve.times)) == (steps, list(range(0, 1500, 250)))


def test_a_restart_is_mentioned(tmp_path):
    write_run(tmp_path / "log", *(scalar("loss", step) for step in (0, 1, 2, 3, 2)))
    report = report_of(tmp_path / "log")
    assert list(report.curves()["log", "loss"].steps) == [0, 1, 2]
    assert report.omissions.count("Left out 2 points that a restart superseded") == 1
    report = report_of(tmp_path / "log", "--superseded")
    assert (len(report.curves()["log", "loss"].steps), report.omissions) == (5, "")


def test_the_restarts_of_several_runs_are_counted_once(tmp_path):
    for run in "ab":
        write_run(tmp_path / "log" / run, *(scalar("loss", step) for step in (0, 1, 2, 3, 2)))
    err = tallyboard("report", tmp_path / "log", tmp_path / "r.html").err
    assert (err.count("that a restart superseded"), "4 points" in err) == (1, True)


def test_damage_and_other_kinds_are_mentioned(tmp_path):
    with SummaryWriter(tmp_path / "log") as writer:
        writer.add_image("cats", np.zeros((3, 2, 2)))
        writer.add_text("notes", "first", 0)
        writer.add_text("notes", "x" * 10_005, 1)
    (tmp_path / "log" / "old.tfevents.gz").write_bytes(b"\x1f\x8b\x08" + bytes(50))
    report = Report((tallyboard("report", tmp_path / "log", out := tmp_path / "r.html"), out)[1])
    assert "no images, so it lacks 1 tag: 'cats'" in report.omissions
    assert "compressed with gzip" in report.omissions
    assert "Left out 1 text from before" in report.omissions
    assert report.contents["texts"][0]["text"].endswith("[5 more characters left out]")


def test_the_points_behind_damage_are_shown(tmp_path):
    write_run(tmp_path / "log", *(scalar("loss", step, 1.0) for step in range(50)))
    [file] = (tmp_path / "log").iterdir()
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)
    report = report_of(tmp_path / "log")
    assert len(report.curves()["log", "loss"].steps) == 49
    assert report.omissions.count("Damaged or unreadable") == 1


def test_findings_of_any_writer_go_with_their_run(tmp_path):
    for run, last in [("good", 1.0), ("lost", math.nan)]:
        write_run(tmp_path / "log" / run, scalar("loss", 0, 1.0), scalar("loss", 1, last))
    report = report_of(tmp_path / "log")
    [finding] = report.contents["findings"]
    assert (finding["check"], finding["step"]) == ("divergence", 1)
    assert report.runs[finding["run"]] == "lost"
    assert "needs a Monitor" in [e["reason"] for e in report.contents["coverage"]["unchecked"]]


def test_tags(log):
    done = tallyboard("report", log, out := log / "r.html", "--tags", "lo*", "--tags", "typo")
    assert "no tag matches 'typo'" in done.err
    assert list(Report(out).charts) == ["loss"]
    assert "Only the tags that match 'lo*' or 'typo'" in Report(out).omissions


def test_the_maps_have_what_the_monitor_measured(tmp_path, monkeypatch):
    for run in ("a", "b"):
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        with Monitor(tmp_path / "log" / run, model, distribution_interval=1) as monitor:
            for step in range(20):
                model(torch.randn(16, 4)).sum().backward()
                monitor.on_batch_end(step, {"loss": 1.0})
    rows = reader.layers(tmp_path / "log" / "a")
    maps = {
        each["kind"]: each for each in report_of(tmp_path / "log").contents["layers"][0]["maps"]
    }
    assert [label for label, _, _ in maps["gradients"]["tensors"]][::3] == ["0.weight", "2.bias"]
    for kind, each in maps.items():
        grid = unpacked(each["measures"]["rms"]).reshape(len(each["tensors"]), -1)
        for (name, _, _), values in zip(each["tensors"], grid, strict=True):
            expected = rows["rms"][(rows["kind"] == kind) & (rows["name"] == name)]
            assert values == pytest.approx(expected, rel=5e-4)
    monkeypatch.setattr(layers, "_BUDGET", 100)
    omissions = report_of(tmp_path / "log").omissions
    assert "In the maps of 'a/train', a column stands for several steps" in omissions
    assert "no room for the maps of 'b/train'" in omissions


def test_without_plotly(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    report = tallyboard("report", log, log / "r.html")
    diff = tallyboard("diff", log, log, "--html", log / "r.html")
    assert (report.status, diff.status) == (1, 2)
    assert all("pip install 'tallyboard[report]'" in done.err for done in (report, diff))
    assert not list(log.glob("r.html*"))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["log", "train.py"], 2, "must end in .html"),
        (["log", "log/tfevents.html"], 2, "must not have 'tfevents'"),
        (["log", "missing/r.html"], 1, "missing/r.html: No such file or directory"),
        (["log/empty", "r.html"], 1, "there is no event file in log/empty"),
        (["missing", "r.html"], 1, "missing: No such file or directory"),
        (["log", "r.html", "--runs", "typo"], 1, "no run matches 'typo'"),
    ],
)
def test_bad_arguments(log, monkeypatch, arguments, status, message):
    monkeypatch.chdir(log.parent)
    (log / "empty").mkdir()
    done = tallyboard("report", *arguments)
    assert done.status == status
    assert message in done.err
    assert os.listdir() == ["log"]


def test_long_work_shows_progress(log, monkeypatch):
    monkeypatch.setattr(console, "_IN_A_LOG", 0)
    shown = tallyboard("report", log, log / "r.html").err
    assert "reading scalars: 100%" in shown
    assert "packing curves: 100%" in shown


def test_diff_keeps_its_output_and_status(log, tmp_path):
    write_run(tmp_path / "new", *(scalar("loss", step, step + (step > 2)) for step in range(5)))
    plain = tallyboard("diff", log, tmp_path / "new")
    assert tallyboard("diff", log, tmp_path / "new", "--html", tmp_path / "r.html") == plain
    report = Report(tmp_path / "r.html")
    comparison = report.contents["comparison"]
    assert (plain.status, comparison["headline"]) == (1, plain.out.splitlines()[0])
    assert comparison["points"][comparison["index"]]["step"] == 3
    assert report.runs == ["A: log", "B: new"]
