"""Joins the directories that one training job wrote into one run of the report."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tallyboard._analysis.report.hparams import Hparams
from tallyboard._analysis.report.inventory import Directory
from tallyboard._analysis.splits import TRAINING, split_named
from tallyboard._reading.files import Run

_Path: TypeAlias = tuple[str, ...]


@dataclass
class ReportRun:
    """One training job."""

    name: str
    hparams: Hparams = field(default_factory=dict)


class Part(NamedTuple):
    """A directory, the index of its run, and its role there: "", "validation", ..."""

    directory: Directory
    run: int
    role: str


def join_directories(
    directories: list[Directory], hparams: dict[_Path, Hparams], top_name: str
) -> tuple[list[ReportRun], list[Part]]:
    """The runs, with inherited hyperparameters. A directory that only holds others is no run."""
    by_path = {directory.source.parts: directory for directory in directories}
    results = Counter(path[:-1] for path in hparams if path)
    places = {path: _place(path, by_path, hparams, results) for path in by_path}
    with_values = {places[path][0] for path, each in by_path.items() if _has_values(each)}
    above = {top[:depth] for top, _ in places.values() for depth in range(len(top))}
    runs: list[ReportRun] = []
    parts: list[Part] = []
    numbers: dict[_Path, int] = {}
    for path, (top, role) in places.items():
        if top in above and top not in with_values:
            continue
        if top not in numbers:
            numbers[top] = len(runs)
            runs.append(ReportRun(Run(top, []).name if top else top_name))
            for depth in range(len(top) + 1):
                runs[-1].hparams |= hparams.get(top[:depth], {})
        runs[numbers[top]].hparams |= hparams.get(path, {})
        parts.append(Part(by_path[path], numbers[top], role))
    return runs, parts


def _has_values(directory: Directory) -> bool:
    return any(kind != "hparams" for kind in directory.counts)


def _place(
    path: _Path,
    by_path: dict[_Path, Directory],
    hparams: dict[_Path, Hparams],
    results: Counter[_Path],
) -> tuple[_Path, str]:
    """The path of the run that a directory belongs to, and its role there."""
    if not path:
        return path, ""
    parent, split = path[:-1], split_named(path[-1])
    scalars = by_path[path].tags("scalars")
    # `add_scalars` makes a directory for each curve, and names it after the tag.
    if len(scalars) == 1:
        [tag] = scalars
        prefix, depth = tag.replace("/", "_") + "_", tag.count("/") + 2
        if parent in by_path and path[-1].startswith(prefix):  # As torch does it.
            return _place(parent, by_path, hparams, results)[0], path[-1].removeprefix(prefix)
        if "/".join(path[-depth:-1]) == tag and path[:-depth] in by_path:  # As tensorboardX.
            return _place(path[:-depth], by_path, hparams, results)[0], path[-1]
    if split == TRAINING or (split and (parent in by_path or (*parent, "train") in by_path)):
        return parent, path[-1]
    # `add_hparams` makes a directory for the hyperparameters and the final results.
    is_result = path in hparams and all(count == 1 for count in scalars.values())
    is_only_one = results[parent] == 1 and parent not in hparams
    if is_result and is_only_one and parent in by_path and _has_values(by_path[parent]):
        return _place(parent, by_path, hparams, results)[0], "result"
    return path, ""
