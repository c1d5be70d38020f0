"""Prints each case and the shares. The status is 1 if a share is below its floor."""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from scoreboard.comparing import cases
from scoreboard.comparing.scoring import verdict_on

FLOORS = {cases.HARMLESS: 1.0, cases.OUTSIDE: 1.0, cases.ALONE: 0.9, cases.BESIDE: 0.9}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", default=["minilm", "resnet18"])
    parser.add_argument("--cache", type=Path, help="keeps the runs, so that each is trained once")
    parser.add_argument("--without", action="append", default=[], help="a change to leave out")
    arguments = parser.parse_args()
    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for case in (case for subject in arguments.subjects for case in cases.cases_of(subject)):
            if not set(case.b).intersection(arguments.without):
                result = verdict_on(case, arguments.cache or Path(scratch))
                outcomes[case.group].append(case.is_right(result))
                found = f"{result.verdict} {result.step} {result.kind} {result.name}"
                mark = "right" if case.is_right(result) else "WRONG"
                print(f"{mark} {case}{' --noise' * bool(case.noise)}: {found}", flush=True)
    print("\n| Cases | Right |\n|---|---|")
    for group, marks in outcomes.items():
        print(f"| {group} | {sum(marks)} of {len(marks)} |")
    return any(sum(marks) < FLOORS.get(group, 0) * len(marks) for group, marks in outcomes.items())


if __name__ == "__main__":
    sys.exit(main())
