"""Gathers all that the page shows, as plain data. `assets/contents.js` receives it."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tallyboard import _native
from tallyboard._analysis.diff.result import Comparison
from tallyboard._analysis.report import seeds
from tallyboard._analysis.report.comparison import comparison_section
from tallyboard._analysis.report.curves import curves_section
from tallyboard._analysis.report.findings import Diagnosis, coverage_section, findings_section
from tallyboard._analysis.report.histograms import histograms_section
from tallyboard._analysis.report.hparams import read_hparams
from tallyboard._analysis.report.inventory import take_inventory
from tallyboard._analysis.report.layers import layers_section
from tallyboard._analysis.report.omissions import Omissions
from tallyboard._analysis.report.runs import Part, ReportRun, join_directories
from tallyboard._analysis.report.texts import MONITORS_OWN, texts_section
from tallyboard._reading.files import Run
from tallyboard._reading.listener import counted, some
from tallyboard._reading.names import Selection, escaped
from tallyboard._snapshot import stored, stored_fingerprints
from tallyboard._snapshot.finding import WARNING

# Bytes for the data, beside 5 MB of scripts. The curves get what the rest leaves, or at least half.
_ROOM = 10_500_000
_NOT_DRAWN = {"images": "images", "audio": "audio", "other": "graphs, meshes and other summaries"}


class Choices(NamedTuple):
    """What the page is to show."""

    tags: Selection
    # With no hyperparameter, runs are grouped by seed, and with None, not at all.
    group_by: list[str] | None
    superseded: bool
    comparison: Comparison | None = None


def gather(
    title: str,
    found: list[Run],
    chosen: list[Run],
    diagnoses: Sequence[Diagnosis],
    choices: Choices,
    omissions: Omissions,
) -> dict[str, Any]:
    """`found` has the `chosen` directories, and those above them for their hyperparameters."""
    directories, paths = take_inventory(found, omissions), {run.parts for run in chosen}
    hparams = read_hparams(directories, omissions)
    directories = [directory for directory in directories if directory.source.parts in paths]
    runs, parts = join_directories(directories, hparams, title)
    groups = _groups(runs, choices.group_by)
    findings = findings_section(diagnoses, parts)
    # Where there is no room for all runs, those with a warning come first.
    warned = {finding["run"] for finding in findings if finding["level"] == WARNING}
    urgent = sorted(parts, key=lambda part: part.run not in warned)
    reading = choices.tags, choices.superseded
    contents = {
        "title": title,
        "version": _native.VERSION,
        "runs": [_described(run) for run in runs],
        "hparams": _hparam_names(runs),
        "groups": [{"name": escaped(name), "runs": numbers} for name, numbers in groups],
        "groupedBy": [escaped(name) for name in choices.group_by or ()],
        "comparison": choices.comparison and comparison_section(choices.comparison),
        "findings": findings,
        "coverage": coverage_section(diagnoses, parts),
        "layers": layers_section(urgent, *reading, omissions),
        "histograms": histograms_section(urgent, *reading, omissions),
        "texts": texts_section(parts, *reading, omissions),
    }
    room = max(_ROOM - len(json.dumps(contents)), _ROOM // 2)
    contents["curves"] = curves_section(parts, *reading, room, omissions)
    _mention_other_kinds(parts, choices.tags, omissions)
    return contents | {"omissions": list(omissions.sentences)}


def _groups(runs: list[ReportRun], group_by: list[str] | None) -> list[seeds.Group]:
    if group_by is None:
        return []
    return seeds.by_hparams(runs, group_by) if group_by else seeds.by_seed(runs)


def _described(run: ReportRun) -> dict[str, Any]:
    # JSON has no NaN, and a pair is safe with any name, unlike an object's key.
    hparams = [
        [escaped(name), value if type(value) is float and math.isfinite(value) else str(value)]
        for name, value in sorted(run.hparams.items())
    ]
    return {"name": escaped(run.name), "hparams": hparams}


def _hparam_names(runs: list[ReportRun]) -> list[str]:
    """All names, with those last that only say where or when a run took place."""
    names = {name for run in runs for name in run.hparams}
    return [escaped(name) for name in sorted(names, key=lambda n: (seeds.is_bookkeeping(n), n))]


def _mention_other_kinds(parts: list[Part], wanted: Selection, omissions: Omissions) -> None:
    for kind, plural in _NOT_DRAWN.items():
        every = {tag: None for part in parts for tag in part.directory.tags(kind)}
        if tags := [tag for tag in every if not tag.startswith(MONITORS_OWN) and wanted(tag)]:
            names = some(map(repr, tags), len(tags))
            omissions.add(
                f"A report has no {plural}, so it lacks {counted(len(tags), 'tag')}: {names}. "
                "TensorBoard shows them."
            )
    if any(part.directory.tags(stored.PLUGIN).get(stored_fingerprints.TAG) for part in parts):
        omissions.add("The runs' fingerprints are left out. `tallyboard diff` compares them.")
    if any(tag.startswith(MONITORS_OWN) for p in parts for tag in p.directory.tags("images")):
        omissions.add(
            f"The Monitor's pictures and tables in {MONITORS_OWN} are left out. The findings and "
            "the maps take their place."
        )
