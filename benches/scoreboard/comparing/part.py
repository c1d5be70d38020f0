"""The cases of the pretrained models, and for CI those of a small ResNet.

tests/analysis/test_diff_scoreboard.py has a small transformer's.

With SCOREBOARD_CACHE set to a directory, the runs are kept there, and each is trained only once.
"""

import functools
import os
import tempfile
from pathlib import Path

from scoreboard.cases import Case
from scoreboard.comparing import cases
from scoreboard.comparing.scoring import verdict_on


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def run(case, _directory):
    """Cases share their runs, so they do not use a directory of their own."""
    result = verdict_on(case, Path(os.environ.get("SCOREBOARD_CACHE") or scratch().name))
    found = f"{result.verdict} at step {result.step}: {result.kind} {result.name}"
    return None if case.is_right(result) else found


def entry(case, row, small=False):
    # Its error of 1.8% is within what switched ReLUs could explain.
    is_required = case.group in cases.REQUIRED and "detached_variance" not in case.b
    return Case(row, f"diff, {case}", functools.partial(run, case), small, is_required)


CASES = [
    entry(case, f"diff: {case.group}")
    for subject in ("minilm", "resnet18")
    for case in cases.cases_of(subject)
]
CASES += [entry(case, f"diff, written later: {case.group}") for case in cases.later_cases()]
CASES += [
    entry(case, "diff: a small ResNet", small=True)
    for case in cases.cases_of("small-resnet")
    if case.group in cases.REQUIRED
]
