"""What `tallyboard watch` says when the program has ended."""

import json
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tallyboard._cli.diagnose import finding_lines
from tallyboard._reading.listener import counted
from tallyboard._snapshot.finding import NOTE, WARNING, Finding
from tallyboard._startup._tallyboard_watch import NO_TRAINING

_PREFIX = "tallyboard watch:"


def take(settings: Mapping[str, Any]) -> list[str]:
    """The summary of this process and its workers. Removes the files that they have left."""
    folder = Path(settings["outcomes"])
    texts = [file.read_text() for file in sorted(folder.glob("*.json"))]
    # Under a shell script, a later program must still see which directories are taken.
    if settings["launcher"] in (os.getpid(), os.getppid() if os.name == "nt" else None):
        shutil.rmtree(folder, ignore_errors=True)
    outcomes = [json.loads(text) for text in texts if text]
    return lines([each for each in outcomes if each["reporter"] == settings["reporter"]], settings)


def lines(outcomes: list[dict[str, Any]], settings: Mapping[str, Any]) -> list[str]:
    """The summary, given what `training/_watching/outcome.py` has stored for each process."""
    own = [each["own_log_dir"] for each in outcomes if "own_log_dir" in each]
    if not (own or any(each["steps"] or each.get("has_failed") for each in outcomes)):
        if passes := max((each.get("backward_passes", 0) for each in outcomes), default=0):
            seen = "1 backward pass" if passes == 1 else f"{passes:,} backward passes"
            return [
                f"{_PREFIX} saw no training: {seen}, but no optimizer step or change of weights"
            ]
        return [NO_TRAINING]
    findings = _findings(outcomes)
    remarks = dict.fromkeys(remark for each in outcomes for remark in each["remarks"])
    if own:
        remarks["the program has its own Monitor, which was left to do the work"] = None
    elif any(each.get("has_failed") for each in outcomes):
        remarks["watching failed on the way, so later steps were not checked"] = None
    directory = shlex.quote(own[0] if own else settings["shown_log_dir"])
    return [
        f"{_PREFIX} {_extent(outcomes)}{_totals(findings)}",
        *finding_lines(findings),
        *(f"  ({remark})" for remark in remarks),
        f"To see the run: tensorboard --logdir {directory}",
    ]


def _findings(outcomes: list[dict[str, Any]]) -> list[Finding]:
    """Ranks mostly find the same, and a later Monitor may repeat an earlier one."""
    firsts: dict[tuple[str, str], Finding] = {}
    for outcome in sorted(outcomes, key=lambda each: each["rank"]):
        for finding in (Finding(**fields) for fields in outcome["findings"]):
            firsts.setdefault((finding.check, finding.subject), finding)
    return [*firsts.values()]


def _extent(outcomes: list[dict[str, Any]]) -> str:
    longest = max(outcomes, key=lambda each: (each["steps"], each["is_final"]))
    if not longest["is_final"]:  # It was killed, and its count is out of date.
        return ""
    steps = counted(longest["steps"], "step")
    return f"stopped after {steps}: " if longest["was_stopped"] else f"{steps}: "


def _totals(findings: list[Finding]) -> str:
    warnings, notes = (sum(each.level == level for each in findings) for level in (WARNING, NOTE))
    total = counted(warnings, "warning") if warnings else "no warnings"
    return f"{total}, {counted(notes, 'note')}" if notes else total
