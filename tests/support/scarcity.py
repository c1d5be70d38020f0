"""Real limits on file size, descriptors, memory and disk space, for `isolated` tests."""

import functools
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from support.processes import run

_NAMESPACES = [["unshare", "--mount"], ["unshare", "--mount", "--map-root-user"]]


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def file_size_limit(size):
    """Writes are cut short at this size of a file, and fail from there on."""
    return limited(resource.RLIMIT_FSIZE, size)


@contextmanager
def memory_cap(more):
    """The process may map only this many more bytes.

    Python fails in many ways if an import runs out of memory, and whether it does is chance. So a
    test must load its modules first.
    """
    loaded = set(sys.modules)
    with limited(resource.RLIMIT_AS, psutil.Process().memory_info().vms + more):
        yield
    assert not (imported := set(sys.modules) - loaded), f"imported under the cap: {imported}"


def small_disk_launcher(path, size):
    """The start of a command that alone sees a tmpfs at `path`; None if that is not permitted."""
    mount = ["sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', path]
    for namespace in _NAMESPACES if shutil.which("unshare") else []:
        if subprocess.run([*namespace, *mount, "true"], capture_output=True).returncode == 0:
            return [*namespace, *mount]
    return None


def on_a_small_disk(test):
    """Like `isolated`, with a tmpfs of 256 KiB at `tmp_path` that only this process sees."""

    @functools.wraps(test)
    def in_a_namespace(tmp_path, **arguments):
        if not (launcher := small_disk_launcher(tmp_path, "256k")):
            pytest.skip("mounting a tmpfs in a private namespace is not permitted")
        run(test, tmp_path=tmp_path, launcher=launcher, **arguments)

    return in_a_namespace


@contextmanager
def disk_filled(mount_point):
    """Takes all the space that is left on a small disk, until the end of the block."""
    ballast = mount_point / "ballast"
    with ballast.open("wb", buffering=0) as file, suppress(OSError):
        for _ in range(256):
            file.write(bytes(4096))
    assert shutil.disk_usage(mount_point).free == 0
    try:
        yield
    finally:
        ballast.unlink()
