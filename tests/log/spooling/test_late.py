"""A spool that is sent after another node has resumed the run goes before that node's files."""

import re
import signal
import time

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event

from tallyboard import RecordWriter, SummaryWriter, TallyboardWarning, reader
from tallyboard._log.spooling import carrier

from support.events import event_files
from support.processes import run
from support.steps import log_steps, read_steps
from support.stores import CountingStore


@pytest.fixture(params=["store", "mount"])
def place(request, store, monkeypatch):
    """A log directory whose files end up in `store.mirror`."""
    store.takes_late_files = True
    store.mirror.mkdir()
    monkeypatch.setenv("TALLYBOARD_WRITES", "spooled")
    return store.url if request.param == "store" else str(store.mirror)


def killed(place, mirror, steps, while_sending=False):
    store = CountingStore(mirror)
    carrier.SHORTEST_PAUSE = carrier.PROMPT_SECONDS = 1000
    writer = SummaryWriter(place)
    log_steps(writer, steps)
    writer.add_scalars("m", {"a": 0}, 0)
    if while_sending:
        store.before_put = lambda name: signal.raise_signal(signal.SIGKILL)
        writer.close()
    signal.raise_signal(signal.SIGKILL)


def kill(place, store, steps, **options):
    run(killed, place, store.mirror, steps, status=-signal.SIGKILL, **options)


def elsewhere(spools, work, *arguments):
    """Runs `work` as another node would, with spools of its own."""
    with pytest.MonkeyPatch.context() as node:
        node.setenv("TALLYBOARD_SPOOL", str(spools / "another node"))
        work(*arguments)


def resume(place, steps):
    with SummaryWriter(place) as writer:
        log_steps(writer, steps)
        writer.add_scalars("m", {"a": 1}, 1)


def earlier_run(directory, seconds_ahead):
    """A file that was begun a minute ago, and whose name has a later time."""
    path = directory / f"events.out.tfevents.{int(time.time()) + seconds_ahead}.zeta.1.0"
    events = [
        {"file_version": "brain.Event:2"},
        {"summary": {"value": [{"tag": "x", "simple_value": 0}]}},
    ]
    with path.open("wb") as file:
        for fields in events:
            RecordWriter(file).write(
                Event(wall_time=time.time() - 60, **fields).SerializeToString()
            )


@pytest.mark.filterwarnings("ignore:.*superseded")
def test_the_resumed_run_is_not_hidden(place, store, spools):
    kill(place, store, range(100))
    elsewhere(spools, resume, place, range(1000))
    SummaryWriter(place).close()
    assert read_steps(store.mirror) == [*range(100), *range(1000)]
    assert read_steps(store.mirror / "m_a", "m") == [0, 1]
    assert len(reader.scalars(store.mirror, tags="x")["step"]) == 1000


@pytest.mark.parametrize("seconds_ahead", [-60, 0, 3600])
def test_it_goes_between_the_earlier_run_and_the_later(place, store, spools, seconds_ahead):
    earlier_run(store.mirror, seconds_ahead)
    kill(place, store, [1, 2])
    elsewhere(spools, resume, place, [3])
    SummaryWriter(place).close()
    assert read_steps(store.mirror) == [0, 1, 2, 3]
    assert list(reader.scalars(store.mirror, tags="x")["step"]) == [0, 1, 2, 3]


@pytest.mark.parametrize("first", ["older", "newer"])
def test_two_late_spools_go_in_the_order_of_their_jobs(place, store, spools, tmp_path, first):
    earlier_run(store.mirror, 3600)
    for node, steps in (("older", [1]), ("newer", [2])):
        elsewhere(tmp_path / node, kill, place, store, steps)
    resume(place, [3])
    for node in sorted(["older", "newer"], key=first.__ne__):
        elsewhere(tmp_path / node, lambda: SummaryWriter(place).close())
    assert read_steps(store.mirror) == [0, 1, 2, 3]


def test_a_file_that_was_named_but_not_sent_is_named_again(store, spools, monkeypatch):
    store.takes_late_files = True
    store.mirror.mkdir()
    earlier_run(store.mirror, 3600)
    kill(store.url, store, [1], while_sending=True)
    monkeypatch.setattr("socket.gethostname", lambda: "!")  # It sorts first within a second.
    elsewhere(spools, resume, store.url, [2])
    SummaryWriter(store.url).close()
    assert read_steps(store.mirror) == [0, 1, 2]


@pytest.fixture
def stranded(store, monkeypatch):
    """A writer whose events and embedding are still in its spool after `close`."""
    monkeypatch.setattr(carrier, "SHORTEST_PAUSE", 1000)
    monkeypatch.setattr(carrier, "LONGEST_RETRY", 1000)
    store.takes_late_files = True
    writer = SummaryWriter(store.url)
    writer.add_embedding(np.eye(2), global_step=0)
    log_steps(writer, [0, 1])
    store.down = True
    with pytest.raises(OSError, match="did not reach"):
        writer.close()
    store.down = False
    yield writer
    writer.close()


def test_a_second_close_is_late_too(stranded, store, spools):
    elsewhere(spools, resume, store.url, [2])
    stranded.close()
    assert read_steps(store.mirror) == [0, 1, 2]


def test_the_resumed_runs_embeddings_stay_listed(stranded, store, spools):
    def resume_with_an_embedding():
        with SummaryWriter(store.url) as writer:
            writer.add_embedding(np.eye(2), global_step=1)

    elsewhere(spools, resume_with_an_embedding)
    stranded.close()
    index = (store.mirror / "projector_config.pbtxt").read_text()
    assert re.findall(r'tensor_name: "(.*)"', index) == ["default:00000", "default:00001"]


def test_damage_in_a_spool_is_reported_with_its_size(store, spools):
    kill(store.url, store, [0, 1])
    [spool] = spools.iterdir()
    with event_files(spool / "events")[0].open("ab") as file:
        file.write(bytes(4096))
    with pytest.warns(TallyboardWarning, match="4096 bytes of events for counting://run"):
        SummaryWriter(store.url).close()
    assert store.steps() == [0, 1]
