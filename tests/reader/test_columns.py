"""What the writers log reads back, as columns that the data frame libraries take."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tallyboard
from tallyboard import reader

from support.events import run_directories
from support.originals import BOTH, decoded, name_of
from support.processes import python
from support.records import assert_agrees_with_protobuf, rows, scalar, write_run

COLUMNS = ["run", "tag", "step", "wall_time", "value"]
VALUES = np.random.default_rng(0).normal(size=1000)
PIXELS = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)


def log_everything(writer):
    writer.add_scalar("loss", 0.5, 3, walltime=12.5)
    writer.add_scalar("odd", math.nan, -(2**63))
    writer.add_scalar("odd", -math.inf, 2**63 - 1)
    writer.add_scalars("pair", {"a": 1, "b": 2}, 1)
    for step, bins in enumerate(["tensorflow", 7, "auto", [-9, 0, 1, 9]]):
        writer.add_histogram("weights", VALUES, step, bins)
    writer.add_histogram("coarse", VALUES, 0, max_bins=5)
    writer.add_histogram_raw("raw", 0, 2, 3, 3, 5, [1, 2], [1, 2])
    writer.add_text("note", "héllo\n\0", 2)
    writer.add_image("picture", PIXELS, 4)
    writer.add_images("pictures", PIXELS[None], 4)
    writer.add_audio("sound", np.zeros(8))
    writer.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.8]))
    writer.add_custom_scalars({"group": {"chart": ["Multiline", ["loss"]]}})
    writer.add_hparams({"lr": 0.1, "optimizer": "adam"}, {"accuracy": 0.75}, None, "trial")


@pytest.mark.parametrize("flavour", BOTH, ids=name_of)
@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_whatever_a_writer_logs_reads_back(tmp_path, flavour, whose):
    with getattr(flavour, whose).SummaryWriter(str(tmp_path)) as writer:
        if flavour.name == "tensorboardX":
            hparams = writer.add_hparams
            writer.add_hparams = lambda given, metrics, _, name: hparams(given, metrics, name)
        log_everything(writer)
    assert sum(assert_agrees_with_protobuf(tmp_path / r) for r in run_directories(tmp_path)) == 17
    assert rows(reader.scalars(tmp_path, tags="loss"), *COLUMNS) == [(".", "loss", 3, 12.5, 0.5)]
    assert rows(reader.texts(tmp_path), "tag", "value") == [("note/text_summary", "héllo\n\0")]
    [file] = reader.images(tmp_path, tags="picture")["value"]
    assert (decoded(file) == PIXELS.transpose(1, 2, 0)).all()
    expected = [("trial", "lr", 0.1), ("trial", "optimizer", "adam")]
    assert rows(reader.hparams(tmp_path), "run", "tag", "value") == expected


def test_tensor_scalars_keep_their_precision(writer, tmp_path):
    writer.add_scalar("single", 0.1, new_style=True)
    with pytest.warns(tallyboard.TallyboardWarning, match="double_precision"):
        writer.add_scalar("double", 0.1, new_style=True, double_precision=True)
    assert rows(reader.scalars(tmp_path), "value") == [float(np.float32(0.1)), 0.1]


def test_default_histograms_come_back_equal_and_add_up(writer, tmp_path):
    parts = [VALUES, VALUES * 1e6, np.zeros(3), np.array([-1e30, 1e30])]
    for step, part in enumerate(parts):
        writer.add_histogram("weights", part, step)
    found = list(reader.histograms(tmp_path)["value"])
    assert found == [tallyboard.histogram(part) for part in parts]
    assert sum(found).bucket_counts == tallyboard.histogram(np.concatenate(parts)).bucket_counts


@pytest.mark.parametrize("tags", ["*", "no such tag"])
@pytest.mark.parametrize(
    ("read", "in_polars", "in_arrow"),
    [
        (reader.scalars, pl.Float64, pa.float64()),
        (reader.texts, pl.String, pa.string()),
        (reader.images, pl.Binary, pa.binary()),
    ],
)
def test_data_frames_take_the_columns(writer, tmp_path, tags, read, in_polars, in_arrow):
    log_everything(writer)
    columns = read(tmp_path, tags=tags)
    assert bool(len(columns["step"])) == (tags == "*")
    frames = pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns)
    assert list(frames[0].columns) == frames[1].columns == frames[2].column_names == COLUMNS
    assert frames[1].dtypes == [pl.String, pl.String, pl.Int64, pl.Float64, in_polars]
    assert frames[2].schema.types == [pa.string(), pa.string(), pa.int64(), pa.float64(), in_arrow]
    for values in frames[0]["value"], frames[1]["value"], frames[2]["value"].to_pylist():
        np.testing.assert_equal(list(values), list(columns["value"]))


@pytest.mark.parametrize("tags", ["*", "no such tag"])
def test_data_frames_of_python_objects(writer, tmp_path, tags):
    writer.add_histogram("weights", VALUES)
    columns = reader.histograms(tmp_path, tags=tags)
    for frame in pd.DataFrame(columns), pl.DataFrame(columns):
        assert list(frame["value"]) == [tallyboard.histogram(VALUES)] * (tags == "*")
    writer.add_hparams({"a": "text", "b": 1.5}, {})
    columns = reader.hparams(tmp_path, tags=tags)
    assert list(pd.DataFrame(columns)["value"]) == ["text", 1.5] * (tags == "*")
    columns["value"] = columns["value"].astype(str)
    assert pl.DataFrame(columns).dtypes[-1] == pl.String
    assert pa.table(columns)["value"].to_pylist() == ["text", "1.5"] * (tags == "*")


def test_a_runs_last_hyperparameter_wins(writer, tmp_path):
    writer.add_hparams({"lr": 1, "depth": 2}, {}, run_name="a")
    writer.add_hparams({"lr": 3}, {}, run_name="a")
    writer.add_hparams({"lr": 4}, {}, run_name="b")
    expected = [("a", "depth", 2), ("a", "lr", 3), ("b", "lr", 4)]
    with pytest.warns(tallyboard.TallyboardWarning, match="1 of 'lr' in run 'a'.*superseded=True"):
        assert rows(reader.hparams(tmp_path), "run", "tag", "value") == expected
    assert rows(reader.hparams(tmp_path, tags="l*", superseded=True), "value") == [1, 3, 4]


def test_a_hyperparameter_that_is_logged_again_is_not_lost(writer, tmp_path):
    for _ in range(2):
        writer.add_hparams({"lr": 1, "floor": math.nan}, {}, run_name="a")
    assert rows(reader.hparams(tmp_path), "tag") == ["floor", "lr"]


def test_inherited_hyperparameters_join_the_scalars_of_a_monitors_sweep(tmp_path):
    for name, rate in [("x", 0.5), ("y", 0.25)]:
        with tallyboard.SummaryWriter(tmp_path) as writer:
            writer.add_hparams({"lr": rate, "split": "all"}, {}, run_name=name)
            writer.add_hparams({"split": "held out"}, {}, run_name=f"{name}/val")
        for phase in ("train", "val"):
            with tallyboard.SummaryWriter(tmp_path / name / phase) as writer:
                writer.add_scalar("loss", 2 * rate, 1)
    points = pd.DataFrame(reader.scalars(tmp_path))
    settings = pd.DataFrame(reader.hparams(tmp_path, runs="*/*", inherit=True))
    joined = points.join(settings.pivot(index="run", columns="tag", values="value"), on="run")
    assert joined[["run", "value", "lr", "split"]].to_numpy().tolist() == [
        ["x/train", 1.0, 0.5, "all"],
        ["x/val", 1.0, 0.5, "held out"],
        ["y/train", 0.5, 0.25, "all"],
        ["y/val", 0.5, 0.25, "held out"],
    ]
    assert set(settings.run) == set(points.run)


def test_patterns(tmp_path):
    for run in ["a", "a/inner", "b"]:
        write_run(tmp_path / run, *(scalar(tag, 0) for tag in ["x/loss", "x/y/z", "X", "m[0]"]))
    assert rows(reader.scalars(tmp_path, runs="a*", tags="X"), "run") == ["a", "a/inner"]
    for tags, expected in [("x*", ["x/loss", "x/y/z"]), ({"*/z", "m[0]"}, ["x/y/z", "m[0]"])]:
        assert rows(reader.scalars(tmp_path, runs=["b"], tags=tags), "tag") == expected
    assert rows(reader.scalars(tmp_path, tags=[]), "tag") == []
    with pytest.raises(TypeError, match="tags must be a glob pattern"):
        reader.scalars(tmp_path, tags=3)


def test_nothing_is_sampled_and_columns_can_be_changed(writer, tmp_path):
    with writer.batch():
        for step in range(30_000):
            writer.add_scalar(f"tag {step % 3}", step, step)
    columns = reader.scalars(tmp_path)
    columns["value"] *= 2
    assert rows(columns, "tag", "step", "value") == [
        (f"tag {step % 3}", step, 2 * step) for step in range(30_000)
    ]


def test_no_heavy_import(writer, tmp_path):
    log_everything(writer)
    code = "import sys; from tallyboard import reader\n"
    code += "for name in {*reader.__all__} - {'diff'}: getattr(reader, name)(sys.argv[1])\n"
    code += "reader.diff(sys.argv[1], sys.argv[1])\n"
    loaded = python("-c", code + "print(*sys.modules)", tmp_path).stdout.split()
    assert "tallyboard.reader" in loaded
    assert not {"google.protobuf", "pandas", "tensorboard", "fsspec", "PIL"} & set(loaded)
