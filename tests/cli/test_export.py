"""`tallyboard export`."""

import csv
import io
import json
import math
import random
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tallyboard import SummaryWriter, reader
from tallyboard._cli import export_shapes
from tallyboard._cli.console import Console

from support.commands import on_a_terminal, tallyboard
from support.records import NAME, event, scalar, write_run

READERS = {
    "csv": pd.read_csv,
    "jsonl": lambda path: pd.DataFrame(map(json.loads, path.read_text().splitlines())),
    "parquet": pd.read_parquet,
}


@pytest.mark.parametrize("extension", READERS)
def test_long_and_wide_tables_equal_those_of_pandas(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(export_shapes, "_CELLS_A_BATCH", 500)
    rng = random.Random(0)
    for run, tags in [("a", ["x", 'é,"y"']), ("b/c", ["x", "z"])]:
        steps = sorted(rng.choices(range(1500), k=2000))
        write_run(tmp_path / run, *(scalar(rng.choice(tags), s, rng.random(), s) for s in steps))
    long = pd.DataFrame(reader.scalars(tmp_path))
    wide = long.pivot_table("value", ["run", "step"], "tag", "last").rename_axis(columns=None)
    wide.insert(0, "wall_time", long.groupby(["run", "step"]).wall_time.last())
    for options, expected in [([], long), (["--wide"], wide.reset_index())]:
        out = tmp_path / f"out.{extension}"
        status, _, err = tallyboard("export", tmp_path, out, *options)
        hidden = len(long) - len(long.drop_duplicates(["run", "tag", "step"]))
        assert (status, f"left out {hidden:,} points" in err) == (0, bool(options))
        found = READERS[extension](out)
        pd.testing.assert_frame_equal(found, expected, check_like=True, rtol=1e-14, atol=1e-15)


def test_values_that_are_not_finite_differ_from_absent_ones(tmp_path):
    write_run(tmp_path, scalar("a", 0, math.nan), scalar("step", 1, -math.inf))
    lines = tallyboard("export", tmp_path, "-", "--wide").out.splitlines()
    assert lines == ["run,step,wall_time,a,step_", ".,0,1.0,nan,", ".,1,1.0,,-inf"]
    lines = tallyboard("export", tmp_path, "-", "--wide", "--format=jsonl").out.splitlines()
    assert json.loads(lines[0]) == {"run": ".", "step": 0, "wall_time": 1, "a": None}


def test_tags_stay_text_in_a_spreadsheet(tmp_path):
    tags = ["=1+1", "+x", "-x", "@x", " =x", "'x", "1e5", "3/4", "TRUE"]
    write_run(tmp_path / "=run", *(scalar(tag, 0) for tag in [*tags, "\t=x", "e", "x;=1"]))
    expected = [f"'{tag}" for tag in tags] + ["\\t=x", "e", "x;=1"]
    long = list(csv.reader(io.StringIO(text := tallyboard("export", tmp_path, "-").out)))
    assert [row[:2] for row in long[1:]] == [["'=run", tag] for tag in expected]
    assert '"x;=1"' in text
    wide = next(csv.reader(io.StringIO(tallyboard("export", tmp_path, "-", "--wide").out)))
    assert sorted(wide[3:]) == sorted(expected)


def test_runs_are_guarded_like_tags_and_no_two_names_become_one(tmp_path):
    tags = ["a\tb", r"a\tb", "a\\\tb", r"a\\tb", r"$\alpha$"]
    for run in ["0.10", "007", "1e-3"]:
        write_run(tmp_path / run, *(scalar(tag, 0) for tag in tags))
    _, *long = csv.reader(io.StringIO(tallyboard("export", tmp_path, "-").out))
    assert [row[0] for row in long[:: len(tags)]] == ["'0.10", "'007", "'1e-3"]
    assert (len({row[1] for row in long}), long[-1][1]) == (len(tags), tags[-1])
    listed = tallyboard("ls", tmp_path / "007").out.splitlines()[2:]
    assert {line.split()[0] for line in listed} == {row[1] for row in long}


@pytest.mark.parametrize("one_row", [False, True])
def test_sparse_tags_take_memory_in_proportion(tmp_path, one_row):
    count = 10_000
    write_run(tmp_path, *(scalar(f"t{n:05}", 0 if one_row else n, n) for n in range(count)))
    tracemalloc.start()
    try:
        assert tallyboard("export", tmp_path, tmp_path / "out.jsonl", "--wide").status == 0
        assert tracemalloc.get_traced_memory()[1] < 1500 * count
    finally:
        tracemalloc.stop()
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    cells = [(tag, value) for line in lines for tag, value in list(line.items())[3:]]
    assert cells == [(f"t{n:05}", n) for n in range(count)]


@pytest.mark.parametrize("extension", READERS)
@pytest.mark.parametrize("options", [[], ["--wide"]])
def test_hyperparameters_become_columns(tmp_path, extension, options):
    sweep = {"a": {"lr": 0.5, "step": "=x", "mixed": "no"}, "b": {"on": True, "mixed": 2}, "c": {}}
    for name, hparams in sweep.items():
        with SummaryWriter(tmp_path) as writer:
            writer.add_hparams(hparams, {}, run_name=name)
        write_run(tmp_path / name / "train", scalar("loss", 1))
    out = tmp_path / f"out.{extension}"
    done = tallyboard("export", tmp_path, out, "--hparams", "--runs=*/train", *options)
    assert done == (0, "", "")
    found = READERS[extension](out).set_index("run")[["lr", "mixed", "on", "step_"]]
    assert {run: row.dropna().to_dict() for run, row in found.iterrows()} == {
        "a/train": {"lr": 0.5, "mixed": "no", "step_": "'=x" if extension == "csv" else "=x"},
        "b/train": {"mixed": "'2.0" if extension == "csv" else "2.0", "on": True},
        "c/train": {},
    }


def test_the_statistics_of_histograms(tmp_path):
    values = np.random.default_rng(0).normal(size=100)
    with SummaryWriter(tmp_path / "a") as writer:
        writer.add_scalar("loss", 1, 3)
        writer.add_histogram("w", values, 3)
    fractional = {"min": 1, "max": 4, "bucket_limit": [2, 4], "bucket": [0.5, 1]}
    write_run(tmp_path / "b", event("w", histo=fractional))
    text = tallyboard("export", tmp_path, "-", "--histograms", "--wide").out
    found = pd.read_csv(io.StringIO(text)).set_index(["run", "step"]).drop(columns="wall_time")
    assert list(found) == ["w/max", "w/mean", "w/min", "w/num", "w/std"]
    expected = [values.max(), values.mean(), values.min(), 100, values.std()]
    np.testing.assert_allclose(found.loc["a", 3], expected)
    np.testing.assert_equal(found.loc["b", 0].tolist(), [4, math.nan, 1, 1.5, math.nan])


@pytest.mark.parametrize("found_late", [False, True])
def test_a_file_that_cannot_be_opened_leaves_the_old_output(tmp_path, monkeypatch, found_late):
    write_run(tmp_path / "logs" / "a", scalar("x", 0))
    lost = write_run(tmp_path / "logs" / "b", scalar("x", 0))
    if found_late:
        monkeypatch.setattr(Console, "expect", lambda *_: lost.unlink(missing_ok=True))
    else:
        lost.with_name("tfevents.dangling").symlink_to("nowhere")
    (old := tmp_path / "old.csv").write_text("old")
    status, _, err = tallyboard("export", tmp_path / "logs", old)
    assert (status, "was not replaced" in err, old.read_text()) == (1, True, "old")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "old.csv"]


@pytest.mark.parametrize("options", [[], ["--wide"]])
def test_no_points_give_a_table_with_no_rows(tmp_path, options):
    write_run(tmp_path, scalar("x", 0))
    for extension in ("csv", "parquet"):
        out = tmp_path / f"out.{extension}"
        assert "matches 'typo'" in tallyboard("export", tmp_path, out, "--tags=typo", *options).err
        assert READERS[extension](out).shape == (0, 3 if options else 5)


def test_superseded_points_are_mentioned(tmp_path):
    write_run(tmp_path, *(scalar("x", step) for step in (0, 1, 2, 1)))
    _, out, err = tallyboard("export", tmp_path, "-")
    assert (out.count("\n"), "left out 2 points" in err) == (3, True)
    assert tallyboard("export", tmp_path, "-", "--superseded").out.count("\n") == 5


def test_refusals_leave_everything_as_it_was(tmp_path, monkeypatch):
    log = write_run(tmp_path, scalar("x", 0), name="log")
    (old := tmp_path / "old.csv").write_text("old")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.setattr(export_shapes, "long", lambda *_: bytes(2**62))
    for arguments, status, reason in [
        ([tmp_path / "out.txt"], 2, "--format"),
        ([tmp_path / NAME, "--format=csv"], 2, "tfevents"),
        ([log, "--format=csv"], 1, "the log itself"),
        ([tmp_path / "out.parquet"], 1, "pip install pyarrow"),
        ([tmp_path / "missing" / "out.csv"], 1, "out.csv: No such file"),
        ([old], 1, "MemoryError"),
    ]:
        done = tallyboard("export", log, *arguments)
        assert (done.status, reason in done.err) == (status, True), done.err
    assert (sorted(tmp_path.iterdir()), old.read_text()) == ([log, old], "old")


def test_parquet_is_not_written_to_a_terminal(tmp_path):
    write_run(tmp_path, scalar("x", 0))
    with on_a_terminal("export", tmp_path, "-", "--format=parquet") as (process, read_until):
        assert "PAR1" not in read_until("terminal")
        assert process.wait() == 1
