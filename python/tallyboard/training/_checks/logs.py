"""The findings of any log: those that a Monitor has stored, or else those in its scalars."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tallyboard._reading.files import Run
from tallyboard._reading.findings import StoredFindings, read_findings
from tallyboard._reading.listener import Listener, counted
from tallyboard._reading.table import read_table
from tallyboard._snapshot.finding import Finding
from tallyboard.training._checks.curve import FIRST_RANGE
from tallyboard.training._checks.names import DIVERGENCE, NEEDS, SPIKES
from tallyboard.training._checks.scalars import Points, findings_in
from tallyboard.training._loop.metrics import is_loss

# The runs that a Monitor or a callback writes beside `train`.
_EVALUATIONS = re.compile(r"(validation|test)(_\d+)?")


class Diagnosis(NamedTuple):
    """What was found in a run, and what was looked for.

    `unchecked` has the names of the other checks, by the reason, such as "needs a Monitor".
    """

    run: str
    findings: list[Finding]
    checked: list[str]
    unchecked: dict[str, list[str]]


def diagnose(
    runs: list[Run], listener: Listener, superseded: bool, of_scalars: Listener | None = None
) -> list[Diagnosis]:
    """One for each run, but for a Monitor's `validation`, whose findings are in its `train`.

    `of_scalars` takes the place of `listener` while scalars are read.
    """
    stored = list(zip(runs, read_findings(runs, superseded, listener), strict=True))
    monitored = {run.parts for run, each in stored if each.checked or each.skipped}
    diagnoses = []
    for run, each in stored:
        name = "".join(run.parts[-1:])
        only_evaluates = _EVALUATIONS.fullmatch(name) and (*run.parts[:-1], "train") in monitored
        if run.parts not in monitored:
            if only_evaluates and name == "validation" and not each.unreadable:
                continue
            _check_scalars(each, _curves(run, of_scalars or listener, superseded))
        checked = [name for name in NEEDS if name in each.checked]
        # The checks of training are accounted for in `train`.
        unchecked = _unchecked(each, {} if only_evaluates else NEEDS)
        diagnoses.append(Diagnosis(run.name, each.findings, checked, unchecked))
    return diagnoses


def _check_scalars(result: StoredFindings, curves: dict[str, Points]) -> None:
    result.findings += findings_in(curves)
    if curves:
        result.checked.add(DIVERGENCE)
    if any(is_loss(tag) and len(points.steps) > FIRST_RANGE for tag, points in curves.items()):
        result.checked.add(SPIKES)


def _curves(run: Run, listener: Listener, superseded: bool) -> dict[str, Points]:
    table = read_table([run], "scalars", lambda _: True, superseded, listener)
    order = np.argsort(table.tags, kind="stable")
    tags, starts = np.unique(table.tags[order], return_index=True)
    return {
        table.names[tag]: Points(table.steps[rows], table.numbers[rows])
        for tag, rows in zip(tags, np.split(order, starts)[1:], strict=True)
    }


def _unchecked(result: StoredFindings, needs: Mapping[str, str]) -> dict[str, list[str]]:
    reasons = defaultdict(list)
    for name, need in needs.items():
        if name in result.checked:
            continue
        if name in result.skipped:
            reasons["turned off with skip"].append(name)
        else:
            is_foreign = not result.records and name not in (DIVERGENCE, SPIKES)
            reasons[f"needs {'a Monitor' if is_foreign else need}"].append(name)
    for cause, count in result.unreadable.items():
        reasons["unreadable"].append(f"{counted(count, 'record')} {cause}")
    return dict(reasons)
