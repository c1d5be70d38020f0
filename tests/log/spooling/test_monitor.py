"""A Monitor on slow storage."""

from pathlib import Path

import pytest

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor

from support.events import event_files, read_scalars
from support.server import wait_for


def test_a_first_evaluation_in_an_outage_is_kept(store, unhurried, eager):
    with Monitor(store.url) as monitor:
        monitor.on_batch_end(0, {"x": 1.0})
        with pytest.warns(TallyboardWarning, match="will catch up"):  # noqa: PT031
            store.down = True
            monitor.on_batch_end(0, {"x": 2.0}, train=False)
            monitor.on_batch_end(1, {"x": 1.0})
            monitor.flush()
        store.down = False
        assert wait_for(lambda: store.steps(below="validation") == [0] or monitor.flush())


def test_an_unusable_store_is_an_error_when_the_monitor_is_made(store):
    store.down = True
    with pytest.raises(OSError, match="cannot list"):
        Monitor(store.url)


def test_every_file_on_a_slow_mount_is_handed_over_once_and_complete(mounts):
    mount, copies = mounts(delay=0.002), {}

    def upload(path):
        assert path not in copies
        copies[path] = Path(path).read_bytes()

    options = {"summary_interval": 1, "file_interval": 10, "skip": ["speed", "memory"]}
    for start in (0, 20):
        with Monitor(mount.path, on_file_finished=upload, **options) as monitor:
            for step in range(start, start + 20):
                monitor.on_batch_end(step, {"x": 1.0})
    files = event_files(mount.path / "train")
    assert copies == {str(path): path.read_bytes() for path in files}
    assert [step for step, _ in read_scalars(mount.backing / "train", "x")] == list(range(40))
