"""Decides how a directory is written, from the file system that it is on."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from tallyboard import _native

FORCING_VARIABLE = "TALLYBOARD_WRITES"

_LOCAL = {"apfs", "bcachefs", "btrfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "fuseblk", "jfs"}
_LOCAL |= {"fuse.fuse-overlayfs", "ntfs3", "overlay", "ramfs", "rootfs", "tmpfs", "vfat", "xfs"}
_LOCAL |= {"zfs", "local"}
# FUSE file systems that really append. Any other is taken for a bucket, which stores a file only
# when it is closed, and then sends all of it. Buckets are often mounted as plain `fuse`.
_APPENDING_FUSE = re.compile(r"sshfs|juicefs|ceph|glusterfs|mergerfs|daos|bindfs|gocryptfs")

# A mount that one writer has found slow is known to be slow to the next.
_paces: dict[str, _native.Pace] = {}


class Placement(NamedTuple):
    """What is known of a directory's file system, and what follows for its writer."""

    file_system: str
    # For all but local disks: times the appends.
    pace: _native.Pace | None
    is_bucket: bool
    forced: str | None

    @property
    def starts_spooled(self) -> bool:
        """Whether even the first event goes to the spool."""
        if self.forced:
            return self.forced == "spooled"
        return self.is_bucket or bool(self.pace and self.pace.slowness)

    def check_mounted(self) -> None:
        """Raises if the mount has gone, since a write would land in the directory that it hid."""
        if self.pace:
            self.pace.check_mounted()


def placement_of(path: str) -> Placement:
    """For an absolute path, which need not exist."""
    kind, source, mount_point = _mount_of(path)
    is_fuse = kind.partition(".")[0] == "fuse" and kind not in _LOCAL
    pace = None if kind in _LOCAL else _paces.setdefault(mount_point, _native.Pace(mount_point))
    # The source may be any bucket's name. Only in the form `program#place` does it name a program.
    program = kind.partition(".")[2] or ("#" in source and source.partition("#")[0]) or ""
    is_bucket = is_fuse and not _APPENDING_FUSE.search(program)
    return Placement(kind, pace, is_bucket, forced_writes())


def forced_writes() -> str | None:
    """The checked value of the variable that overrides the choice."""
    forced = os.environ.get(FORCING_VARIABLE) or None
    if forced not in (None, "direct", "spooled"):
        raise ValueError(f"{FORCING_VARIABLE} must be 'direct' or 'spooled', not {forced!r}")
    return forced


def nearest_existing(path: str) -> Path:
    """The directory itself, or else the closest one above it."""
    return next((p for p in (Path(path), *Path(path).parents) if os.path.isdir(p)), Path(path))


def _mount_of(path: str) -> tuple[str, str, str]:
    """The type, the source and the mount point."""
    try:
        table = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    except OSError:
        return _guessed_mount_of(path)
    real, found = os.path.join(os.path.realpath(path), ""), ("local", "", "")
    for line in table:
        place, _, details = line.partition(" - ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), place.split(" ")[4])
        # Of equally long ones, the later mount hides the earlier.
        if real.startswith(os.path.join(point, "")) and len(point) >= len(found[2]):
            kind, source, *_ = details.split(" ")
            found = kind, source, point
    return found


def _guessed_mount_of(path: str) -> tuple[str, str, str]:
    """Without Linux's table: a share, or another volume than the system's, is timed."""
    if sys.platform == "win32":
        drive = os.path.splitdrive(os.path.realpath(path))[0]
        return "share" if drive.startswith("\\\\") else "local", "", drive
    real = nearest_existing(os.path.realpath(path))
    is_local = real.stat().st_dev in (os.stat("/").st_dev, os.stat("/var").st_dev)
    point = next((above for above in (real, *real.parents) if above.is_mount()), real)
    return "local" if is_local else "another volume", "", str(point)
