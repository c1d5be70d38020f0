"""`tallyboard check`, and that its remedies work."""

import math
import re

import numpy as np
import pytest

from tallyboard import SummaryWriter
from tallyboard._cli.check_advice import ADVICE, REWRITE

from support.commands import tallyboard
from support.records import NAME, event, framed, marker, scalar, write_run
from support.server import tensorboard, wait_for

FLOAT = {"dtype": "DT_FLOAT", "float_val": [1]}
DOUBLE = {"dtype": "DT_DOUBLE", "double_val": [1]}
X = [scalar("x", step) for step in range(5)]
DECLARED = event("x", 4, plugin="scalars", tensor=FLOAT)
# The events of a file, its problem, and whether `rewrite` cures it.
CASES = [
    ([X[0], b"\xff", X[4]], "Damage", True),
    ([event("h", histo={"bucket": [1]}), X[4]], "Damage", True),
    ([scalar("x", 0, time=math.nan), X[4]], "NanTime", True),
    ([scalar("x", 4, time=math.inf)], "InfTime", True),
    ([*X, X[2], X[4]], "StepGoesBack", True),
    ([*X, marker(2), X[4]], "LoneMarker", True),
    ([event("x", tensor=FLOAT), DECLARED], "Hidden", True),
    ([event("x"), X[4]], "Hidden", True),
    ([scalar("x", 4, time=2), X[0]], "StepsInterleave", False),
    ([X[0], X[0]], "StepRepeats", False),
    ([X[0], event("x", 1, histo={})], "MixedKinds", False),
    ([event("x", plugin="scalars", tensor=DOUBLE)], "WideScalar", False),
    (
        [event("h", histo={"max": 1e300, "bucket": [1], "bucket_limit": [1]})],
        "UndrawableHistogram",
        False,
    ),
    ([scalar("x", step) for step in range(1001)], "Sampled", False),
]


def problems(directory):
    """Those that `check` reports, each with its remedy and the right exit status."""
    status, out, err = tallyboard("check", directory)
    text = re.sub(r"\s+", " ", out)
    found = [name for name, advice in ADVICE.items() if advice.effect in text]
    assert all(ADVICE[name].remedy in text for name in found)
    assert (status, err) == (any(ADVICE[name].level == "error" for name in found), "")
    assert out.endswith("no problems\n") == (not found)
    return found


@pytest.mark.parametrize(("events", "problem", "is_cured"), CASES)
def test_each_problem_is_found(tmp_path, events, problem, is_cured):
    write_run(tmp_path / "logs", *events)
    assert problems(tmp_path / "logs") == [problem]
    assert tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy").status == 0
    assert problems(tmp_path / "copy") == ([] if is_cured else [problem])


@pytest.mark.parametrize("load_fast", [True, False])
def test_tensorboard_shows_the_end_of_a_repaired_log(tmp_path, load_fast):
    cured = {str(number): events for number, (events, _, cured) in enumerate(CASES) if cured}
    for run, events in cured.items():
        write_run(tmp_path / "logs" / run, *events)
    tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy")
    with tensorboard(tmp_path / "copy", load_fast) as board:
        for run in cured:
            # TensorBoard may answer while it is still loading the run.
            points = wait_for(lambda run=run: board.scalars("x", run), lambda got: 4 in dict(got))
            steps = [step for step, _ in points]
            assert (steps[-1], steps) == (4, sorted(set(steps)))


def test_problems_of_files(tmp_path):
    write_run(tmp_path / "logs" / "NoVersion", *X, header=None)
    with write_run(tmp_path / "logs" / "TornTail", *X).open("ab") as file:
        file.write(framed(X[0])[:-1])
    write_run(tmp_path / "logs" / "Misordered", X[0], name=f"{NAME}.9")
    write_run(tmp_path / "logs" / "Misordered", X[1], name=f"{NAME}.10")
    write_run(tmp_path / "logs" / "Overlapping", scalar("x", 0, time=100))
    write_run(tmp_path / "logs" / "Overlapping", scalar("y", 0, time=50), name=f"{NAME}.2")
    for run in (tmp_path / "logs").iterdir():
        assert problems(run) == [run.name]
    tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy")
    assert problems(tmp_path / "copy") == []


@pytest.mark.parametrize("again", [[X[0]], X * 2], ids=["a point with no step", "epochs"])
def test_no_rewrite_is_advised_that_would_lose_most_of_a_curve(tmp_path, again):
    write_run(tmp_path / "a", *X, *again)
    assert problems(tmp_path) == ["StepsStartAgain"]
    write_run(tmp_path / "b", *X, X[2], b"\xff", X[4])
    write_run(tmp_path / "c", *X, marker(3), header=None)
    text = re.sub(r"\s+", " ", tallyboard("check", tmp_path).out)
    assert set(re.findall(r"`tallyboard rewrite[^`]*`", text)) == {f"`{REWRITE} --superseded`"}
    assert f"{max(len(again), 5)} of 'x' in run 'a'" in text


def test_a_stray_copy_is_named(tmp_path):
    write_run(tmp_path, *X)
    write_run(tmp_path, *X[:2], name=f"{NAME}.bak")
    assert problems(tmp_path) == ["Copy"]
    assert f"{NAME}.bak is in {NAME}\n" in tallyboard("check", tmp_path).out


def test_the_pieces_of_one_log_do_not_overlap(tmp_path):
    for n in range(3):
        write_run(tmp_path, scalar("x", n, time=100 * n + 5), name=f"{NAME}.7.0a1b2c3d.{n:06}.0")
    assert problems(tmp_path) == []


def test_tensorboard_shows_all_of_two_workers_after_a_rewrite(tmp_path):
    for worker in range(2):
        points = (scalar("x", step, time=10 + step) for step in range(worker, 20, 2))
        write_run(tmp_path / "logs", *points, name=f"{NAME}.{worker}")
    assert problems(tmp_path / "logs") == ["Overlapping"]
    tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy")
    with tensorboard(tmp_path / "copy", load_fast=True) as board:
        points = wait_for(lambda: board.scalars("x"), lambda got: 19 in dict(got))
    assert [step for step, _ in points] == list(range(20))


def test_runs_with_different_hyperparameters(tmp_path):
    with SummaryWriter(tmp_path / "logs") as writer:
        writer.add_hparams({"lr": 1}, {}, run_name="a")
        writer.add_hparams({"lr": 1, "depth": 2}, {}, run_name="b")
    assert problems(tmp_path / "logs") == ["Experiments"]
    assert "run 'a' lacks 'depth'" in tallyboard("check", tmp_path / "logs").out
    tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy", "--drop=_hparams_/experiment")
    assert problems(tmp_path / "copy") == []


def test_a_run_that_we_wrote_and_resumed_has_no_problems(tmp_path):
    for purge in (None, 2):
        with SummaryWriter(tmp_path, purge_step=purge) as writer:
            for step in range(purge or 0, 5):
                writer.add_scalar("loss", 1, step, new_style=True)
                writer.add_histogram("weights", [-1e300, 1, 1e300], step)
                writer.add_image("picture", np.zeros((3, 2, 2)), step)
                writer.add_text("note", "text", step)
    assert problems(tmp_path) == []
