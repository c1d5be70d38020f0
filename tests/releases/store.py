"""Stores what users may keep, with whichever build of tallyboard is on the path.

Usage, with tests/ on the path too: store.py FOLDER. Each release with a new format gets a folder.
"""

import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorboardX

import tallyboard
from tallyboard import tensorboardx
from tallyboard.training import JsonWriter, Record, TensorboardWriter

from support.pinned import loops
from support.processes import fork, join
from support.releases import Prefixed, portable_pickle
from support.stores import CountingStore


def event_files(folder):
    with tallyboard.SummaryWriter(folder, purge_step=1) as writer:
        writer.add_scalar("loss", 0.25, 1, 1000.0)
        writer.add_histogram("weights", [1, 2, 2, 4], 2, bins=3)
        writer.add_text("note", "héllo", 3)
        writer.add_scalars("m", {"a": 0.5}, 4)
        writer.close()
        writer.add_image("dots", np.eye(2, dtype=np.uint8) * 200, 5, dataformats="HW")


def crash(folder):
    """Step 0 is stored, step 1 is stored but not confirmed, and the rest is only in the spool."""
    os.environ["TALLYBOARD_SPOOL"] = str(folder / "spools")
    store = CountingStore(folder / "store")
    writer = tallyboard.SummaryWriter(store.url)
    writer.add_scalar("x", 1.0, 0)
    writer.add_scalars("m", {"a": 1.0}, 0)
    writer.all_writers[f"{store.url}/m_a"].close()

    def log_more_and_die(name):
        store.down = True
        writer.add_scalar("x", 1.0, 2)
        writer.add_scalars("m", {"a": 1.0}, 2)
        writer.add_embedding(np.eye(2), ["a", "b"], global_step=2)
        os.kill(os.getpid(), signal.SIGKILL)

    store.after_put = log_more_and_die
    writer.add_scalar("x", 1.0, 1)
    writer.file_writer.close()


def pickles(scratch):
    """Each object to store. The writers were given relative paths, in a directory since left."""
    os.chdir(scratch)
    histogram = tallyboard.histogram([1, 2, 2, np.nan, np.inf], bins=2)
    yield "histogram", histogram
    yield "default-histogram", tallyboard.histogram([-1e-12, 0, 1e-12])
    yield "record", Record("weights", histogram, 7, 1000.0)
    yield "torch", tallyboard.SummaryWriter("run", purge_step=1, filename_suffix=".own")
    flavoured = tensorboardx.SummaryWriter("run", purge_step=1, flush_secs=5)
    flavoured.add_scalars("m", {"a": 0.5}, 4, 1000.0)
    yield "tensorboardx", flavoured
    yield "subclass", Prefixed("run", "my")
    yield "no-disk", tallyboard.SummaryWriter("run", write_to_disk=False)
    with tallyboard.SummaryWriter("memory://bucket/stored", flush_secs=30) as remote:
        yield "url", remote
    yield "tensorboard-writer", TensorboardWriter("run")
    yield "json-writer", JsonWriter("run/metrics.json")
    tallyboard.install()
    yield "installed", tensorboardX.SummaryWriter("run")


def main(folder):
    socket.gethostname = lambda: "host"
    event_files(folder / "events")
    join(fork(crash, folder / "crash"), -signal.SIGKILL)
    loops.announced_validation(folder / "monitor")
    (folder / "pickles").mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        for name, stored in pickles(scratch):
            (folder / "pickles" / f"{name}.pickle").write_bytes(portable_pickle(stored, scratch))


if __name__ == "__main__":
    shutil.rmtree(target := Path(sys.argv[1]).absolute(), ignore_errors=True)
    main(target)
