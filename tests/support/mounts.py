"""Mounts with the faults of cluster storage. Their server is fuse_server.py.

| Option | Behaviour | As documented for |
|---|---|---|
| `cached` | The kernel holds writes back until close, so appends are quick | NFS clients |
| `publish_on_close` | The folder gets a file only at close, whole, and not at fsync | gcsfuse |
| `no_reopening` | A closed file takes no more writes, and files cannot be renamed | mountpoint-s3 |
| `no_deleting` | Files cannot be deleted | mountpoint-s3 without `--allow-delete` |

The sources are docs/semantics.md of gcsfuse and doc/SEMANTICS.md of mountpoint-s3. There, close or
fsync reports a failed upload, which `fail_closes` imitates.
"""

import ctypes
import os
import struct
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from support import fuse_server

# A type that is known to append, and so stands for any network file system.
APPENDING = "fuse.sshfs"
LAZILY = 2  # MNT_DETACH
_OFFSETS = {"delay": (0, "d"), "stall_end": (8, "d"), "outage": (16, "i"), "close_error": (20, "i")}
_libc = ctypes.CDLL(None, use_errno=True)
_servers = defaultdict(list)


class NotPermitted(Exception):
    """This process may not mount."""


class Mount:
    """`path` is the mount point. `backing` shows what other machines would see. It pickles."""

    def __init__(self, root, options=(), kind=APPENDING):
        self.path, self.backing, self._control = root / "mount", root / "backing", root / "control"
        self._options, self._kind = options, kind

    def mount(self):
        try:
            device = os.open("/dev/fuse", os.O_RDWR)
        except OSError as error:
            raise NotPermitted(error) from error
        settings = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        try:
            if _libc.mount(b"test", bytes(self.path), self._kind.encode(), 0, settings.encode()):
                raise NotPermitted(os.strerror(ctypes.get_errno()))
            command = [sys.executable, "-S", fuse_server.__file__, str(device), self.backing]
            command += [self._control, *self._options]
            _servers[self.path].append(subprocess.Popen(command, pass_fds=[device]))
        finally:
            os.close(device)

    def unmount(self):
        """As `umount --lazy`: files that are open go on working."""
        _libc.umount2(bytes(self.path), LAZILY)

    def _set(self, name, value):
        offset, code = _OFFSETS[name]
        with self._control.open("r+b") as file:
            os.pwrite(file.fileno(), struct.pack(code, value), offset)

    def delay(self, seconds):
        """Each request takes this long from now on."""
        self._set("delay", seconds)

    def stall(self, seconds):
        """Nothing is answered for this long."""
        self._set("stall_end", time.time() + seconds)

    def fail_requests(self, code):
        """Every request fails with this errno, until it is set to zero."""
        self._set("outage", code)

    def fail_closes(self, code):
        """The same for close, which then publishes nothing."""
        self._set("close_error", code)

    @property
    def bytes_published(self):
        return fuse_server.CONTROL.unpack(self._control.read_bytes())[-1]


@contextmanager
def mounted(root, *options, delay=0.0, kind=APPENDING):
    """A mount below the folder `root`, of the type `kind`."""
    mount = Mount(Path(root), options, kind)
    for folder in (mount.path, mount.backing):
        folder.mkdir(parents=True)
    mount._control.write_bytes(fuse_server.CONTROL.pack(delay, 0, 0, 0, 0))
    mount.mount()
    try:
        yield mount
    finally:
        for server in _servers.pop(mount.path):
            server.kill()
            server.wait()
        mount.unmount()
