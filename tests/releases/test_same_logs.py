"""A Monitor logs the tags and values that the release did. record_logs.py made the folder logs."""

import json
from pathlib import Path

import pytest

from support.pinned import faults, loops, trainers
from support.pinned.transcripts import MESSAGES, differences, transcript

LOGS = Path(__file__).with_name("logs")
IN_TRAINERS = [pytest.param(each, marks=pytest.mark.frameworks) for each in trainers.PROGRAMS]
LEGEND = (
    "A point is [step, value]. A histogram's is [step, count, min, max, sum above the min, sum of "
    "squares, sum of the edges' magnitudes, checksum of the counts], and an image's is [step, "
    "shape, checksum]."
)


def released(program):
    return json.loads((LOGS / f"{program.__name__}.json").read_text())


@pytest.mark.parametrize("program", [*loops.PROGRAMS, *faults.PROGRAMS, *IN_TRAINERS])
def test_a_program_logs_what_it_did_at_the_release(program, tmp_path):
    if found := differences(released(program), transcript(program, tmp_path)):
        heading = f"{len(found)} tags differ in {tmp_path}. {LEGEND}"
        pytest.fail("\n".join([heading, *found]), pytrace=False)


def test_each_record_has_its_program():
    programs = [*loops.PROGRAMS, *faults.PROGRAMS, *trainers.PROGRAMS]
    assert sorted(path.stem for path in LOGS.iterdir()) == sorted(p.__name__ for p in programs)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("train: loss", lambda points: [[step, value * 1.0001] for step, value in points]),
        ("train: loss", lambda points: [*points, points[-1]]),
        ("train: loss", lambda points: points[::-1]),
        ("train: speed/step_seconds", lambda points: []),
        ("train: weights/up.weight", lambda points: [[*point[:-1], "0"] for point in points]),
        ("train: new", lambda points: [[1, 0.5]]),
        (MESSAGES, lambda points: [["warning", "a false alarm"]]),
    ],
)
def test_the_comparison_notices_a_change(key, change):
    old = released(loops.announced_steps)
    [difference] = differences(old, {**old, key: change(old.get(key))})
    assert difference.startswith(key)
