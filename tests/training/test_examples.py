"""The two training examples, run as a user would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.events import event_files, read_scalars, read_values
from support.ranks import torchrun

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_monitor_example(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", EXAMPLES / "monitor.py", tmp_path]
    subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
    accuracies = dict(read_scalars(tmp_path / "validation", "accuracy"))
    assert list(accuracies) == [50, 100, 150]
    assert accuracies[150] > 0.8
    tags = {value.tag for _, value in read_values(tmp_path / "train")}
    assert {"accuracy", "inputs", "activations/1", "update_ratio/5.weight"} <= tags


def test_fsdp2_example(tmp_path):
    assert torchrun(2, EXAMPLES / "fsdp2.py", tmp_path).count("--logdir") == 1
    assert len(event_files(tmp_path / "train")) == 1
    losses = dict(read_scalars(tmp_path / "train", "loss"))
    assert losses[40] < losses[0] / 4
    last = {value.tag: value.histo for step, value in read_values(tmp_path / "train") if step == 40}
    for kind in ("weights", "gradients", "second_moments"):
        assert sum(last[f"{kind}/0.weight"].bucket) == 8 * 65
        assert sum(last[f"{kind}/2.bias"].bucket) == 1
