"""The writers that are compared, each set up to do its best."""

import platform
import shutil
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import crc32c  # noqa: F401 (tensorboardX falls back to a slow checksum without it)
import tensorboardX
from torch.utils import tensorboard

import tallyboard
from tallyboard import _native

OURS = "tallyboard"
# The peers hand events to a thread; a long queue saves them waiting for it, which sometimes helps.
WRITERS = {
    OURS: tallyboard.SummaryWriter,
    "torch": tensorboard.SummaryWriter,
    "torch, long queue": partial(tensorboard.SummaryWriter, max_queue=10_000),
    "tensorboardX": tensorboardX.SummaryWriter,
    "tensorboardX, long queue": partial(tensorboardX.SummaryWriter, max_queue=10_000),
}


@contextmanager
def open_writer(name, parent=None):
    directory = tempfile.mkdtemp(dir=parent)
    try:
        with WRITERS[name](directory) as writer:
            yield writer
    finally:
        shutil.rmtree(directory)


def flush(writer):
    """Returns once every event is with the OS. tensorboardX's own flush leaves its queue full."""
    if isinstance(writer, tensorboardX.SummaryWriter):
        queue = writer.file_writer.event_writer._event_queue
        while queue.qsize():
            time.sleep(1e-5)
    writer.flush()


@contextmanager
def settings(kernel=None, threads=None):
    """Forces tallyboard's kernel or thread count, as the environment variables do."""
    before = _native.runtime()
    _native.configure(kernel or before[0], threads or before[1])
    try:
        yield
    finally:
        _native.configure(*before)


def machine():
    """The hardware and versions, for the top of a report."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    kernel, threads = _native.runtime()
    packages = ["numpy", "torch", "tensorboardX", "fast-histogram", "boost-histogram", "ihist"]
    return (
        f"{models[0] if models else platform.machine()}, {kernel} kernel, {threads} threads; "
        f"Python {platform.python_version()}, " + ", ".join(f"{p} {version(p)}" for p in packages)
    )
