"""The demo, as a real TensorBoard serves it."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.reports import Report
from support.server import tensorboard, wait_for

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    printed = subprocess.check_output([sys.executable, DEMO, directory], text=True)
    assert f"tensorboard --logdir {directory}" in printed
    assert str(directory / "report.html") in printed
    return directory


@pytest.mark.parametrize("load_fast", [True, False])
def test_tensorboard_serves_the_demo(directory, load_fast):
    with tensorboard(directory, load_fast) as board:
        losses = wait_for(lambda: board.scalars("loss"), lambda points: len(points) == 600)
        histograms = wait_for(
            lambda: board.histograms("weights/hidden/weight"), lambda points: len(points) == 50
        )
    assert [step for step, _ in losses] == list(range(600))
    assert losses[-1][1] < losses[0][1] / 2
    assert len(histograms) == 50
    assert all(sum(count for _, _, count in rows) == 256 for _, rows in histograms)


def test_the_report_of_the_demo_opens_on_both_losses(directory):
    report = Report(directory / "report.html")
    assert report.leading[0] == "loss"
    assert report.charts["loss"] == ["loss", "val_loss"]
    assert report.contents["findings"] == []
