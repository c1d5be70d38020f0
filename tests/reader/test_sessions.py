"""Which of a run's writers are restarts of others: in the reader, and alike in each command."""

import csv
import io
import random
import re
import shutil
from typing import NamedTuple

import pytest

from tallyboard import SummaryWriter, reader

from support.commands import tallyboard
from support.records import framed, header, marker, rows, scalar, with_warnings

EPOCH = 1_700_000_000


def write(directory, name, start, steps, *, every=1.0, purge=None):
    """A writer that begins at `start`. A point's value is the name's number and the step."""
    events = [header(EPOCH + start), *[marker(purge, EPOCH + start)] * 2 * (purge is not None)]
    for place, step in enumerate(steps, 1):
        events.append(scalar("x", step, name * 10_000 + step, EPOCH + start + place * every))
    directory.mkdir(parents=True, exist_ok=True)
    (path := directory / f"events.out.tfevents.{EPOCH + name}.host").write_bytes(framed(*events))
    return path


def points(name, steps):
    return [name * 10_000 + step for step in steps]


def values_everywhere(logs, superseded):
    """The values that the reader gives. Each command must agree, and state the same count."""
    columns, warnings = with_warnings(reader.scalars, logs)
    values, copy = rows(columns, "value"), logs.with_name("copy")
    assert len(reader.scalars(logs, superseded=True)["value"]) == len(values) + superseded
    done = {
        "export": tallyboard("export", logs, "-"),
        "rewrite": tallyboard("rewrite", logs, copy),
        "ls": tallyboard("ls", logs),
        "check": tallyboard("check", logs),
    }
    for text in ["".join(warnings), *(each.out + each.err for each in done.values())]:
        stated = re.findall(r"([\d,]+) points? that a restart superseded", " ".join(text.split()))
        assert stated == [f"{superseded:,}"] * (superseded > 0), text
        assert not superseded or "superseded=True" in text or "--superseded" in text
    assert {each.status for each in done.values()} == {0}
    assert [float(r["value"]) for r in csv.DictReader(io.StringIO(done["export"].out))] == values
    listed = re.findall(r"scalars +([\d,]+)", done["ls"].out)
    assert sum(int(count.replace(",", "")) for count in listed) == len(values) + superseded
    assert rows(reader.scalars(copy), "value") == values
    shutil.rmtree(copy)
    assert tallyboard("rewrite", logs, copy, "--superseded").status == 0
    assert len(reader.scalars(copy, superseded=True)["value"]) == len(values) + superseded
    return values


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


def test_workers_are_merged_by_wall_time(logs):
    write(logs, 1, 0, range(0, 1000, 2))
    write(logs, 2, 0.5, range(1, 1000, 2))
    assert [value % 10_000 for value in values_everywhere(logs, 0)] == list(range(1000))


@pytest.mark.parametrize("purge", [None, 0, 1])
@pytest.mark.parametrize("count", [3, 1000])
def test_ranks_that_log_the_same_steps_keep_all(logs, count, purge):
    write(logs, 1, 0, range(1, 1001), purge=purge)
    write(logs, 2, 20.5, range(1, count + 1), purge=purge)
    expected = points(1, range(1, 1001)) + points(2, range(1, count + 1))
    assert sorted(values_everywhere(logs, 0)) == expected
    assert sorted(rows(reader.scalars(logs.with_name("copy")), "value")) == expected


def test_short_ranks_are_no_restarts_of_each_other_while_a_third_runs(logs):
    for name, start, count in [(1, 0, 100), (2, 1, 3), (3, 10, 3)]:
        write(logs, name, start, range(count))
    assert len(values_everywhere(logs, 0)) == 106


def test_a_writer_of_other_tags_hides_no_restart(logs):
    write(logs, 1, 0, range(10))
    write(logs, 2, 20, range(5, 15))
    (logs / "tfevents.monitor").write_bytes(framed(header(1), scalar("y", 0, -1, 2 * EPOCH)))
    assert values_everywhere(logs, 5) == [*points(1, range(5)), *points(2, range(5, 15)), -1]


def test_real_writers_that_take_turns(logs):
    with SummaryWriter(logs) as first, SummaryWriter(logs) as second:
        for writer, count in [(first, 100), (second, 3)]:
            for step in range(count):
                writer.add_scalar("x", step, step)
    assert values_everywhere(logs, 0) == [*range(100), *range(3)]


@pytest.mark.parametrize("name", ["{} (1)", "{}.bak", "Copy of {}"])
@pytest.mark.parametrize("share", [0.002, 0.1, 1])
def test_a_copy_adds_and_hides_nothing(logs, name, share):
    data = (path := write(logs, 1, 0, range(1000))).read_bytes()
    path.with_name(name.format(path.name)).write_bytes(data[: int(share * len(data))])
    assert values_everywhere(logs, 0) == points(1, range(1000))


def test_files_that_only_start_and_end_alike_are_both_read(logs):
    data = (path := write(logs, 1, 0, range(1000))).read_bytes()
    middle = framed(scalar("x", 500, 10_500, EPOCH + 501))
    other = data.replace(middle, framed(scalar("x", 500, -1, EPOCH + 501)))
    path.with_name(f"{path.name}.2").write_bytes(other)
    assert {-1, 10_500} <= set(values_everywhere(logs, 0))


@pytest.mark.parametrize("name", ["Copy of {}", "a.tfevents", "tfevents.9"])
@pytest.mark.parametrize("renamed", [0, 1])
def test_a_rename_hides_nothing(logs, renamed, name):
    paths = write(logs, 1, 0, range(50), purge=0), write(logs, 2, 100, range(50, 100), purge=50)
    paths[renamed].rename(logs / name.format(paths[renamed].name))
    assert values_everywhere(logs, 0) == points(1, range(50)) + points(2, range(50, 100))


def test_rewrite_joins_runs_that_are_given_newest_first(tmp_path):
    write(tmp_path / "old", 1, 0, range(70), purge=0)
    write(tmp_path / "new", 2, 100, range(50, 100))
    shutil.copytree(tmp_path / "old", tmp_path / "backup")
    sources = [tmp_path / name for name in ("new", "old", "backup")]
    assert tallyboard("rewrite", *sources, tmp_path / "logs").status == 0
    expected = points(1, range(50)) + points(2, range(50, 100))
    assert values_everywhere(tmp_path / "logs", 0) == expected


def test_nothing_in_a_file_supersedes_a_later_wall_time(logs):
    later = [scalar("x", step, time=100 + step) for step in range(5, 10)]
    earlier = [scalar("x", step, time=10 + place) for place, step in enumerate([0, 1, 2, 1])]
    logs.mkdir()
    (logs / "tfevents").write_bytes(framed(*later, marker(0, 9), *earlier))
    assert values_everywhere(logs, 2) == [5, 6, 7, 8, 9, 0, 1]


@pytest.mark.parametrize(
    ("steps", "kept"), [([*range(1, 1001), 0], [0]), ([*range(10)] * 3, range(10))]
)
def test_steps_that_start_again_come_with_a_warning(logs, steps, kept):
    write(logs, 1, 0, steps)
    assert values_everywhere(logs, len(steps) - len(kept)) == points(1, kept)
    [warning] = with_warnings(reader.scalars, logs)[1]
    assert f"{len(steps) - len(kept):,} of 'x' in run '.'" in warning


def test_a_repeat_in_a_later_file_supersedes(logs):
    write(logs, 1, 0, range(10))
    write(logs, 2, 100, [9, 9, 10])
    expected = points(1, range(9)) + points(2, [9, 9, 10])
    assert values_everywhere(logs, 1) == expected
    assert rows(with_warnings(reader.scalars, logs.with_name("copy"))[0], "value") == expected


def test_an_old_file_that_sorts_last_does_not_hide_the_resumed_run(logs):
    write(logs, 2, 0, range(100))
    write(logs, 1, 102, range(1000))
    assert values_everywhere(logs, 100) == points(1, range(1000))


@pytest.mark.parametrize(
    ("behind", "purged"),
    [(0, range(500, 700)), (5.5, range(500, 694)), (100, []), (5000, [])],
)
def test_a_resumed_job_whose_clock_is_behind(logs, behind, purged):
    write(logs, 1, 0, range(700), purge=0)
    write(logs, 2, 700 - behind, range(500, 1000), purge=500)
    old = [step for step in range(700) if step not in purged]
    expected = points(1, old) + points(2, range(500, 1000))
    assert sorted(values_everywhere(logs, len(purged))) == expected


@pytest.mark.parametrize("purges", [False, True])
def test_resumed_jobs_whose_names_have_the_wrong_clock_too(logs, purges):
    jobs = [(3, 9000, range(700)), (1, 0, range(500, 1000)), (2, 600, range(1000, 1100))]
    for name, start, steps in jobs:
        write(logs, name, start, steps, purge=steps[0] if purges else None)
    expected = [value for name, _, steps in jobs for value in points(name, steps)]
    assert sorted(values_everywhere(logs, 0)) == sorted(expected)


class Point(NamedTuple):
    tag: str
    step: int
    value: int


def simulate(directory, rng, serial, is_skewed):
    """Writes a run of several jobs. Returns all its points, and those that no job did again."""
    logged, alive, now, checkpoint, files = [], [], EPOCH, 0, []
    for _ in range(rng.randint(1, 4)):
        workers, length = rng.randint(1, 3), rng.randint(8, 20)
        purges, takes_turns = rng.random() < 0.5, rng.random() < 0.5
        skew = rng.choice([0, -3, -15, -5000, 15, 5000]) * is_skewed
        of_job = []
        for worker in range(workers):
            steps = range(checkpoint, checkpoint + (3 if worker and rng.random() < 0.3 else length))
            clock = now + skew + rng.uniform(0, 0.9)
            events = [header(clock), *[marker(checkpoint, clock)] * 2 * purges]
            for step in steps[worker::workers] if takes_turns else steps:
                for tag in ["loss", "rare"] if step % 3 == 0 else ["loss"]:
                    of_job.append(point := Point(tag, step, next(serial)))
                    events.append(scalar(*point, time=clock + 1 + step - checkpoint))
            files.append(events)
        redone = {tag: min(p.step for p in of_job if p.tag == tag) for tag, _, _ in of_job}
        alive = [p for p in alive if p.step < (checkpoint if purges else redone.get(p.tag, 999))]
        logged, alive = logged + of_job, alive + of_job
        # With honest clocks, a job may also go back behind the checkpoint of the one before.
        checkpoint = rng.randint(checkpoint + 3 if is_skewed else 0, checkpoint + length)
        now += length + rng.uniform(3, 10)
    store(directory, files, rng)
    return logged, alive


def store(directory, files, rng):
    """As people keep files: whole, in an object store's pieces, renamed, copied and cut short."""
    directory.mkdir(parents=True)
    for number, events in enumerate(files):
        name, fate = f"events.out.tfevents.{EPOCH + number}.host.7", rng.randrange(4)
        if fate == 0:
            cut = rng.randrange(1, len(events))
            (directory / f"{name}.0a1b2c3d.000000.0").write_bytes(framed(*events[:cut]))
            (directory / f"{name}.0a1b2c3d.000001.0").write_bytes(framed(events[0], *events[cut:]))
            continue
        (directory / f"{'Copy of ' * (fate == 1)}{name}").write_bytes(data := framed(*events))
        if fate == 2:
            copy = directory / rng.choice(["{} (1)", "{}.bak", "Copy of {}"]).format(name)
            copy.write_bytes(data[: rng.choice([len(data), rng.randrange(len(data))])])


@pytest.mark.parametrize("is_skewed", [False, True], ids=["honest clocks", "skewed clocks"])
def test_simulated_workers_restarts_copies_and_renames(logs, is_skewed):
    serial = iter(range(1 << 24))
    runs = [simulate(logs / f"{n:03}", random.Random(n), serial, is_skewed) for n in range(100)]
    logged, alive = ({point.value for run in runs for point in run[part]} for part in range(2))
    everything = rows(reader.scalars(logs, superseded=True), "value")
    assert sorted(everything) == sorted(logged)
    found = rows(with_warnings(reader.scalars, logs)[0], "value")
    assert values_everywhere(logs, len(logged) - len(found)) == found
    assert len(set(found)) == len(found) < len(logged)
    # A wrong clock may hide a restart, but never a point.
    assert set(found) >= alive if is_skewed else set(found) == alive
    again = rows(with_warnings(reader.scalars, logs.with_name("copy"))[0], "value")
    assert sorted(again) == sorted(found)
