"""`flush` waits for the destination, within a share of the writer's time."""

import functools
import os
import signal
import threading
from types import SimpleNamespace

import pytest

from tallyboard import SummaryWriter, TallyboardWarning
from tallyboard._log.spooling import waiting

from support.events import read_scalars
from support.processes import run
from support.steps import log_steps
from support.stores import CountingStore, download


def test_the_events_are_in_the_store_when_flush_returns(store, unhurried):
    with SummaryWriter(store.url) as writer:
        for step in range(5):
            log_steps(writer, [step])
            writer.flush()
            assert store.steps() == list(range(step + 1))


@pytest.mark.parametrize("latency", [0.005, 0.2, 2, 1000])
@pytest.mark.parametrize("step_seconds", [0.001, 0.5])
def test_flushing_at_every_step_costs_under_a_twentieth(monkeypatch, latency, step_seconds):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(waiting, "is_handling_a_signal", lambda: False)
    budget, waits = waiting.WaitingBudget(), []
    while clock.now < 200:
        clock.now += step_seconds
        if patience := budget.patience(is_failing=False):
            waits.append(min(latency, patience))
            clock.now += waits[-1]
            budget.spend(waits[-1])
    assert len(waits) > 1
    assert sum(waits) < clock.now / 20


def test_flush_does_not_wait_in_an_outage(store, unhurried):
    with SummaryWriter(store.url) as writer:
        store.down = True
        with pytest.warns(TallyboardWarning, match="will catch up"):
            writer.flush()
        # A flush that waited now would wait for this test's own thread.
        answer = threading.Event()
        store.before_put, store.down = lambda name: answer.wait(), False
        for step in range(100):
            log_steps(writer, [step])
            writer.flush()
        assert store.steps() == []
        answer.set()
    assert store.steps() == list(range(100))


class Handlers:
    def method(self, *_):
        self.writer.flush()
        os._exit(0)

    __call__ = method

    def restoring(self, signum, frame):
        signal.signal(signum, signal.SIG_DFL)
        self.writer.flush()
        os._exit(0)


def preempted(url, mirror, style):
    if mirror:
        CountingStore(mirror)
    waiting.FIRST_CREDIT = -100  # As after a loop that has flushed at every step.
    handlers = Handlers()
    handler = {"object": handlers, "partial": functools.partial(handlers.method, 1)}.get(style)
    signal.signal(signal.SIGTERM, handler or getattr(handlers, style))
    handlers.writer = SummaryWriter(url)
    log_steps(handlers.writer, range(50))
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("style", ["method", "object", "partial", "restoring"])
def test_a_flush_in_a_signal_handler_always_waits(store, style):
    run(preempted, store.url, store.mirror, style)
    assert store.steps() == list(range(50))


def test_the_same_on_s3(s3_url, tmp_path):
    run(preempted, s3_url, None, "method")
    assert len(read_scalars(download(s3_url, tmp_path / "copy"), "x")) == 50
