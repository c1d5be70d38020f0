"""Turns pytest-benchmark's timings into a table of ratios."""

import time
from collections import defaultdict

import pytest

from harness.scale import scaled
from harness.writers import OURS, machine

SECONDS_A_CONTENDER, FEWEST_ROUNDS, MOST_ROUNDS = 1.5, 3, 51

# For each race, the median seconds of each contender.
_seconds = defaultdict(dict)
_rows = []
_notes = []


@pytest.fixture
def measure(benchmark):
    """Times `work`, which makes `calls` calls, as one contender of a race."""

    def measure(race, contender, work, calls=1, setup=None):
        benchmark.group = race
        started = time.perf_counter()
        work()  # Warms up, and shows how many rounds there is time for.
        rounds = int(SECONDS_A_CONTENDER / (time.perf_counter() - started))
        rounds = min(max(rounds, FEWEST_ROUNDS), MOST_ROUNDS)
        benchmark.pedantic(work, setup=setup, rounds=scaled(rounds, 1))
        _seconds[race][contender] = benchmark.stats["median"] / calls

    return measure


@pytest.fixture
def row():
    """Asks for a row that sets one of our contenders beside its race's fastest peer."""

    return lambda race, contender: _rows.append((race, contender))


@pytest.fixture
def note():
    """Adds a line below the table. A function is given all timings and returns lines."""
    return _notes.append


def duration(seconds):
    unit, scale = ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.line
    terminalreporter.section("ratios of medians")
    write(machine() + "\n")
    write("| Work | tallyboard | Fastest peer | Ratio |\n|---|---|---|---|")
    for race, contender in _rows:
        peers = {name: s for name, s in _seconds[race].items() if not name.startswith(OURS)}
        if not peers:
            continue
        peer, ours = min(peers, key=peers.get), _seconds[race][contender]
        ratio = peers[peer] / ours
        work = race + contender.removeprefix(OURS)
        theirs = f"{duration(peers[peer])} ({peer})"
        write(f"| {work} | {duration(ours)} | {theirs} | {ratio:.1f}x |")
    for note in _notes:
        write("\n".join(["", *note(_seconds)]) if callable(note) else note)
