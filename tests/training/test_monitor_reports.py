"""What a Monitor makes of announcements, repeated reports, evaluations and unusual metrics."""

import math
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torch import nn

import tallyboard
from tallyboard import TallyboardWarning
from tallyboard.training import Monitor, get_event_storage
from tallyboard.training._loop import evaluation, speed

from support.events import read_scalars, read_values, run_directories
from support.server import tensorboard, wait_for
from support.watching import assert_describes, logged, names_below


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(speed, "time", clock)
    monkeypatch.setattr(evaluation, "time", clock)
    return clock


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh())


def test_an_announced_step_is_logged_in_full_however_it_jumps(tmp_path, model):
    optimizer, hooked = torch.optim.SGD(model.parameters()), []
    intervals = {"summary_interval": 10, "distribution_interval": 10}
    with Monitor(tmp_path, model, optimizer, **intervals) as monitor:
        for step in (7, 8, 9, 31, 32, 40, 35):
            due = monitor.is_due(step)
            monitor.on_batch_start(step)
            assert get_event_storage().iter == step
            hooked += [step] if model[0]._forward_hooks else []
            assert due == (step in hooked)
            optimizer.zero_grad()
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step()
            monitor.on_batch_end(step, {"loss": 1})
            assert not model[0]._forward_hooks
    assert hooked == [7, 31, 40, 35]
    assert all(list(points) == hooked for points in logged(tmp_path).values())
    assert {"activations/0", "gradients/0.bias", "batch_size"} <= set(logged(tmp_path))


def test_a_result_keeps_the_step_that_it_was_measured_at(tmp_path, model):
    optimizer, norms = torch.optim.SGD(model.parameters()), {}
    with Monitor(tmp_path, model, optimizer, summary_interval=3) as monitor:
        for step in range(5):
            monitor.on_batch_start(step)
            model(torch.randn(2, 3)).sum().backward()
            monitor.on_batch_end(step, {})
            norms[step] = model[0].bias.grad.norm().item()
            optimizer.step()
            optimizer.zero_grad()
    assert logged(tmp_path)["gradient_norm/0.bias"] == pytest.approx({0: norms[0], 3: norms[3]})


def test_a_batch_that_is_announced_and_abandoned_leaves_nothing(tmp_path, model):
    with Monitor(tmp_path, model, distribution_interval=1) as monitor:
        for step, size in enumerate([9, 2]):
            monitor.on_batch_start(step)
            model(torch.randn(size, 3)).sum().backward()
        monitor.on_batch_end(1, {})
    log = logged(tmp_path)
    assert (log["batch_size"], log["activations/0"][1].num) == ({1: 2}, 8)


@pytest.mark.parametrize("second", [{"loss": 1}, {"accuracy": 1}])
@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize("announces", [False, True])
def test_a_step_reported_twice_counts_its_samples_once(
    tmp_path, clock, model, second, size, announces
):
    with Monitor(tmp_path, model, summary_interval=4) as monitor:
        for step in range(9):
            if announces:
                monitor.on_batch_start(step)
            model(torch.randn(8, 3)).sum().backward()
            clock.now += 0.5
            monitor.on_batch_end(step, {"loss": 1}, batch_size=size)
            monitor.on_batch_end(step, second, batch_size=size)
    assert logged(tmp_path)["speed/samples_per_second"] == {0: 16, 4: 16, 8: 16}


@pytest.mark.parametrize(("second", "size"), [({"accuracy": 1}, 8), ({"loss": 1}, None)])
def test_a_second_report_is_known_without_a_model(tmp_path, clock, second, size):
    with Monitor(tmp_path, summary_interval=4) as monitor:
        for step in range(5):
            clock.now += 0.5
            monitor.on_batch_end(step, {"loss": 1}, batch_size=8)
            monitor.on_batch_end(step, second, batch_size=size)
    assert logged(tmp_path)["speed/samples_per_second"] == {0: 16, 4: 16}


@pytest.mark.parametrize("announces", [False, True])
def test_each_reported_micro_batch_counts(tmp_path, clock, model, announces):
    with Monitor(tmp_path, model, summary_interval=4) as monitor:
        for index in range(15):
            if announces:
                monitor.on_batch_start(index // 3)
            model(torch.randn(8, 3)).sum().backward()
            clock.now += 0.5
            monitor.on_batch_end(index // 3, {"loss": 1})
    assert logged(tmp_path)["speed/samples_per_second"] == {0: 16, 4: 16}


class QueuedResult:
    """Stands in for a JAX array on an accelerator, which is ready at a certain time."""

    size, dtype, is_fully_replicated = 1, np.dtype(np.float32), True

    def __init__(self, clock, ready_at, value=1):
        self.clock, self.ready_at, self.value = clock, ready_at, value

    def copy_to_host_async(self):
        pass

    def is_ready(self):
        return self.clock.now >= self.ready_at

    def devices(self):
        return [SimpleNamespace(platform="gpu")]

    def is_deleted(self):
        return False

    def block_until_ready(self):
        self.clock.now = max(self.clock.now, self.ready_at)

    def __array__(self, *_, **__):
        self.block_until_ready()
        return np.float32(self.value)[...]


def test_a_jax_metric_on_an_accelerator_is_checked_once_it_is_ready(tmp_path, clock):
    with Monitor(tmp_path, on_divergence="raise") as monitor:
        for step in range(9):
            clock.now = step
            loss = QueuedResult(clock, step and step + 3, math.nan if step == 5 else 1)
            if step < 8:
                monitor.on_batch_end(step, {"loss": loss})
            assert clock.now == step
        with pytest.raises(FloatingPointError, match="at step 5: 'loss' is nan"):
            monitor.on_batch_end(8, {"loss": loss})
    assert list(logged(tmp_path)["loss"]) == [0, 5]


@pytest.mark.parametrize("validates", [False, True])
def test_the_time_of_an_asynchronous_device_is_counted(tmp_path, clock, validates):
    busy_until = 0
    with Monitor(tmp_path, summary_interval=4) as monitor:
        for step in range(9):
            busy_until = max(busy_until, clock.now) + 2
            monitor.on_batch_end(step, {"loss": QueuedResult(clock, busy_until)})
            assert (clock.now == busy_until) == (step % 4 == 0), "only a due step waits"
            if validates and step == 6:
                busy_until += 100
                monitor.on_batch_end(step, {"loss": QueuedResult(clock, busy_until)}, train=False)
    assert logged(tmp_path)["speed/step_seconds"] == {0: 2, 4: 2, 8: 2}


def test_the_time_of_jax_on_a_cpu_is_counted(tmp_path, clock):
    work = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: jax.numpy.tanh(y @ x), x).mean())
    work(values := jax.numpy.ones((512, 512))).block_until_ready()
    losses = []
    # Each step's work takes one second of this clock, which passes when its result is ready.
    clock.perf_counter = lambda: sum(loss.is_ready() for loss in losses)
    with Monitor(tmp_path, summary_interval=4, skip="memory") as monitor:
        monitor.on_batch_end(0, {"loss": 1})
        for step in range(1, 5):
            losses.append(work(values))
            monitor.on_batch_end(step, {"loss": losses[-1]})
    assert logged(tmp_path)["speed/step_seconds"][4] == 1


@pytest.mark.parametrize("batches", [1, 2])
@pytest.mark.parametrize("announces", [False, True])
def test_evaluations_of_checkpoints_are_points_of_their_own(tmp_path, batches, announces):
    with Monitor(tmp_path) as monitor:
        for step in (1000, 2000, 3000):
            for batch in range(batches):
                if announces:
                    monitor.on_batch_start(step, train=False)
                monitor.on_batch_end(step, {"loss": step + 2 * batch}, train=False)
    expected = {step: step + batches - 1 for step in (1000, 2000, 3000)}
    assert logged(tmp_path, "validation")["loss"] == expected


@pytest.mark.parametrize("trained", [[], [2]])
def test_batch_indices_in_place_of_the_step_are_one_evaluation(tmp_path, trained):
    with Monitor(tmp_path) as monitor:
        for step in trained:
            monitor.on_batch_end(step, {})
        for index in [*range(5), *range(5)]:
            monitor.on_batch_end(index, {"loss": index}, train=False)
    assert logged(tmp_path, "validation")["loss"] == {sum(trained): 2}


@pytest.mark.parametrize("announces", [False, True])
def test_a_put_during_validation_goes_to_the_validation_run(tmp_path, announces):
    with Monitor(tmp_path) as monitor:
        for step in (5, 6):
            for train in (True, False):
                if announces:
                    monitor.on_batch_start(step, train)
                get_event_storage().put_scalar("inner", step if train else -step)
                monitor.on_batch_end(step, {}, train)
        get_event_storage().put_scalar("afterwards", 1)
        monitor.on_epoch_end(0)
    assert logged(tmp_path)["inner"] == {5: 5, 6: 6}
    validation = logged(tmp_path, "validation")
    assert (validation["inner"], validation["afterwards"]) == ({5: -5, 6: -6}, {6: 1})


def test_an_announced_evaluation_logs_activations_time_and_epochs(tmp_path, clock, model):
    batches, optimizer = torch.randn(3, 7, 3), torch.optim.SGD(model.parameters(), 0)
    with Monitor(
        tmp_path, model, optimizer, summary_interval=1, distribution_interval=1
    ) as monitor:
        for epoch, step in enumerate([10, 20]):
            for micro_batch in range(2):
                monitor.on_batch_start(step)
                model(torch.randn(2, 3)).sum().backward()
                clock.now += 1
                # In the middle of a step, and with neither `eval()` nor `no_grad()`.
                for batch in batches if micro_batch == 0 else ():
                    monitor.on_batch_start(step - 1, train=False)
                    model(batch)
                    clock.now += 5
                    monitor.on_batch_end(step - 1, {"loss": step}, train=False)
            optimizer.step()
            monitor.on_batch_end(step, {})
            monitor.on_epoch_end(epoch)
    train, validation = logged(tmp_path), logged(tmp_path, "validation")
    assert names_below(validation, "activations") == ["0", "1"]
    assert list(validation["activations/1"]) == [9, 19]
    assert_describes(validation["activations/1"][19], model(batches[0]))
    assert validation["speed/validation_seconds"] == {9: 15, 19: 15}
    assert validation["epoch/loss"] == {0: 10, 1: 20}
    assert (train["batch_size"][20], train["activations/1"][20].num) == (4, 8)
    assert train["speed/step_seconds"] == {10: 2, 20: 2}


def test_metrics_of_a_whole_evaluation_are_written_at_once(tmp_path):
    with Monitor(tmp_path) as monitor:
        monitor.on_batch_end(3, {"loss": 1}, train=False)
        monitor.on_validation_end(3, {"auc": 0.5})
        monitor.on_validation_end(4, {"auc": 0.75})
        assert logged(tmp_path, "validation") == {"loss": {3: 1}, "auc": {3: 0.5, 4: 0.75}}


def test_a_histogram_as_a_metric(tmp_path):
    low, high = tallyboard.histogram([1, 2]), tallyboard.histogram([5, 6, 7])
    with Monitor(tmp_path, summary_interval=2) as monitor:
        for step in range(3):
            monitor.on_batch_end(step, {"errors": low})
        monitor.on_batch_end(2, {"errors": low, "fitted": tallyboard.histc([1, 2])}, train=False)
        with pytest.warns(TallyboardWarning, match="'fitted'.*different edges"):
            monitor.on_batch_end(
                2, {"errors": high, "fitted": tallyboard.histc([5, 9])}, train=False
            )
    assert {step: each.sum for step, each in logged(tmp_path)["errors"].items()} == {0: 3, 2: 3}
    [(step, value)] = read_values(tmp_path / "validation")
    assert (step, value.tag, value.histo.num, value.histo.sum) == (2, "errors", 5, 21)


def test_nested_metrics_are_joined(tmp_path):
    with Monitor(tmp_path, summary_interval=10) as monitor:
        for step in range(4):
            monitor.on_batch_end(step, {"loss": {"a": 1, "b": {"c": 2} if step > 1 else {}}})
        with pytest.warns(TallyboardWarning, match="step 4: 'loss/a' is inf"):
            monitor.on_batch_end(4, {"loss": {"a": math.inf}})
        monitor.on_batch_end(4, {"loss": {"a": 3}}, train=False)
    log = logged(tmp_path)
    assert (log["loss/a"], log["loss/b/c"]) == ({0: 1, 4: math.inf}, {2: 2})
    assert logged(tmp_path, "validation") == {"loss/a": {4: 3}}


@pytest.mark.parametrize(
    "kind",
    [np.array, lambda x: np.array([x], np.float16), jax.numpy.array, jax.numpy.bfloat16],
    ids=["numpy", "numpy of one", "jax", "jax bfloat16"],
)
def test_an_array_that_is_nan_between_due_steps(tmp_path, kind):
    with Monitor(tmp_path) as monitor:
        for step in range(3):
            monitor.on_batch_end(step, {"loss": kind(1.0)})
        with pytest.warns(TallyboardWarning, match="step 3: 'loss' is nan"):
            monitor.on_batch_end(3, {"loss": kind(math.nan)})
    assert list(logged(tmp_path)["loss"]) == [0, 3]


def test_each_metric_gets_a_divergence_warning_of_its_own(tmp_path):
    monitor = Monitor(tmp_path, summary_interval=5)
    with pytest.warns(TallyboardWarning) as caught, monitor:  # noqa: PT031
        for step in range(12):
            late = math.nan if step > 6 else 1
            monitor.on_batch_end(step, {"best": math.inf, "loss": late, "aux": late})
    assert [
        str(each.message).removeprefix("divergence at ").partition(". ")[0] for each in caught
    ] == [
        "step 0: 'best' is inf",
        "step 7: 'loss' is nan",
        "step 7: 'aux' is nan",
    ]
    assert list(logged(tmp_path)["best"]) == [0, 5, 8, 10]


def test_log_ignores_the_intervals_and_leaves_puts_their_step(tmp_path):
    with Monitor(tmp_path) as monitor:
        get_event_storage().put_scalar("put", 1)
        for step in (3, 4):
            monitor.log(step, {"rate": step})
        monitor.on_batch_end(5, {})
    log = logged(tmp_path)
    assert (log["rate"], log["put"]) == ({3: 3, 4: 4}, {5: 1})


def test_the_writer_and_flush(tmp_path, monkeypatch):
    flushed = []
    with Monitor(tmp_path) as monitor:
        monitor.writer.add_text("note", "hello", 1)
        monkeypatch.setattr(monitor.writer, "flush", lambda: flushed.append(logged(tmp_path)))
        get_event_storage().put_scalar("put", 1)
        monitor.flush()
    assert [set(log) for log in flushed] == [{"note/text_summary", "put"}]
    with pytest.raises(RuntimeError, match="closed"):
        _ = monitor.writer


def test_the_writer_of_another_rank_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.chdir(tmp_path)
    with Monitor("logs", hparams={"lr": 1}, on_file_finished=pytest.fail) as monitor:
        monitor.writer.add_text("note", "hello")
    assert not list(tmp_path.iterdir())


def test_a_sweep_shows_training_and_validation_metrics(tmp_path):
    sweep = {"a": {"lr": 0.5, "adam": {"fused": True}}, "b": SimpleNamespace(lr=2, name="wide")}
    for number, (run, hparams) in enumerate(sweep.items()):
        with Monitor(tmp_path / run, hparams=hparams, skip=["speed", "memory"]) as monitor:
            monitor.on_batch_end(0, {"loss": number})
            monitor.on_batch_end(0, {"loss": number + 10}, train=False)
    assert run_directories(tmp_path / "a") == [".", "train", "validation"]

    def rows():
        request = '{"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}'
        groups = (board.get("plugin/hparams/session_groups", request=request) or {}).get(
            "sessionGroups", []
        )
        return [
            (group["hparams"], {m["name"]["group"]: m["value"] for m in group["metricValues"]})
            for group in groups
        ]

    expected = [
        ({"lr": 0.5, "adam/fused": True}, {"train": 0, "validation": 10}),
        ({"lr": 2, "name": "wide"}, {"train": 1, "validation": 11}),
    ]
    with tensorboard(tmp_path, True) as board:
        assert wait_for(rows, lambda found: found == expected, 30) == expected


@pytest.mark.parametrize(
    ("given", "meant"), [("sumary_interval", "summary_interval"), ("purge_steps", "purge_step")]
)
def test_a_misspelt_option_is_named_with_the_nearest(tmp_path, given, meant):
    with pytest.raises(
        TypeError, match=f"^Monitor has no option '{given}'; did you mean '{meant}'"
    ):
        Monitor(tmp_path, **{given: 1})


def test_a_pytree_is_logged_without_torch(tmp_path):
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy as np
        from tallyboard.training import Monitor
        tree = {"dense": {"kernel": np.ones((2, 3)), "bias": np.zeros(3)}, "rest": [np.ones(1)]}
        with Monitor(sys.argv[1], tree, summary_interval=1, distribution_interval=1,
                     exclude="*/bias") as monitor:
            for step in range(2):
                tree["dense"]["kernel"] *= 2
                monitor.on_batch_end(step, {})
    """
    subprocess.run([sys.executable, "-W", "error", "-c", code, tmp_path], check=True)
    log = logged(tmp_path)
    assert names_below(log, "weights") == ["dense/kernel", "rest/0"]
    assert log["weight_mean/dense/kernel"] == {0: 2, 1: 4}


def test_jax_parameters_are_current_or_absent(tmp_path):
    params = {"w": jax.numpy.ones(3)}
    stale = Monitor(tmp_path / "stale", params, summary_interval=1)
    current = Monitor(tmp_path / "current", lambda: params, summary_interval=1)
    with pytest.warns(TallyboardWarning, match="lambda: params"), stale, current:  # noqa: PT031
        for step in range(3):
            for monitor in (stale, current):
                monitor.on_batch_end(step, {})
            params = {"w": params["w"] + 1}
    assert read_scalars(tmp_path / "stale" / "train", "weight_mean/w") == [(0, 1)]
    assert logged(tmp_path / "current")["weight_mean/w"] == {0: 1, 1: 2, 2: 3}
