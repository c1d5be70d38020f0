"""What the checks have found in the runs of a report, and what they could not look at."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from tallyboard._analysis.report.runs import Part
from tallyboard._reading.names import escaped
from tallyboard._snapshot.finding import Finding


class Diagnosis(Protocol):
    """What the checks say of one directory."""

    @property
    def run(self) -> str:
        """The directory's name."""

    @property
    def findings(self) -> Sequence[Finding]:
        """What they have found."""

    @property
    def checked(self) -> Sequence[str]:
        """The checks that have looked."""

    @property
    def unchecked(self) -> Mapping[str, Sequence[str]]:
        """The others, by the reason, such as "needs a Monitor"."""


def findings_section(diagnoses: Sequence[Diagnosis], parts: list[Part]) -> list[dict[str, Any]]:
    """Run by run, the earliest first."""
    findings = [
        finding._asdict() | {"run": run, "subject": escaped(finding.subject)}
        for run, each in _by_run(diagnoses, parts).items()
        for diagnosis in each
        for finding in diagnosis.findings
    ]
    return sorted(findings, key=lambda finding: (finding["run"], finding["step"]))


def coverage_section(diagnoses: Sequence[Diagnosis], parts: list[Part]) -> dict[str, Any]:
    """The checks that have looked at any run, and those that have not looked at every run."""
    checked: set[str] = set()
    lacking: dict[str, dict[str, None]] = defaultdict(dict)
    runs: Counter[str] = Counter()
    for each in _by_run(diagnoses, parts).values():
        # A run's other directories hold only hyperparameters, or a few evaluations.
        fullest = max(each, key=lambda diagnosis: len(diagnosis.checked))
        checked.update(fullest.checked)
        for reason, names in fullest.unchecked.items():
            lacking[reason] |= dict.fromkeys(names)
            runs[reason] += 1
    unchecked = [
        {"reason": reason, "checks": list(names), "runs": runs[reason]}
        for reason, names in lacking.items()
    ]
    return {"checked": sorted(checked), "unchecked": unchecked}


def _by_run(diagnoses: Sequence[Diagnosis], parts: list[Part]) -> dict[int, list[Diagnosis]]:
    run_of = {part.directory.source.name: part.run for part in parts}
    by_run = defaultdict(list)
    for diagnosis in diagnoses:
        if diagnosis.run in run_of:  # A directory that only holds others is in no run.
            by_run[run_of[diagnosis.run]].append(diagnosis)
    return by_run
