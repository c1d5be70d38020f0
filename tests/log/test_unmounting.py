"""A mount that goes away during a run is an outage, and nothing is written to what it hid."""

import os

import numpy as np
import pytest

from tallyboard import SummaryWriter, TallyboardWarning

from support.retries import retried
from support.server import wait_for
from support.steps import log_steps, read_steps

GONE = "no longer mounted"


@pytest.mark.parametrize("kind", ["fuse.sshfs", "fuse.gcsfuse"])
def test_the_spool_waits_for_the_remount(mounts, unhurried, monkeypatch, eager, spools, kind):
    monkeypatch.setenv("TALLYBOARD_WRITES", "spooled")
    mount = mounts(kind=kind)
    with SummaryWriter(mount.path / "run") as writer:
        log_steps(writer, [0])
        writer.flush()
        old_root = os.open(mount.path, os.O_RDONLY)  # Keeps its device number from being reused.
        mount.unmount()
        with pytest.warns(TallyboardWarning, match=f"{GONE}.*will catch up"):  # noqa: PT031
            log_steps(writer, [1])
            writer.add_scalars("m", {"a": 1}, 1)
            writer.flush()
            assert wait_for(
                lambda: writer.file_writer.event_writer.log.directory.carrier.is_failing
            )
        with pytest.raises(OSError, match=GONE):
            writer.add_embedding(np.eye(2))
        with pytest.raises(OSError, match=f"{GONE}.*The data is in {spools}"):
            writer.close()
        assert not any(mount.path.iterdir())
        mount.mount()
        assert mount.path.stat().st_dev != os.fstat(old_root).st_dev
        os.close(old_root)
        log_steps(writer, [2])
    assert read_steps(mount.backing / "run") == [0, 1, 2]
    assert read_steps(mount.backing / "run" / "m_a", "m") == [1]
    assert not any(spools.iterdir())


@pytest.mark.filterwarnings("ignore:.*will catch up")
@pytest.mark.parametrize("file", ["open", "closed", "new"])
@retried
def test_direct_writing_moves_to_the_spool(mounts, eager, unhurried, file):
    mount = mounts("cached")
    with SummaryWriter(mount.path / "run") as writer:
        log_steps(writer, [0])
        writer.close() if file == "new" else writer.flush()
        if file == "open":
            log_steps(writer, [0], "reopening")
        mount.unmount()
        if file == "open":
            writer.add_text("t", "x" * 100_000)  # So long a record has the name looked up.
        else:
            with pytest.raises(OSError, match=GONE):
                log_steps(writer, [-1])
        log_steps(writer, [1, 2])
        writer.flush()
        assert not any(mount.path.iterdir())
        mount.mount()
    assert read_steps(mount.backing / "run") == [0, 1, 2]
