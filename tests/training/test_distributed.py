"""Sharded tensors, on four gloo ranks. The checks themselves are in on_four_ranks.py."""

import json
import re
from pathlib import Path

import pytest
import torch

import tallyboard
from tallyboard.distributed import histograms

from support.events import read_values, run_directories
from support.ranks import torchrun

SCRIPT = Path(__file__).with_name("on_four_ranks.py")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    torchrun(4, SCRIPT, directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("name", re.findall(r"@check\ndef (\w+)", SCRIPT.read_text()))
def test_on_every_rank(directory, name):
    for rank in range(4):
        outcome = json.loads((directory / f"outcomes{rank}.json").read_text())[name]
        assert outcome == "passed", f"rank {rank}: {outcome}"


@pytest.mark.slow
def test_what_the_writer_made_of_dtensors(directory):
    (_, histogram), (_, scalar) = read_values(directory / "dtensor")
    assert (histogram.histo.num, histogram.histo.sum, scalar.simple_value) == (8, 28, 2.5)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "hsdp on device"])
def test_the_monitor_logs_what_it_would_on_one_rank(directory, wrapper):
    def figures(name):
        found = {}
        for step, value in read_values(directory / name / "of rank 0" / "train"):
            # The list of checks grows when another rank's checksums happen to arrive.
            if not value.tag.startswith(("speed", "memory", "_tallyboard/findings")):
                histo = value.histo
                numbers = histo.min, histo.max, histo.sum, histo.num, sum(histo.bucket)
                found[step, value.tag] = [value.simple_value, *numbers]
        return found

    ours, expected = figures(wrapper), figures("plain")
    assert list(ours) == list(expected)
    assert {(2, "update_ratio/0.weight"), (2, "gradients/2.weight")} <= set(ours)
    for key in expected:
        assert ours[key] == pytest.approx(expected[key], rel=1e-4, abs=1e-6), key
    assert [path.name for path in (directory / wrapper).iterdir()] == ["of rank 0"]
    assert run_directories(directory / wrapper / "of rank 0") == ["train", "validation"]


def test_without_a_process_group():
    values = torch.randn(9)
    assert histograms({"a": values, "b": None}, 5) == {"a": tallyboard.histogram(values, 5)}
