"""Stores pickles of the trainers' callbacks, with whichever build of tallyboard is on the path.

Usage, after store.py and with tests/ on the path too: store_callbacks.py FOLDER TRAINER...
Composer and fastai need the environment of `make test-older-torch`.
"""

import importlib
import socket
import sys
import tempfile
from pathlib import Path

from support.pinned import fits
from support.releases import portable_pickle


def main(folder, trainers):
    socket.gethostname = lambda: "host"
    folder.mkdir(exist_ok=True)
    for trainer in trainers:
        kind = importlib.import_module(f"tallyboard.integrations.{trainer}").MonitorCallback
        with tempfile.TemporaryDirectory() as scratch:
            fresh = kind(f"{scratch}/given", summary_interval=1, distribution_interval=2)
            (folder / f"{trainer}-fresh.pickle").write_bytes(portable_pickle(fresh, scratch))
            used = kind(summary_interval=1, distribution_interval=2)
            getattr(fits, trainer)(used, Path(scratch))
            (folder / f"{trainer}-used.pickle").write_bytes(portable_pickle(used, scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1], "callbacks"), sys.argv[2:])
