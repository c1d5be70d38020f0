"""The Monitor's binary records, in the reader and in each command."""

import pytest

from tallyboard import TallyboardWarning
from tallyboard._reading.files import find_runs
from tallyboard._reading.listener import Listener
from tallyboard._reading.table import read_table

from support.commands import tallyboard
from support.records import event, marker, scalar, write_run

TAG = "_tallyboard/snapshot"
METADATA = {"plugin_data": {"plugin_name": "tallyboard"}, "data_class": "DATA_CLASS_TENSOR"}
STORED = [(step, bytes([0xFF, 0, step, part])) for step in range(20) for part in range(2)]


def record(step, data):
    return event(TAG, step, metadata=METADATA, tensor={"dtype": "DT_STRING", "string_val": [data]})


def stored(directory, superseded=False):
    runs = find_runs(directory, pytest.fail)
    table = read_table(runs, "tallyboard", TAG.__eq__, superseded, Listener())
    return list(zip(table.steps.tolist(), table.points, strict=True))


@pytest.fixture
def logs(tmp_path):
    write_run(tmp_path / "logs", scalar("x", 0), *(record(*each) for each in STORED))
    return tmp_path / "logs"


def test_each_record_of_a_step_comes_back_as_bytes(logs):
    assert stored(logs) == STORED


def test_a_restart_supersedes_them(tmp_path):
    write_run(tmp_path, *(record(*each) for each in STORED), marker(15), record(15, b"again"))
    with pytest.warns(TallyboardWarning, match="10 points"):
        assert stored(tmp_path) == [*STORED[:30], (15, b"again")]
    assert stored(tmp_path, superseded=True) == [*STORED, (15, b"again")]


def test_a_late_record_supersedes_none_of_its_own_step(tmp_path):
    write_run(tmp_path, record(5, b"first"), record(6, b"stale"), record(5, b"second"))
    with pytest.warns(TallyboardWarning, match="1 point"):
        assert stored(tmp_path) == [(5, b"first"), (5, b"second")]


def test_check_has_no_complaint_and_ls_lists_them(logs):
    assert tallyboard("check", logs).out.endswith("no problems\n")
    assert tallyboard("ls", logs).out.splitlines()[2].split()[:4] == [TAG, "tallyboard", "40", "19"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], STORED),
        (["--tags=x"], STORED),
        (["--drop=*"], STORED),
        (["--thin", "*", "7"], STORED),
        (["--rename", "*", "old/*"], STORED),
        (["--drop=_tallyboard/*"], []),
        (["--thin", TAG, "10"], [each for each in STORED if each[0] in (0, 10, 19)]),
    ],
)
def test_rewrite_keeps_them_unless_a_pattern_names_them(logs, tmp_path, options, expected):
    assert tallyboard("rewrite", logs, tmp_path / "copy", *options).status == 0
    assert stored(tmp_path / "copy") == expected
