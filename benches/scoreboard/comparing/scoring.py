"""Records the runs of a case, once each, and compares them."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tallyboard import reader

from scoreboard.comparing import training

ON_TWO_RANKS = {"fsdp2", "ddp"}


def recorded(cache: Path, subject: str, changes: tuple[str, ...]) -> Path:
    """The log of a run. It gets its name only when it is whole."""
    directory = cache / subject / ("+".join(changes) or "plain")
    if not directory.exists():
        unfinished = directory.with_name(f"unfinished-{directory.name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        if ON_TWO_RANKS.intersection(changes):
            on_two_ranks(unfinished, subject, *changes)
        else:
            training.train(unfinished, subject, *changes)
        unfinished.rename(directory)
    return directory


def on_two_ranks(directory, *arguments):
    """The ranks meet through a file, and talk on loopback."""
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(_rank, (f"file://{meeting}/store", directory, *arguments), 2)


def _rank(rank, meeting, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", meeting, rank=rank, world_size=2)
    training.train(*arguments)
    dist.destroy_process_group()


def verdict_on(case, cache):
    a, b = (recorded(cache, case.subject, changes) for changes in (case.a, case.b))
    noise = None if case.noise is None else recorded(cache, case.subject, case.noise)
    return reader.diff(a, b, noise=noise, exact=case.exact)
