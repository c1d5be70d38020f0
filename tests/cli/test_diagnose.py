"""`tallyboard diagnose`, on a Monitor's logs and on those of torch's writer."""

import json
import math
import os

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor

from support.commands import on_a_terminal, tallyboard

STEPS = np.arange(400)
NAN, INF = math.nan, math.inf


def falling(at=(), value=NAN, seed=0):
    curve = (1 + 4 * np.exp(-STEPS / 50)) * np.random.default_rng(seed).normal(1, 0.05, len(STEPS))
    curve[at if at != () else []] = value
    return curve


def diagnosed(directory, **curves):
    with SummaryWriter(directory) as writer:
        for tag, curve in curves.items():
            for step, value in enumerate(curve):
                writer.add_scalar(tag, value, step)
    status, out, _ = tallyboard("diagnose", directory, "--json")
    found = [
        tuple(map(each.get, ("check", "level", "subject", "step"))) for each in json.loads(out)
    ]
    assert status == any(level == "warning" for _, level, *_ in found)
    return found


def confident(at, value):
    """A classifier that has become sure of itself."""
    return np.where(np.isin(STEPS, at), value, falling() / 1000 + 0.7 * np.exp(-STEPS / 10))


LATE = slice(200, None)


@pytest.mark.parametrize(
    ("curves", "expected"),
    [
        ({"loss": falling(), "accuracy": falling(200, 50)}, []),
        ({"loss": falling(200, 0.01)}, []),
        ({"loss": falling(200, 5)}, [("spikes", "warning", "loss", 200)]),
        ({"loss": confident(200, 0.9)}, [("spikes", "note", "loss", 200)]),
        ({"loss": confident(200, 9)}, [("spikes", "warning", "loss", 200)]),
        ({"loss": confident(STEPS[LATE], 0.7)}, [("spikes", "warning", "loss", 200)]),
        ({"loss": falling(8, 300)}, [("spikes", "warning", "loss", 8)]),
        ({"loss": falling([150, 300], 20)}, [("spikes", "warning", "loss", s) for s in (150, 300)]),
        (
            {"loss": falling(LATE, 9 * 1.4 ** STEPS[:200]), "val_loss": falling(LATE, 9)},
            [("spikes", "warning", "loss", 200)],
        ),
        (
            {"a": falling(LATE), "loss": falling(slice(197, None), [9, 99, 999, *[NAN] * 200])},
            [("divergence", "warning", "loss", 200)],
        ),
        ({"nll": falling(7)}, [("divergence", "warning", "nll", 7)]),
        ({"loss": falling(), "a": falling(LATE)}, [("divergence", "warning", "a", 200)]),
        ({"loss": falling(), "norm": falling([0, 90], INF)}, [("divergence", "note", "norm", 0)]),
        ({"best_loss": falling([0, 1], INF)}, [("divergence", "note", "best_loss", 0)]),
        ({"accuracy": [NAN]}, [("divergence", "note", "accuracy", 0)]),
        ({"hparam/loss": [NAN]}, [("divergence", "note", "hparam/loss", 0)]),
        ({"loss": [NAN]}, [("divergence", "warning", "loss", 0)]),
        ({"loss": [INF] * 3}, [("divergence", "warning", "loss", 0)]),
    ],
)
def test_the_scalars_of_another_writer(tmp_path, curves, expected):
    assert diagnosed(tmp_path, **curves) == expected


def test_rough_but_healthy_losses_get_no_warning(tmp_path):
    random = np.random.default_rng(0)
    curves = {
        "long_tail_loss": random.lognormal(0, 1, 2000),
        "converged_loss": np.exp(-np.arange(2000) / 100) * random.lognormal(0, 2, 2000),
        "hinge_loss": random.exponential(1, 2000) * (random.random(2000) < 0.02),
        "policy_loss": random.standard_t(4, 2000),
    }
    assert {level for _, level, *_ in diagnosed(tmp_path, **curves)} == {"note"}


@pytest.mark.skipif("TALLYBOARD_EVENT_FILES" not in os.environ, reason="needs other writers' logs")
def test_real_logs_get_no_warning():
    assert tallyboard("diagnose", os.environ["TALLYBOARD_EVENT_FILES"]).status == 0


@pytest.mark.parametrize("name", ["test", "test_2", "validation_2"])
def test_an_evaluation_beside_a_monitors_training_needs_no_monitor(tmp_path, name):
    diagnosed(tmp_path / name, loss=[1, NAN])
    assert "needs a Monitor" in tallyboard("diagnose", tmp_path).out
    with Monitor(tmp_path) as monitor:
        monitor.on_batch_end(0, {"loss": 1})
    evaluation, training = tallyboard("diagnose", tmp_path).out.split("\n\n")[:2]
    assert evaluation.startswith(f"{name}: 1 warning")
    assert ("not checked" in evaluation, "not checked" in training) == (False, True)


def test_it_says_what_was_not_checked(tmp_path):
    diagnosed(tmp_path / "other", accuracy=[1])
    with Monitor(tmp_path / "ours") as monitor:
        monitor.on_batch_end(0, {"loss": 1})
        monitor.on_batch_end(0, {"loss": 1}, train=False)
    status, out, err = tallyboard("diagnose", tmp_path)
    assert (status, err) == (0, "")
    other, ours = out.split("\n\n")
    assert other.startswith("other: 0 warnings and 0 notes from 1 check\n")
    assert "five points or more): spikes\n  not checked (needs a Monitor): stalled-scaler" in other
    assert ours.startswith("ours/train: 0 warnings and 0 notes from 2 checks\n")
    assert "GradScaler): stalled-scaler\n" in ours
    assert "run 'other': not checked" in tallyboard("diagnose", tmp_path, "--json").err


def test_in_a_sweep_warnings_come_first_and_gaps_once(tmp_path):
    diagnosed(tmp_path / "a", loss=falling())
    diagnosed(tmp_path / "b", loss=falling(LATE))
    first, second, total = tallyboard("diagnose", tmp_path).out.split("\n\n")
    assert first.startswith("b: 1 warning")
    assert second.endswith("\n  not checked: the same as in b")
    assert total == "Runs with a warning: 1 of 2, listed first\n"


def test_a_monitors_findings_are_printed_once_and_stay_text(tmp_path):
    with Monitor(tmp_path) as monitor, pytest.warns(TallyboardWarning):
        monitor.on_batch_end(5, {"loss\x1b[2J é": NAN})
    [finding] = monitor.findings
    status, out, _ = tallyboard("diagnose", tmp_path, "--json", encoding="ascii")
    assert (status, json.loads(out)) == (1, [{"run": "train", **finding._asdict()}])
    out = tallyboard("diagnose", tmp_path).out
    message = finding.message.removeprefix("divergence at step 5: ")
    assert f"  warning at step 5 [divergence] loss\\x1b[2J é\n    {message}\n" in out
    with on_a_terminal("diagnose", tmp_path, columns=50) as (_, read_until):
        assert max(map(len, read_until("bad data.").splitlines())) <= 50
