"""The rule for one writer's points, beside its definition and beside TensorBoard's readers."""

import random

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from tallyboard import SummaryWriter, reader

from support.commands import tallyboard
from support.records import marker, rows, scalar, write_run
from support.server import tensorboard, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:left out .* that a restart superseded")
TAGS = "abc"


def history(seed, markers, unmarked, repeats=False):
    """Training that restarts now and then. Each value is unique."""
    rng, events, step = random.Random(seed), [], 0
    for _ in range(rng.randrange(1, 6)):
        for _ in range(rng.randrange(2, 9)):
            tags = rng.choices(TAGS, k=3) if repeats else rng.sample(TAGS, 2 + unmarked)
            events += [scalar(tag, step, len(events) + i) for i, tag in enumerate(tags)]
            step += 1
        step = rng.randrange(-2, step - 1)
        if markers and (not unmarked or rng.random() < 0.5):
            events += [marker(step)] * 2
    return events


def curve(directory, tag, **options):
    return rows(reader.scalars(directory, tags=tag, **options), "step", "value")


def by_definition(events):
    kept, previous = [], {}
    for event in events:
        if not event.summary.value:
            kept = [point for point in kept if point[1] < event.step]
        for value in event.summary.value:
            if event.step < previous.get(value.tag, event.step):
                kept = [point for point in kept if point[0] != value.tag or point[1] < event.step]
            previous[value.tag] = event.step
            kept.append((value.tag, event.step, value.simple_value))
    return kept


def test_the_reader_and_rewrite_follow_the_stated_rule(tmp_path):
    histories = {f"{seed:03}": history(seed, True, True, repeats=True) for seed in range(100)}
    for run, events in histories.items():
        # An object store has one writer's log in pieces.
        for number, piece in enumerate([events[:7], events[7:]]):
            name = f"events.out.tfevents.0000000001.host.7.0a1b2c3d.{number:06}.0"
            write_run(tmp_path / "logs" / run, *piece, name=name)
    expected = [(run, *point) for run, all in histories.items() for point in by_definition(all)]
    names = "run", "tag", "step", "value"
    assert rows(reader.scalars(tmp_path / "logs"), *names) == expected
    assert tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy").status == 0
    assert rows(reader.scalars(tmp_path / "copy", superseded=True), *names) == expected
    logged = [v.simple_value for all in histories.values() for e in all for v in e.summary.value]
    assert rows(reader.scalars(tmp_path / "logs", superseded=True), "value") == logged
    assert len(logged) > len(expected)


@pytest.mark.parametrize("seed", range(10))
def test_markers_and_repeats_as_in_both_python_readers(tmp_path, seed):
    write_run(tmp_path, *history(seed, markers=True, unmarked=False, repeats=True))
    scripts = event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    server = plugin_event_accumulator.EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    for tag in scripts.Tags()["scalars"]:
        assert curve(tmp_path, tag) == [(e.step, e.value) for e in scripts.Scalars(tag)]
        served = [(e.step, e.tensor_proto.float_val[0]) for e in server.Tensors(tag)]
        assert curve(tmp_path, tag) == served


def test_steps_that_go_back_as_in_the_fast_reader(tmp_path):
    for seed in range(10):
        write_run(tmp_path / str(seed), *history(seed, markers=False, unmarked=True))
    write_run(tmp_path / "repeated", scalar("a", 0, 1), scalar("a", 0, 2))
    with tensorboard(tmp_path, load_fast=True) as board:
        for run in map(str, range(10)):
            ours = curve(tmp_path / run, "a")
            assert wait_for(lambda run=run: board.scalars("a", run), ours.__eq__, 20) == ours
        # The one difference.
        assert wait_for(lambda: board.scalars("a", "repeated"), [(0, 2)].__eq__) == [(0, 2)]
        assert curve(tmp_path / "repeated", "a") == [(0, 1), (0, 2)]


def test_purge_step_applies_to_every_kind_and_to_one_run(tmp_path):
    for run, purge, steps in [("a", None, range(5)), ("b", None, range(5)), ("a", 2, [3])]:
        with SummaryWriter(tmp_path / run, purge_step=purge) as writer:
            for step in steps:
                writer.add_text("note", str(step), step)
    expected = [*zip("aaa", "013", strict=True), *zip("bbbbb", "01234", strict=True)]
    assert rows(reader.texts(tmp_path), "run", "value") == expected


def test_the_tenth_file_of_one_second_comes_after_the_ninth(tmp_path):
    for number in (9, 10):
        write_run(tmp_path, scalar("a", number), name=f"events.out.tfevents.1.host.7.{number}")
    assert curve(tmp_path, "a") == [(9, 9), (10, 10)]
