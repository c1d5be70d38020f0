"""gcsfs against a server on loopback: limited keys, the limit on writes, and forks."""

import itertools
import os

import pytest

from tallyboard import SummaryWriter
from tallyboard._log.spooling import store, waiting

from support.google_store import google_store
from support.processes import fork, join, run
from support.steps import log_steps, read_steps

pytestmark = pytest.mark.slow

URL = "gs://bucket/team/run"


@pytest.fixture
def google(tmp_path, monkeypatch):
    with google_store(tmp_path / "store", monkeypatch) as running:
        yield running


def flush_three_steps(rewrite_seconds=None):
    waiting.FIRST_CREDIT = 20
    if rewrite_seconds is not None:
        store.BUCKET_REWRITE_SECONDS = rewrite_seconds
    with SummaryWriter(URL) as writer:
        for step in range(3):
            log_steps(writer, [step])
            writer.flush()


@pytest.mark.parametrize("denied", [{"bucket"}, {"bucket", "list", "read", "replace"}], ids=len)
def test_keys_that_can_write_objects_are_enough(google, denied):
    google.denied |= denied
    run(flush_three_steps, 0)
    assert read_steps(google.mirror / "team/run") == [0, 1, 2]


def refused():
    with pytest.raises(PermissionError, match=f"cannot write to {URL}"):
        SummaryWriter(URL)


def test_keys_that_can_do_nothing_are_an_error(google):
    google.denied |= {"bucket", "list", "read", "create"}
    run(refused)


def test_an_object_is_written_once_a_second_at_most(google):
    run(flush_three_steps)
    names, times = zip(*google.writes, strict=True)
    assert (len(names), len(set(names))) == (3, 1)
    assert all(later - earlier >= 1 for earlier, later in itertools.pairwise(times))


def forks_after_gcsfs():
    import gcsfs

    store.BUCKET_REWRITE_SECONDS = 0
    writer = SummaryWriter(URL)

    def child(step):
        # Stands for the crash in gRPC, which only Google's own service causes.
        gcsfs.core.GCSFileSystem._call = lambda *args, **kwargs: os.abort()
        with writer:
            log_steps(writer, [step])

    join(fork(child, 0))
    writer.close()
    join(fork(child, 1))
    os._exit(0)


def test_a_forked_child_never_calls_gcsfs_with_or_without_its_parent(google):
    run(forks_after_gcsfs)
    assert read_steps(google.mirror / "team/run") == [0, 1]
