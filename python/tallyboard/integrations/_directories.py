"""Chooses the directory of a fit and the run of an evaluation, so that none hides an earlier one.

An experiment's directory holds the runs of its first fit. Further fits are in `fit_2`, `fit_3` and
so on below it. A fit's name is that of its folder, and "" for the first.
"""

import itertools
import multiprocessing
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard import reader
from tallyboard._errors import warn
from tallyboard._facade import default_log_dir
from tallyboard._log.urls import local_path_of, without_password
from tallyboard._native import TallyboardWarning
from tallyboard._reading.files import EventFile, Run, find_runs

# By experiment: the names of this process's fits, in the order in which they began.
_begun: defaultdict[str, list[str]] = defaultdict(list)
# The fits that are under way, as (experiment, name). They may not have a file yet.
_running: list[tuple[str, str]] = []


def below(directory: str, *names: str) -> str:
    """The path or URL of nested folders. Empty names are passed over."""
    return "/".join([directory.rstrip("/"), *filter(None, names)]) if any(names) else directory


class Experiment:
    """A directory with the fits of one trainer, logger or trial.

    `rank_folder` is the folder between a fit's directory and its runs, if each rank writes.
    """

    def __init__(self, directory: str, rank_folder: str) -> None:
        local = local_path_of(directory)
        self._directory, self._rank_folder = directory, rank_folder
        self._is_local = local is not None
        self._key = directory.rstrip("/") if local is None else os.path.realpath(local)

    def new_fit(self) -> str:
        """The name for a fit from step 0. Only a process's first fit replaces an earlier one."""
        # A spawned worker cannot know of the fits that its parent has started before.
        if not _begun[self._key] and multiprocessing.parent_process() is None:
            return ""
        return next(name for name in _fit_names() if not self._is_taken(name))

    def last_fit(self) -> str:
        """The name of the fit that this process began last, or else of the one written last."""
        if begun := _begun[self._key]:
            return begun[-1]
        times: dict[str, float] = {}
        for name in _fit_names():
            if not (runs := _runs_in(self._run(name, "train"))):
                break
            times[name] = max(_time_of(file, self._is_local) for run in runs for file in run.files)
        return max(reversed(times), key=times.__getitem__, default="")

    @contextmanager
    def running(self, fit: str) -> Iterator[None]:
        """Keeps new fits out of this one's directory."""
        _begun[self._key].append(fit)
        _running.append((self._key, fit))
        try:
            yield
        finally:
            _running.remove((self._key, fit))

    def warn_of_purge(self, fit: str) -> None:
        """Says what a fit from step 0 is about to purge, if anything."""
        steps = [_scalars(self._run(fit, run))["step"] for run in ("train", "validation")]
        if not (purged := np.count_nonzero(np.concatenate(steps) > 0)):
            return
        directory = without_password(below(self._directory, fit))
        warn(
            f"this fit starts at step 0, and purges the earlier run in {directory}, with its "
            f"{purged:,} scalar points. They stay in the files: read them with "
            "tallyboard.reader.scalars(..., superseded=True). To keep both runs in TensorBoard, "
            "give each a log_dir of its own"
        )

    def run_for_evaluation(
        self, fit: str, kind: str, step: int, tags: Collection[str] | None
    ) -> str:
        """The first of `kind`, `kind_2` and so on in which a point at `step` replaces none.

        `tags` are those that the evaluation logs, or None if they are not known yet.
        """
        names = itertools.chain([kind], (f"{kind}_{n}" for n in itertools.count(2)))
        return next(name for name in names if not _has_reached(self._run(fit, name), step, tags))

    def _is_taken(self, fit: str) -> bool:
        # A local fit that left no file, or was deleted, is free. A store may get its files later.
        is_pending = (self._key, fit) in _running or (
            not self._is_local and fit in _begun[self._key]
        )
        return is_pending or bool(_runs_in(self._run(fit, "train")))

    def _run(self, fit: str, run: str) -> str:
        return below(self._directory, fit, self._rank_folder, run)


def dated_directory(root: str | os.PathLike[str], resumes: bool) -> str:
    """A new `runs/<date>_<host>` below `root`; when resuming, the one that was written last."""
    runs = below(os.fspath(root), "runs")
    is_local = local_path_of(runs) is not None
    written = [
        (_time_of(file, is_local), run.parts[0])
        for run in (_runs_in(runs) if resumes else ())
        for file in run.files
        if len(run.parts) > 1 and run.parts[-1] == "train"
    ]
    return below(runs, max(written)[1] if written else os.path.basename(default_log_dir("")))


def _fit_names() -> Iterator[str]:
    return itertools.chain([""], (f"fit_{n}" for n in itertools.count(2)))


def _runs_in(directory: str) -> list[Run]:
    """A directory that is missing has no runs. Nor has one that we may only write to."""
    try:
        return find_runs(directory, lambda _error: None)
    except OSError:
        return []


def _time_of(file: EventFile, is_local: bool) -> float:
    """When a local file was last written. For one in a store, the start that its name gives."""
    if is_local:
        return os.path.getmtime(file.path)
    return next((float(part) for part in file.name.split(".") if part.isdecimal()), 0)


def _scalars(run: str) -> dict[str, NDArray[Any]]:
    """The points that a run shows. Its damage and restarts are no concern of the trainer's."""
    try:
        with warnings.catch_warnings(action="ignore", category=TallyboardWarning):
            return reader.scalars(run, runs=".")
    except OSError:
        return {"tag": np.empty(0, str), "step": np.empty(0, np.int64)}


def _has_reached(run: str, step: int, tags: Collection[str] | None) -> bool:
    points = _scalars(run)
    reached = set(points["tag"][points["step"] >= step])
    # The steps of these are epochs.
    reached -= {tag for tag in reached if tag.startswith("epoch/")}
    return bool(reached if tags is None else reached.intersection(tags))
