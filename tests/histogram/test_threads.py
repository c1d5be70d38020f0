"""Kept threads and torch's OpenMP team: same results, no hang after a fork, nothing left behind."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pytest

from tallyboard import _native, histc, histogram

from support.processes import finish, fork, isolated, isolated_with, join, python, started
from support.scarcity import memory_cap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
needs_two_cores = pytest.mark.skipif(
    sys.platform == "linux" and len(os.sched_getaffinity(0)) < 2, reason="no worker can spin"
)

VALUES = np.random.default_rng(0).standard_normal(300_001, np.float32)


def use_threads(count):
    _native.configure(_native.runtime()[0], count)


def results(values=VALUES):
    return histogram(values), histc(values, 128)


@cache
def expected():
    """Found on one thread. Later calls have three."""
    use_threads(1)
    found = results()
    use_threads(3)
    return found


def check(times=3):
    for _ in range(times):
        assert expected() == results()


def kept_threads():
    def name(thread):
        try:
            return Path(f"/proc/self/task/{thread.id}/comm").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return None

    return [thread for thread in psutil.Process().threads() if name(thread) == "tallyboard\n"]


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


@isolated
def test_threads_are_kept_and_end_when_idle():
    check(20)
    wait_until(lambda: check(1) or len(kept_threads()) == 2)
    wait_until(lambda: not kept_threads())
    check()


def test_one_thread_starts_none_and_kept_ones_do_not_hold_up_the_exit():
    program = (
        "import numpy, os, tallyboard; count = lambda: len(os.listdir('/proc/self/task'));"
        "before = count(); tallyboard.histogram(numpy.ones(1 << 20)); print(count() - before)"
    )
    for threads in (1, 4):
        process = python("-c", program, env={**os.environ, "TALLYBOARD_THREADS": str(threads)})
        assert (process.returncode, process.stdout) == (0, f"{threads - 1}\n")


@isolated
def test_several_python_threads_at_once():
    long = np.tile(VALUES, 4)  # Long enough to release the GIL.
    check()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(results, [long] * 24)) == [results(long)] * 24


@isolated
def test_a_fork_while_another_thread_reduces():
    def in_child():
        check()
        wait_until(lambda: check(1) or kept_threads())

    check()
    long, is_over = np.tile(VALUES, 20), threading.Event()
    thread = threading.Thread(target=lambda: all(results(long) for _ in iter(is_over.is_set, True)))
    thread.start()
    for child in [fork(in_child) for _ in range(10)]:
        join(child)
    is_over.set()
    thread.join()


def fork_in_a_signal_handler(before=lambda: None):
    """Parent and child both finish the reduction that the handler has interrupted."""
    children, rows = [], 64

    def handler(_, frame):
        if frame.f_code.co_name == "histogram" and not children:
            children.append(os.fork())

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    # A native call looks for signals after a tenth of a second, so this one must last longer.
    seconds = 0
    while seconds < 0.3:
        for child in children:
            join(child)
        children.clear()
        rows *= 2
        long = np.lib.stride_tricks.sliding_window_view(VALUES, 200_000)[:rows]
        before()
        started = time.perf_counter()
        counted = sum(histogram(long).bucket_counts)
        seconds = time.perf_counter() - started
        if children == [0]:
            os._exit(counted != long.size)
        assert counted == long.size
    signal.setitimer(signal.ITIMER_REAL, 0)
    join(*children)


@isolated
def test_a_fork_in_the_middle_of_the_callers_own_reduction():
    check()
    fork_in_a_signal_handler()


@isolated_with("torch")
def test_flushing_subnormals_holds_for_every_thread():
    import torch

    check()
    tiny = np.tile(VALUES, 8) * np.float32(1e-40)
    usual = results(tiny)
    torch.set_flush_denormal(True)
    flushed = [results(tiny) for _ in range(5)]
    use_threads(1)
    assert flushed == [results(tiny)] * 5
    assert flushed[0] != usual


def operate():
    """Leaves torch's workers spinning."""
    sys.modules["torch"].ones(1 << 17).sin_()


@contextmanager
def others_on_another_core():
    """On a busy machine they could otherwise share this thread's core for a long time."""

    def place(own, others):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, others)
        os.sched_setaffinity(0, own)

    cores = sorted(os.sched_getaffinity(0))
    place(cores[:1], cores[1:2])
    yield
    place(cores, cores)


def borrow_the_team():
    """Whether a worker is on a core at the right moment is up to the system, so this goes on."""
    before = _native.times_borrowed()
    operate()
    with others_on_another_core():
        while _native.times_borrowed() == before:
            operate()
            check(1)


def check_without_the_team():
    """A thread that is always running could be taken for a worker."""
    before, is_over = _native.times_borrowed(), threading.Event()
    busy = threading.Thread(target=lambda: all(np.sort(VALUES)[0] for _ in iter(is_over.is_set, 1)))
    busy.start()
    with others_on_another_core():
        check(150)
    is_over.set()
    busy.join()
    assert _native.times_borrowed() == before


def with_torch():
    """One process for all of this, since it must not be forked and torch is slow to import."""
    import torch

    torch.set_num_threads(2)
    check_without_the_team()
    join(fork(operate))  # This would hang if a team had been left behind.

    def train():
        torch.set_num_threads(2)
        weights = torch.ones(1 << 17, requires_grad=True)
        weights.register_hook(lambda _: borrow_the_team())
        weights.sin().sum().backward()

    # The other thread goes first, since two teams on two cores would hardly spin.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train).result()
    train()
    join(fork(check_without_the_team))
    fork_in_a_signal_handler(before=operate)

    class Reducing(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return results() == expected()

    loader = torch.utils.data.DataLoader(Reducing(), sampler=range(6), num_workers=2)
    assert list(loader) == [True] * 6

    for count in (5, 1, 3, 2):
        torch.set_num_threads(count)
        for before in (lambda: None, operate, operate):
            before()
            check()
        assert torch.get_num_threads() == count
    borrow_the_team()

    torch.set_num_threads(16)
    with memory_cap(8 << 20):
        check(150)


@pytest.mark.slow
@needs_two_cores
def test_torchs_team(monkeypatch):
    # Only workers that spin are borrowed. In the other tests they go to sleep at once.
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    with started(with_torch) as process:
        finish(process)


@pytest.mark.slow
def test_a_child_that_first_imports_tallyboard_after_the_fork():
    program = """
import os, threading, numpy, torch
torch.set_num_threads(2)
torch.ones(1 << 20).sin_()
if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
import tallyboard
values = numpy.random.default_rng(0).random(1 << 20)
threading.Thread(target=lambda: all(numpy.sort(values)[-1] for _ in iter(int, 1))).start()
print({tallyboard.histogram(values).num for _ in range(100)}, flush=True)
os._exit(0)
"""
    process = python("-c", program, env={**os.environ, "TALLYBOARD_THREADS": "2"}, timeout=200)
    assert process.stdout == "{1048576}\n", process.stderr


def test_no_openmp_library_is_loaded():
    program = (
        "import numpy, tallyboard; tallyboard.histogram(numpy.ones(1 << 20));"
        "print(open('/proc/self/maps').read().count('libgomp'))"
    )
    assert python("-c", program, env={**os.environ, "TALLYBOARD_THREADS": "2"}).stdout == "0\n"
