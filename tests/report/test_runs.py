"""Which directories are one run, which runs are one group, and which curves share a chart."""

import json
from collections import Counter

import pytest
import tensorboardX

from tallyboard import SummaryWriter
from tallyboard._analysis.report import charts, seeds
from tallyboard._analysis.report.runs import ReportRun

from support.commands import tallyboard
from support.records import scalar, write_run
from support.reports import report_of


def groups_of(runs):
    runs = runs if isinstance(runs, dict) else {name: {} for name in runs}
    listed = [ReportRun(name, hparams) for name, hparams in runs.items()]
    return {
        name: [listed[number].name for number in numbers]
        for name, numbers in seeds.by_seed(listed)
        if len(numbers) > 1
    }


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("adam", ["adam_seed0", "adam_seed1"]),
        ("lr=0.1", ["lr=0.1,seed=9", "lr=0.1,seed=10"]),
        ("resnet", ["resnet/seed_1", "resnet/seed_2"]),
        ("resnet", ["resnet-s1", "resnet-s42"]),
        ("base", ["Seed1/base", "Seed2/base"]),
        ("seed*", ["seed1", "seed2"]),
        ("vit", ["vit_seed1_2026-01-02_10-11-12", "vit_seed2_2026-01-03_09-00-00"]),
        ("Pong-v5__ppo", ["Pong-v5__ppo__1__1699999999", "Pong-v5__ppo__2__1700000020"]),
    ],
)
def test_seeds_in_names(name, runs):
    assert groups_of([*runs, "other_seed0"]) == {name: runs}


@pytest.mark.parametrize(
    "runs",
    [
        ["version_0", "version_1"],
        ["layers2", "layers4"],
        ["lr0.1_seed0", "lr0.2_seed1"],
        ["steps100", "steps200"],
        ["a_seed1_1699999999", "a_seed1_1700000000"],
        ["bs32", "bs64"],
        {"a": {"lr": 0.1}, "b": {"lr": 0.1}},
        {"a": {"lr": 0.1, "seed": 1.0}, "b": {"lr": 0.2, "seed": 2.0}},
        {"a_seed1": {"lr": 0.1}, "a_seed2": {"lr": 0.2}},
        {"a": {"seed": 1.0, "model_name": "x"}, "b": {"seed": 2.0, "model_name": "y"}},
        {"a": {"seed": 1.0}, "b": {"seed": 2.0}, "c": {"seed": 1.0}},
        {"a": {"seed_size": 1.0}, "b": {"seed_size": 2.0}},
    ],
)
def test_runs_that_may_differ_in_more_than_the_seed_stay_apart(runs):
    assert groups_of(runs) == {}


def test_seeds_in_hyperparameters():
    runs = {
        f"version_{n}": {"lr": lr, "data/seed": float(n % 2), "output_dir": f"out/{n}", "size": 8.0}
        for n, lr in enumerate([0.1, 0.1, 1.0, 1.0])
    }
    expected = {"lr=0.1": ["version_0", "version_1"], "lr=1": ["version_2", "version_3"]}
    assert groups_of(runs) == expected


def test_groups_whose_names_are_alike_are_named_by_their_hyperparameters():
    runs = {f"Dec29_04-00-0{n}_host": {"lr": n // 2 + 1.0, "seed": n % 2 + 0.0} for n in range(4)}
    assert list(groups_of(runs)) == ["lr=1", "lr=2"]


def test_names_tell_apart_what_the_hyperparameters_do_not():
    names = ["old_s0", "old_s1", "new_s2", "new_s3"]
    runs = {name: {"seed": float(name[-1])} for name in names}
    assert groups_of(runs) == {"old": names[:2], "new": names[2:]}


@pytest.fixture
def sweep(tmp_path):
    """As torch's users log a sweep: `add_hparams` makes a directory below each run."""
    for number, (rate, seed) in enumerate([(0.1, 0), (0.1, 1), (0.5, 0)]):
        with SummaryWriter(tmp_path / "sweep" / f"trial{number}") as writer:
            for step in range(3):
                writer.add_scalar("loss", rate + step, step)
            writer.add_hparams({"lr": rate, "seed": seed}, {"best": rate})
    return tmp_path / "sweep"


def test_the_directory_of_add_hparams_belongs_to_its_run(sweep):
    report = report_of(sweep)
    assert report.groups == {"lr=0.1": ["trial0", "trial1"], "trial2": ["trial2"]}
    assert report.contents["runs"][2]["hparams"] == [["lr", 0.5], ["seed", 0]]
    assert list(report.curves()["trial2", "best (result)"].values) == [0.5]


def test_the_arguments_of_a_transformers_trainer_are_hyperparameters(tmp_path):
    texts = {"other": '{"seed": 7}', "prose": "{not JSON"}
    for name, rate, seed in [("a", 0.1, 1), ("b", 0.1, 2), ("c", 0.2, 1)]:
        arguments = {"per_device_train_batch_size": 8, "output_dir": name, "fsdp": [], "tf32": None}
        texts[name] = json.dumps(arguments | {"learning_rate": rate, "seed": seed})
    for name, text in texts.items():
        with SummaryWriter(tmp_path / "log" / name) as writer:
            writer.add_text("args", text)
    report = report_of(tmp_path / "log")
    assert report.groups["learning_rate=0.1"] == ["a", "b"]
    a, *_, other, prose = (dict(run["hparams"]) for run in report.contents["runs"])
    assert (a["seed"], a["fsdp"], "tf32" in a, other, prose) == (1, "[]", False, {}, {})


def test_a_final_result_is_not_among_the_first_charts():
    points = Counter({charts.Metric("loss", ""): 10, charts.Metric("hparam/accuracy", ""): 1})
    listed = charts.charts_of(points)
    assert [listed[number].title for number in charts.leading(listed, points)] == ["loss"]


def test_group_by(sweep):
    report = report_of(sweep, "--group-by", "seed")
    assert report.groups == {"seed=0": ["trial0", "trial2"], "seed=1": ["trial1"]}
    done = tallyboard("report", sweep, sweep / "other.html", "--group-by", "rate")
    assert done.status == 1
    assert "no run has the hyperparameter 'rate'; there are 'lr', 'seed'" in done.err
    assert not list(sweep.glob("other*"))


def test_a_selected_run_brings_its_directories(sweep):
    report = report_of(sweep, "--runs", "trial2")
    assert (report.runs, list(report.charts)) == (["trial2"], ["best", "loss"])
    assert "Only the runs that match 'trial2'" in report.omissions


def test_many_sessions_of_one_writer_are_runs_of_their_own(tmp_path):
    with SummaryWriter(tmp_path / "log") as writer:
        for name, rate in [("a", 0.1), ("b", 0.2)]:
            writer.add_hparams({"lr": rate}, {"best": rate}, run_name=name)
    assert report_of(tmp_path / "log").runs == ["a", "b"]


@pytest.mark.parametrize("writer_class", [SummaryWriter, tensorboardX.SummaryWriter])
def test_add_scalars_gives_one_chart_of_one_run(tmp_path, writer_class):
    with writer_class(str(tmp_path / "log" / "x")) as writer:
        writer.add_scalars("all/loss", {"val": 2, "train": 1}, 0)
    report = report_of(tmp_path / "log")
    assert report.runs == ["x"]
    assert report.charts == {"all/loss": ["all/loss (train)", "all/loss (val)"]}


def test_train_and_validation_directories_are_one_run(tmp_path):
    for name in ("x/train", "x/validation", "y", "test"):
        write_run(tmp_path / "log" / name, scalar("epoch_loss", 1))
    assert report_of(tmp_path / "log").runs == ["test", "x", "y"]


@pytest.mark.parametrize(
    ("tags", "title", "together"),
    [
        (["eval/loss", "train/loss", "train/train_loss"], "loss", ["train/loss", "eval/loss"]),
        (["loss", "val_loss", "loss_scale"], "loss", ["loss", "val_loss"]),
        (["Loss/test", "Loss/train", "a"], "Loss", ["Loss/train", "Loss/test"]),
        (["train_loss_step", "valid_loss_epoch"], "loss", ["train_loss_step", "valid_loss_epoch"]),
        (["_overview/loss", "a", "total_loss"], "total_loss", ["total_loss"]),
        (["lr", "rollout/ep_rew_mean"], "rollout/ep_rew_mean", ["rollout/ep_rew_mean"]),
        (["b", "train"], "b", ["b"]),
    ],
)
def test_the_first_chart(tags, title, together):
    points = Counter({charts.Metric(tag, ""): 10 for tag in tags})
    listed = charts.charts_of(points)
    first = listed[charts.leading(listed, points)[0]]
    assert (first.title, [metric.tag for metric in first.metrics]) == (title, together)
    assert sorted(metric for chart in listed for metric in chart.metrics) == sorted(points)
