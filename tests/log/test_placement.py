"""Which mounts are taken for buckets."""

import pytest

from tallyboard import SummaryWriter
from tallyboard._log import placement

from support.steps import log_steps, read_steps


@pytest.mark.parametrize(
    ("kind", "source", "is_bucket"),
    [
        ("fuse", "my-logs", True),  # gcsfuse on GKE.
        ("fuse", "ceph-backups", True),
        ("fuse", "mountpoint-s3", True),
        ("fuse.gcsfuse", "my-logs", True),
        ("fuse.unheard-of", "sshfs", True),
        ("fuse.sshfs", "me@host:rclone", False),
        ("fuse", "sshfs#me@host:", False),
        ("fuse.juicefs", "JuiceFS:logs", False),
        ("fuse.fuse-overlayfs", "fuse-overlayfs", False),
        ("fuseblk", "/dev/sda1", False),
        ("nfs4", "host:/s3fs", False),
    ],
)
def test_a_fuse_mount_is_a_bucket_unless_it_is_known_to_append(
    monkeypatch, kind, source, is_bucket
):
    monkeypatch.setattr(placement, "_mount_of", lambda path: (kind, source, "/nowhere"))
    found = placement.placement_of("/nowhere/run")
    assert (found.is_bucket, found.starts_spooled) == (is_bucket, is_bucket)


def test_an_unknown_mount_is_written_only_at_flush_secs(mounts):
    mount = mounts("publish_on_close", kind="fuse")
    with SummaryWriter(mount.path) as writer:
        log = writer.file_writer.event_writer.log
        assert log.native.is_spooled()
        assert not log.directory.carrier.destination.is_prompt
        log_steps(writer, range(3))
    assert read_steps(mount.backing) == [0, 1, 2]
