"""Refusals of input name their tag. Every other exception reaches the caller as it is."""

import itertools
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from tallyboard import SummaryWriter, TallyboardWarning, _native, tensorboardx
from tallyboard._errors import attempt, converting, is_refusal
from tallyboard._input import arrays
from tallyboard.training import EventStorage, Monitor

from support.events import read_scalars, read_values


class Preempted(RuntimeError):
    pass


class Failing:
    """Raises from whichever conversion is asked of it."""

    def __init__(self, error):
        self.error = error

    def __array__(self, *args, **kwargs):
        raise self.error

    __int__ = __float__ = __array__


FOREIGN = [torch.OutOfMemoryError, Preempted, RuntimeError, ValueError, TypeError, MemoryError]
CALLS = {
    "scalar": lambda writer, bad: writer.add_scalar("my_tag", bad),
    "step": lambda writer, bad: writer.add_scalar("my_tag", 1.0, bad),
    "walltime": lambda writer, bad: writer.add_text("my_tag", "a", 1, bad),
    "scalars": lambda writer, bad: writer.add_scalars("my_tag", {"a": 1, "b": bad}),
    "histogram": lambda writer, bad: writer.add_histogram("my_tag", bad),
    "histograms": lambda writer, bad: writer.add_histograms({"good": [1], "my_tag": bad}),
    "image": lambda writer, bad: writer.add_image("my_tag", bad),
    "hparams": lambda writer, bad: writer.add_hparams({}, {"my_tag": bad}),
    "storage": lambda writer, bad: EventStorage().put_histogram("my_tag", bad),
}


def assert_unchanged(caught, error, tag):
    assert caught.value is error
    assert (error.args, repr(error.__context__)) == (("the cause",), "None")
    [note] = error.__notes__
    assert tag in note


@pytest.mark.parametrize("flavour", [SummaryWriter, tensorboardx.SummaryWriter])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", FOREIGN)
def test_an_exception_of_someone_elses_gains_only_a_note(tmp_path, flavour, call, kind):
    error = kind("the cause")
    with flavour(tmp_path) as writer, pytest.raises(kind) as caught:
        CALLS[call](writer, Failing(error))
    assert_unchanged(caught, error, "my_tag")
    assert read_values(tmp_path) == []


@pytest.mark.parametrize("call", CALLS)
def test_a_refusal_has_the_tag_once_at_the_start_of_its_message(writer, call):
    with pytest.raises((NotImplementedError, TypeError)) as caught:
        CALLS[call](writer, object())
    assert str(caught.value).startswith("'my_tag")
    assert str(caught.value).count("my_tag") == 1
    assert not hasattr(caught.value, "__notes__")


# Each goes wrong inside this package, or in a library that the package has called wrongly.
BUGS = {
    "python": lambda *_: arrays.split(np.ones(4), 0).__next__(),
    "numpy": lambda *_: np.stack([]),
    "native": lambda *_: _native.Array.of_buffer(b"a", bytes(4), False),
}
ERRORS_OF_BUGS = (ValueError, ZeroDivisionError, TypeError, AttributeError)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_of_ours_is_no_refusal(bug):
    with pytest.raises(ERRORS_OF_BUGS) as caught:
        attempt("my_tag", BUGS[bug])
    assert not is_refusal(caught.value)
    assert "my_tag" in caught.value.__notes__[0]


@pytest.mark.parametrize("bug", BUGS)
def test_a_monitor_raises_a_bug_of_ours_and_skips_nothing(monitor, monkeypatch, bug):
    class NotPlain(torch.Tensor):
        """The core takes a plain tensor with no help from Python."""

    monkeypatch.setattr(arrays, "borrow", BUGS[bug])
    with pytest.raises(ERRORS_OF_BUGS) as caught:
        monitor.train(NotPlain)
    assert "activations/0" in caught.value.__notes__[0]


def test_a_bug_below_a_conversion_is_no_refusal():
    with pytest.raises(AttributeError) as caught, converting:
        np.array(list(arrays.split(None, 1)))
    assert not is_refusal(caught.value)


@pytest.mark.parametrize(
    ("work", "value", "kind"),
    [
        (arrays.to_float, 10**400, OverflowError),
        (arrays.to_float, 1j, TypeError),
        (arrays.to_float, np.ones(2), AssertionError),
        (arrays.to_numpy, [[1], [1, 2]], ValueError),
        (lambda values: list(arrays.pieces(values)), np.array(["a"]), ValueError),
        (_native.EventLog.check_tag, 1, TypeError),
        (_native.EventLog.check_tag, "\ud800", ValueError),
        (lambda step: _native.EventLog.check_moment(step, None), "a", ValueError),
        (lambda time: _native.EventLog.check_moment(0, time), float("nan"), ValueError),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_refusal_has_a_plain_type_and_keeps_its_mark_in_a_pickle(work, value, kind):
    refusal = attempt("my_tag", work, value)
    assert type(refusal) is kind
    assert is_refusal(pickle.loads(pickle.dumps(refusal)))


def test_a_failed_allocation_in_torch_is_no_refusal(tmp_path):
    """It is a plain RuntimeError out of C, so its innermost frame is ours."""
    huge = torch.sparse_coo_tensor([[0], [0]], [1.0], (2**30, 2**30), check_invariants=True)
    with EventStorage() as storage, pytest.raises(RuntimeError, match="allocate") as caught:
        storage.put_image("my_tag", huge)
    assert "my_tag" not in str(caught.value)
    assert "my_tag" in caught.value.__notes__[0]


@pytest.fixture
def monitor(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    torch.nn.init.constant_(model[0].weight, 2)
    torch.nn.init.zeros_(model[0].bias)
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def train(kind=torch.Tensor):
        model(torch.ones(1, 2).as_subclass(kind)).sum().backward()
        optimizer.step()
        monitor.on_batch_end(0, {"loss": 1.0})

    with Monitor(tmp_path, model, optimizer, distribution_interval=1) as monitor:
        monitor.train = train
        yield monitor


@pytest.mark.parametrize("kind", FOREIGN)
@pytest.mark.parametrize("earlier_calls", range(3), ids=["activations", "gradients", "weights"])
def test_a_monitor_passes_on_what_a_signal_handler_raises(
    monitor, monkeypatch, kind, earlier_calls
):
    error, measure, calls = kind("the cause"), _native.measure, itertools.count()

    def handler(*_):
        raise error

    def interrupted(jobs):
        if next(calls) == earlier_calls:
            signal.raise_signal(signal.SIGUSR1)
        return measure(jobs)

    monkeypatch.setattr(_native, "measure", interrupted)
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(kind) as caught:
            monitor.train()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert caught.value is error
    assert (error.args, error.__context__) == (("the cause",), None)


@pytest.mark.parametrize("kind", FOREIGN)
@pytest.mark.parametrize("tag", ["activations/0", "gradients/0.weight", "weights/0.weight"])
def test_a_monitor_names_the_tensor_that_the_core_failed_on(monitor, monkeypatch, kind, tag):
    error, measure, calls = kind("the cause"), _native.measure, itertools.count()
    earlier_calls = ["activations", "gradients", "weights"].index(tag.partition("/")[0])

    def failing(jobs):
        return [error] * len(jobs) if next(calls) == earlier_calls else measure(jobs)

    monkeypatch.setattr(_native, "measure", failing)
    with pytest.raises(kind) as caught:
        monitor.train()
    assert_unchanged(caught, error, tag)


def test_a_monitor_skips_only_refused_metrics(monitor, tmp_path):
    with pytest.warns(TallyboardWarning, match="'vector'.*skipped"):
        monitor.on_batch_end(0, {"vector": torch.ones(2), "loss": np.float32(1)})
    with pytest.raises(ValueError, match="the cause") as caught:
        monitor.on_batch_end(1, {"odd": Failing(error := ValueError("the cause"))})
    assert_unchanged(caught, error, "odd")


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.grad])
def test_activations_without_storage_are_skipped(tmp_path, transform):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    with Monitor(tmp_path, model, distribution_interval=1, skip=["batch_size"]) as monitor:
        transform(lambda x: model(x).sum())(torch.ones(3, 2)).sum().backward()
        with pytest.warns(TallyboardWarning, match="'activations'.*torch.func"):
            monitor.on_batch_end(0, {})


def test_a_module_level_monitor_ends_in_silence_after_jax(tmp_path):
    code = """if True:
        import jax, sys
        from tallyboard.training import Monitor
        monitor = Monitor(sys.argv[1])
        monitor.on_batch_end(3, {"loss": jax.numpy.ones(())}, train=False)
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert read_scalars(tmp_path / "validation", "loss") == [(3, 1)]
