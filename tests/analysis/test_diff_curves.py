"""`tallyboard diff` on the scalars and histograms of any writer."""

import json
import math

import numpy as np
import pytest
import tensorboardX
from torch.utils import tensorboard as torch_tensorboard

from tallyboard import SummaryWriter, reader
from tallyboard._analysis.diff.tags import is_timing_or_memory

from support.commands import tallyboard
from support.records import event, scalar, write_run

STEPS = np.arange(100)
LOSS = 2 / (1 + STEPS / 10)
LAST_BIT = 1 + 2e-7


def log(directory, writer=SummaryWriter, **curves):
    """A curve is an array with a value for each step, or a dict. An array in it is a histogram."""
    curves = {t: c if isinstance(c, dict) else dict(enumerate(c)) for t, c in curves.items()}
    with writer(str(directory)) as opened:
        for step in sorted({step for curve in curves.values() for step in curve}):
            for tag, curve in curves.items():
                if step in curve:
                    add = opened.add_histogram if np.ndim(curve[step]) else opened.add_scalar
                    add(tag, curve[step], step)
    return directory


@pytest.fixture
def diff(tmp_path):
    def diff(a, b, **options):
        return reader.diff(log(tmp_path / "a", **a), log(tmp_path / "b", **b), **options)

    return diff


def where(result):
    return result.verdict, result.step, result.name


def from_step(step, factor, curve=LOSS):
    return np.where(step <= STEPS, curve * factor, curve)


@pytest.mark.parametrize(
    ("loss", "options", "verdict", "step", "status"),
    [
        (LOSS, [], "identical", None, 0),
        (LOSS, ["--exact"], "identical", None, 0),
        (from_step(7, LAST_BIT), [], "rounding", 7, 0),
        (from_step(7, LAST_BIT), ["--exact"], "different", 7, 1),
        (from_step(40, 1.001), [], "different", 40, 1),
        (from_step(40, 1.001), ["--rtol=0.01"], "rounding", 40, 0),
        (from_step(40, 1.01) * LAST_BIT, [], "different", 40, 1),
        (from_step(40, math.nan), ["--rtol=10"], "different", 40, 1),
        (from_step(40, math.inf), [], "different", 40, 1),
    ],
)
def test_verdicts(tmp_path, loss, options, verdict, step, status):
    a, b = log(tmp_path / "a", loss=LOSS), log(tmp_path / "b", loss=loss)
    done = tallyboard("diff", a, b, *options)
    assert (done.status, done.err) == (status, "")
    assert done.out.startswith(f"{verdict}: ")
    assert (f"step {step}" in done.out) == ("fingerprint_interval" in done.out) == bool(step)
    done = tallyboard("diff", a, b, *options, "--json")
    result = json.loads(done.out, parse_constant=pytest.fail)
    named = ("scalars", "loss") if step else (None, None)
    assert [result[key] for key in ("verdict", "step", "kind", "name")] == [verdict, step, *named]
    assert done.status == status


def test_the_function_gives_what_the_command_prints(tmp_path):
    a, b = log(tmp_path / "a", loss=LOSS), log(tmp_path / "b", loss=from_step(40, 2))
    result = reader.diff(a, b)
    assert result == json.loads(tallyboard("diff", a, b, "--json").out)
    assert f"{result}\n" == tallyboard("diff", a, b).out
    assert (result.error, result["verdict"]) == (0.5, "different")
    assert "> step 40  0.5        up to 5.0e-05      A 0.4, B 0.8" in str(result)


@pytest.mark.parametrize("writer", [torch_tensorboard.SummaryWriter, tensorboardX.SummaryWriter])
def test_other_writers(tmp_path, writer):
    values = np.random.default_rng(0).normal(size=(3, 500))
    changed = values * [[1], [1], [1.1]]
    ours = log(tmp_path / "ours", loss=LOSS, h=values)
    same = log(tmp_path / "same", writer, loss=LOSS, h=values)
    other = log(tmp_path / "other", writer, loss=LOSS, h=changed)
    assert reader.diff(ours, same).verdict != "different"
    assert where(reader.diff(same, other)) == ("different", 2, "h")


def test_histograms_with_the_same_statistics_and_other_counts(tmp_path):
    def histogram(counts):
        fields = {"min": 0, "max": 5, "num": 100, "sum": 250, "sum_squares": 900}
        return event("h", histo={**fields, "bucket_limit": [1, 2, 3, 4, 5], "bucket": counts})

    a = write_run(tmp_path / "a", histogram([40, 10, 0, 10, 40]))
    assert reader.diff(a, write_run(tmp_path / "b", histogram([1, 1, 96, 1, 1]))).error > 0.3
    neighbours = write_run(tmp_path / "c", histogram([39, 11, 0, 10, 40]))
    assert reader.diff(a, neighbours).verdict == "rounding"
    fractions = write_run(tmp_path / "d", histogram([0.5, 1, 97, 1, 0.5]))
    assert reader.diff(a, fractions).verdict == "different"
    assert reader.diff(fractions, fractions).verdict == "identical"


def test_errors_that_grow_are_drift(diff):
    result = diff({"loss": LOSS}, {"loss": LOSS * (1 + np.minimum(2e-7 * 1.3**STEPS, 0.5))})
    assert (result.verdict, result.step, result.drift_step) == ("rounding", 0, 47)
    assert "From step 47 on" in str(result)


@pytest.mark.parametrize(("tag", "verdict"), [("train/lr", "different"), ("psnr_lr", "rounding")])
def test_drift_does_not_excuse_a_learning_rate(diff, tag, verdict):
    drifted = LOSS * (1 + np.minimum(2e-7 * 1.3**STEPS, 0.5))
    result = diff({"loss": LOSS, tag: LOSS}, {"loss": drifted, tag: from_step(80, 0.9)})
    assert where(result) == ((verdict, 80, tag) if verdict == "different" else (verdict, 0, "loss"))


@pytest.mark.parametrize(("loss", "verdict"), [(LOSS * LAST_BIT, "rounding"), (LOSS, "different")])
def test_rounding_moves_a_gradient_further_than_a_loss(diff, loss, verdict):
    result = diff({"loss": LOSS, "grad_norm": LOSS}, {"loss": loss, "grad_norm": LOSS * 1.005})
    assert (result.verdict, result.step) == (verdict, 0)


@pytest.mark.parametrize(("tags", "verdict"), [(None, "identical"), ("*_loss", "different")])
def test_a_resume_may_change_the_mean_loss_of_a_job(diff, tags, verdict):
    a, b = ({"train/loss": LOSS, "train/train_loss": {99: LOSS[n:].mean()}} for n in (0, 50))
    result = diff(a, b, tags=tags)
    assert result.verdict == verdict
    assert "train/train_loss" in str(result)


def test_a_given_limit_is_not_called_rounding(diff):
    result = diff({"loss": LOSS}, {"loss": from_step(40, 1.02)}, rtol=0.05)
    assert str(result).startswith("rounding: A and B differ, but by no more than --rtol 0.05\n")
    assert result.given_limit == 0.05


def test_what_could_hide_is_that_of_the_first_difference(tmp_path):
    a, b = log(tmp_path / "a", loss=LOSS), log(tmp_path / "b", loss=from_step(40, 1.02))
    result = reader.diff(a, b, noise=log(tmp_path / "c", loss=from_step(30, 1.01)))
    assert (result.verdict, result.step) == ("rounding", 40)
    assert result.could_hide["scalars"] == pytest.approx(0.05, rel=0.02)


def test_a_harmless_run_is_the_measure(tmp_path):
    a = log(tmp_path / "a", loss=LOSS)
    b, c = (log(tmp_path / str(factor), loss=LOSS * factor) for factor in (1.003, 0.998))
    assert reader.diff(a, b).verdict == "different"
    assert reader.diff(a, b, noise=c).verdict == "rounding"
    assert reader.diff(a, log(tmp_path / "bug", loss=LOSS * 1.1), noise=c).verdict == "different"


def test_a_curve_over_epochs_is_placed_by_its_time(tmp_path):
    for name, loss in ("a", LOSS), ("b", from_step(30, 2)):
        events = [scalar("loss", step, loss[step], time=step) for step in STEPS]
        events += [scalar("val", step // 50, loss[step], time=step + 0.5) for step in (49, 99)]
        write_run(tmp_path / name, *sorted(events, key=lambda each: each.wall_time))
    assert where(reader.diff(tmp_path / "a", tmp_path / "b")) == ("different", 30, "loss")


@pytest.mark.parametrize(("samples", "verdict"), [(1, "rounding"), (8, "different")])
def test_rounding_may_change_an_accuracy_by_a_sample(diff, samples, verdict):
    right = 10 + STEPS % 7
    a = {"loss": LOSS, "accuracy": right / 32}
    b = {"loss": LOSS * LAST_BIT, "accuracy": (right + samples * (STEPS == 60)) / 32}
    assert diff(a, b).verdict == verdict


def test_a_curve_that_crosses_zero(diff):
    reward = np.linspace(-1, 1, 101) + 1e-7
    assert diff({"reward": reward}, {"reward": reward + 1e-7}).verdict == "rounding"


@pytest.mark.parametrize(("others", "verdict"), [(LAST_BIT, "rounding"), (1, "different")])
def test_one_gradient_may_be_only_noise_if_others_show_rounding(diff, others, verdict):
    a = {f"grad/{layer}": LOSS for layer in range(5)}
    b = dict.fromkeys(a, LOSS * others) | {"grad/2": LOSS * 3}
    assert diff(a, b).verdict == verdict


def test_what_is_left_out_is_said(tmp_path):
    a = log(tmp_path / "a", loss=LOSS, step_time=LOSS, old=LOSS)
    b = log(tmp_path / "b", loss=LOSS[:60], step_time=LOSS * 2, new=LOSS)
    with SummaryWriter(b) as writer:
        writer.add_text("notes", "text", 0)
    result = reader.diff(a, b)
    assert (result.verdict, result.only_in_a, result.only_in_b) == ("identical", ["old"], ["new"])
    assert result.compared == ["60 points of 1 curve"]
    assert result.not_compared == [
        "1 tag only in A: old",
        "40 points only in A (steps 60 to 99)",
        "1 tag only in B: new",
        "1 tag of timing and memory: step_time",
        "1 tag of other kinds, such as images and text: notes/text_summary",
    ]
    assert reader.diff(a, b, tags="*").verdict == "identical"
    assert where(reader.diff(a, b, tags="*time")) == ("different", 0, "step_time")
    assert "no tag matches 'los'" in reader.diff(a, b, tags=["loss", "los"]).not_compared


def test_tags_of_timing_and_memory():
    timing = ["train/train_runtime", "eval/samples_per_second", "time/fps", "iteration-time"]
    timing += ["memory/peak_resident_bytes", "mem-reserved-bytes", "tokens/s", "perf/mfu"]
    timing += ["global_step/sec", "charts/SPS", "DeviceStatsMonitor.on_train_batch_end/x"]
    others = ["loss", "ms_ssim", "time_loss", "sentiment/f1", "timesteps", "members", "beta"]
    others += ["weights/time_embed.0", "grad_norm", "train/epoch", "val/score"]
    assert list(filter(is_timing_or_memory, timing + others)) == timing


def test_repeated_steps_are_matched_in_order(tmp_path):
    a = write_run(tmp_path / "a", *(scalar("x", 0, value) for value in (1, 2, 3)))
    b = write_run(tmp_path / "b", *(scalar("x", 0, value) for value in (1, 2)))
    assert reader.diff(a, b).not_compared == ["1 point only in A (step 0)"]


def test_a_restart_and_damage_are_said(tmp_path):
    a, b = log(tmp_path / "a", loss=LOSS), log(tmp_path / "b", loss=from_step(50, 2))
    with SummaryWriter(b, purge_step=50) as writer:
        for step in STEPS[50:]:
            writer.add_scalar("loss", LOSS[step], step)
    [file] = a.iterdir()
    file.write_bytes(file.read_bytes()[:-5] + b"wrong")
    result = reader.diff(a, b)
    assert result.verdict == "identical"
    assert "50 points that a restart superseded" in str(result)
    assert any("skipped" in line and file.name in line for line in result.not_compared)


def test_a_tree_a_run_and_a_file(tmp_path):
    for name, validation in ("a", LOSS), ("b/version_3", from_step(20, 2)):
        log(tmp_path / name / "train", loss=LOSS)
        log(tmp_path / name / "validation", loss=validation)
    a, b = tmp_path / "a", tmp_path / "b/version_3"
    for other in b, b.parent, b / "validation", *(b / "validation").iterdir():
        result = reader.diff(a, other)
        assert (*where(result), result.run) == ("different", 20, "loss", "validation")
    plain = log(tmp_path / "plain", loss=LOSS)
    assert reader.diff(plain, b).not_compared == ["1 run only in B: validation"]


def test_hyperparameters_are_listed(tmp_path):
    for name, rate in ("a", 0.1), ("b", 0.2):
        with SummaryWriter(log(tmp_path / name, loss=LOSS * rate)) as writer:
            writer.add_hparams({"lr": rate, "depth": 3}, {}, run_name=".")
    assert "hparams/lr: 0.1 in A, 0.2 in B" in str(reader.diff(tmp_path / "a", tmp_path / "b"))


def test_nothing_to_compare(tmp_path):
    a, b = log(tmp_path / "a", loss=LOSS), log(tmp_path / "b", error=LOSS)
    (tmp_path / "empty").mkdir()
    for arguments, cause in [
        ([a, b], "1 tag only in A: loss"),
        ([a, log(tmp_path / "later", loss={500: 1})], "at a common step"),
        ([a, a, "--tags=x"], "no tag matches 'x'"),
        ([a, tmp_path / "empty"], "no event file"),
        ([tmp_path / "missing", a], "No such file"),
        ([a, a, "--rtol=nan"], "rtol must be"),
        ([a, a, "--exact", "--rtol=1"], "cannot go with"),
    ]:
        status, out, err = tallyboard("diff", *arguments)
        assert (status, out) == (2, "")
        assert cause in err
    with pytest.raises(ValueError, match="no fingerprints, scalars or histograms"):
        reader.diff(a, b)


def test_a_name_cannot_steer_the_terminal(diff):
    assert "\x1b" not in str(diff({"x\x1b[2J": LOSS}, {"x\x1b[2J": LOSS * 2}))


@pytest.mark.parametrize(
    ("rounds", "factor", "verdict"),
    [(True, 1.006, "rounding"), (True, 1.1, "different"), (False, 1.006, "different")],
)
def test_an_evaluation_feels_rounding_more_than_training_does(diff, rounds, factor, verdict):
    a = {"loss": LOSS, "val_loss": {20: 1.0}}
    b = {"loss": from_step(2, LAST_BIT if rounds else 1), "val_loss": {20: factor}}
    assert diff(a, b).verdict == verdict
