"""A signal handler runs during a long reduction, and its exception ends it."""

import signal

import numpy as np
import pytest

from tallyboard import SummaryWriter, _native, histogram

from support.events import only_value
from support.processes import isolated

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")


def overlapping(rows, columns=1 << 20, dtype="float32"):
    """An array that takes long to read and little memory: each row starts one element later."""
    memory = np.random.default_rng(0).normal(size=rows + columns).astype(dtype)
    return np.lib.stride_tricks.sliding_window_view(memory, columns)[:rows]


# Each would take longer than an isolated test is given.
CALLS = {
    "one array": lambda writer: writer.add_histogram("x", overlapping(1 << 20)),
    "patterns": lambda writer: writer.add_histogram("x", overlapping(1 << 20, dtype="int8")),
    "a named rule": lambda writer: writer.add_histogram("x", overlapping(1 << 20), bins="fd"),
    "many arrays": lambda writer: writer.add_histograms(
        dict.fromkeys(map(str, range(100_000)), overlapping(8))
    ),
}


@isolated
@pytest.mark.parametrize("threads", [1, 3])
def test_the_handlers_exception_reaches_the_caller(tmp_path, threads):
    _native.configure(_native.runtime()[0], threads)
    writer = SummaryWriter(tmp_path)
    for call in CALLS.values():
        for error in (KeyboardInterrupt(), ValueError("from the handler")):

            def handler(_, frame, error=error):
                # Only a native call is of interest, not the Python code before it.
                if frame.f_code.co_name in ("histogram", "_start", "extent"):
                    raise error
                signal.setitimer(signal.ITIMER_REAL, 0.2)

            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(type(error)) as caught:
                call(writer)
            assert caught.value is error
            assert error.args in ((), ("from the handler",))
    writer.add_histogram("after", np.arange(3_000_000))
    assert only_value(tmp_path).histo.num == 3_000_000


@isolated
def test_a_handler_that_returns_may_reduce_too_and_changes_nothing():
    values, seen = overlapping(500), []
    expected = histogram(values)

    def handler(_, frame):
        if frame.f_code.co_name == "histogram":
            seen.append(histogram(values[0]).num)
        # Set only now, so that a handler that is held up is not interrupted by the next.
        signal.setitimer(signal.ITIMER_REAL, 0.02)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    try:
        while not seen:  # A quick machine may finish before the timer.
            assert histogram(values) == expected
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    assert set(seen) == {1 << 20}
